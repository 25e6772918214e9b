"""A server with an API key."""

import json
import os
import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.service.server import Server

KEY = "a-key-made-for-this-test"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"TORCHKILN_API_KEY": KEY, "TORCHKILN_THREADS": 1}
    with Server(tmp_path_factory.mktemp("keyed") / "data", settings) as running:
        yield running


def sign_in(page, key=KEY):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def test_first_visit_from_sign_in_to_a_download(page, server, mlp_file):
    page.goto("/")
    sign_in(page)
    expect(page.get_by_role("heading", name="No runs yet")).to_be_visible()
    expect(page.get_by_role("group", name="export code")).to_contain_text("torch.export.save")

    page.get_by_role("link", name="Upload a model").click()
    page.get_by_label("Drop or choose a model").set_input_files(mlp_file)
    page.get_by_role("button", name="Compile and run").click()
    with page.expect_download() as started:
        page.get_by_role("link", name="Eager outputs").click()
    assert np.load(started.value.path())["output_0"].shape == (2, 4)

    command = page.get_by_role("group", name="curl command").locator("pre").text_content()
    reply = subprocess.check_output(["sh", "-c", command], env=os.environ | {"TORCHKILN_API_KEY": KEY})
    assert json.loads(reply)["parity"]["verdict"] == "pass"
    assert KEY not in page.content() + server.stderr.read_text()


def test_a_wrong_key_is_refused_and_the_address_is_kept(page, complaints):
    page.goto("/new")
    sign_in(page, "wrong ключ")
    expect(page.get_by_role("alert")).to_have_text("That is not this server's key.")
    assert "401" in complaints.pop()
    sign_in(page)
    expect(page.locator("h1")).to_have_text("New run")


@pytest.mark.slow
@pytest.mark.parametrize(("remember", "other_tab"), [(False, "Sign in"), (True, "New run")])
def test_the_key_outlives_the_tab_only_if_asked(page, remember, other_tab):
    page.goto("/new")
    page.get_by_label("Stay signed in").set_checked(remember)
    sign_in(page)
    expect(page.locator("h1")).to_have_text("New run")
    other = page.context.new_page()
    other.goto("/new")
    expect(other.locator("h1")).to_have_text(other_tab)

    page.get_by_role("button", name="Sign out").click()
    page.reload()
    expect(page.locator("h1")).to_have_text("Sign in")


@pytest.mark.parametrize("remember", [False, True])
@pytest.mark.slow
def test_signing_out_leaves_no_data_behind_back_or_in_another_tab(page, server, remember):
    run = server.post(b"no model", name="confidential").json()["id"]
    assert server.client.get(f"/v1/runs/{run}").headers["cache-control"] == "no-store"
    other, away = page.context.new_page(), page.context.new_page()
    for tab in (page, other, away):
        tab.goto(f"/runs/{run}")
        if tab is page or not remember:
            tab.get_by_label("Stay signed in").set_checked(remember)
            sign_in(tab)
        expect(tab.locator("h1")).to_have_text("confidential")
    away.goto("/healthz")
    page.goto("/workbench")
    page.get_by_label("Source", exact=True).fill("a secret")
    page.get_by_role("button", name="Sign out").click()
    page.go_back()
    away.go_back()
    for tab in (page, other, away):
        expect(tab.locator("h1")).to_have_text("Sign in")
        assert "confidential" not in tab.content()
        assert tab.evaluate("JSON.stringify([sessionStorage, localStorage]).match(/secret|a-key/)") is None
    server.client.delete(f"/v1/runs/{run}")


def test_a_key_that_no_longer_works_is_asked_for_again(page, complaints):
    page.add_init_script("sessionStorage.setItem('torchkiln.key', 'an old key')")
    page.goto("/")
    expect(page.get_by_role("alert")).to_contain_text("key has changed")
    assert "401" in complaints.pop()
