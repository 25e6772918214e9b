"""No action does more than was asked, and none is a dead end."""

import re

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

from tests.service import probes
from tests.service.dashboard.pages import (
    button,
    delete,
    drop,
    heading,
    shown_id,
    slow_double_click,
)

pytestmark = pytest.mark.slow

HTML = {"Accept": "text/html"}


@pytest.fixture
def sleeping(server):
    run = server.post(probes.running("import time; time.sleep(600)"), wait=False).json()
    yield run["id"]
    server.client.post(f"/v1/runs/{run['id']}/cancel")


@pytest.fixture(scope="module")
def script_file(tmp_path_factory):
    """TorchScript, which holds no example inputs."""
    path = tmp_path_factory.mktemp("script") / "traced.pt"
    torch.jit.save(torch.jit.script(torch.nn.ReLU()), path)
    return path


@pytest.fixture(scope="module")
def rows_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.npy"
    np.save(path, np.float32([-1, 2]))
    return path


def runs_named(server, name):
    return server.client.get("/v1/runs", params={"name": name}).json()["runs"]


def test_a_double_click_on_cancel_only_cancels(page, server, sleeping):
    page.goto(f"/runs/{sleeping}")
    expect(page.get_by_role("listitem").filter(has_text="Load the model")).to_contain_text("Running")
    slow_double_click(page, button(page, "Cancel"), heading(page, "The run was cancelled"))
    expect(page.get_by_role("dialog")).to_have_count(0)

    button(page, "Delete").click()
    page.keyboard.press("Escape")
    assert server.run(sleeping)["status"] == "cancelled"
    delete(page)
    page.wait_for_url("/")
    assert server.client.get(f"/v1/runs/{sleeping}").status_code == 404


def test_cancel_on_a_stale_page_does_not_delete(page, server, sleeping):
    page.goto(f"/runs/{sleeping}")
    button(page, "Cancel").wait_for()
    held = []
    page.route(f"**/v1/runs/{sleeping}", lambda route: held.append(route))
    server.client.post(f"/v1/runs/{sleeping}/cancel").raise_for_status()
    with page.expect_response("**/cancel"):
        button(page, "Cancel").click()
    assert server.run(sleeping)["status"] == "cancelled"
    page.unroute_all(behavior="ignoreErrors")


def test_run_again_makes_one_run_under_the_files_own_name(page, server, tmp_path):
    for name in ("first.pt2", "second.pt2"):  # the same bytes under two names
        (tmp_path / name).write_bytes(b"no model")
        run = server.post(tmp_path / name).json()
    page.goto(f"/runs/{run['id']}")
    held = []
    page.route("**/repeat", lambda route: held.append(route))
    button(page, "Run again").dblclick()
    page.keyboard.press("Enter")
    expect(button(page, "Run again")).to_have_attribute("aria-disabled", "true")
    page.wait_for_timeout(200)
    (request,) = held
    request.continue_()
    expect(page).not_to_have_url(re.compile(run["id"]))
    assert server.ended(shown_id(page))["model_filename"] == "second.pt2"
    assert len(runs_named(server, "second.pt2")) == 2


def test_live_updates_outlast_a_cut_in_the_network(page, server, sleeping, complaints):
    page.goto(f"/runs/{sleeping}")
    expect(heading(page, "In progress")).to_be_visible()
    page.context.set_offline(True)
    expect(page.get_by_text("The server is not answering")).to_be_visible()
    server.client.post(f"/v1/runs/{sleeping}/cancel").raise_for_status()
    page.context.set_offline(False)
    expect(heading(page, "The run was cancelled")).to_be_visible()
    expect(page.get_by_text("The server is not answering")).to_be_hidden()

    page.context.set_offline(True)
    page.get_by_role("link", name="Models").click()
    expect(page.get_by_role("alert")).to_contain_text("did not answer")
    page.context.set_offline(False)
    expect(page.locator("h1")).to_have_text("Models")
    complaints[:] = [each for each in complaints if "ERR_INTERNET_DISCONNECTED" not in each]


@pytest.mark.parametrize("way", ["file", "shapes"])
def test_a_run_without_inputs_is_given_them(page, server, script_file, rows_file, way):
    page.goto(f"/runs/{server.post(script_file, threads=1).json()['id']}")
    expect(page.get_by_role("alert")).not_to_contain_text("input_specs")
    button(page, "Run with these inputs").click()
    expect(page.locator("form [role=alert]:visible")).to_contain_text("Choose a file of inputs")
    if way == "file":
        page.get_by_label("Drop or choose inputs").set_input_files(rows_file)
    else:
        page.get_by_label("random inputs").fill("[2]")
    button(page, "Run with these inputs").click()
    expect(heading(page, "Pass: ")).to_be_visible()
    run = server.run(shown_id(page))
    assert (run["name"], run["inputs"][0]["shape"], run["options"]["threads"]) == ("traced.pt", [2], 1)


def test_a_model_and_its_inputs_are_dropped_together(page, server, script_file, rows_file):
    page.goto("/new")
    drop(page.get_by_label("Add inputs"), *[rows_file] * 5)
    expect(page.get_by_role("alert")).to_contain_text("5 files came")
    drop(page.get_by_label("Drop or choose a model"), rows_file, script_file)
    button(page, "Compile and run").click()
    expect(heading(page, "Pass: ")).to_be_visible()
    assert server.run(shown_id(page))["outputs"][0]["data"] == [0, 2]


def test_every_mistake_in_a_form_is_named(page, mlp_file, complaints):
    page.goto("/new")
    button(page, "Compile and run").click()
    expect(page.get_by_role("alert")).to_contain_text("No model is chosen")
    page.get_by_label("Drop or choose a model").set_input_files(mlp_file)
    options = page.get_by_text("Options", exact=True)
    options.click()
    for label, typed, told in (
        ("Threads", "0", "Threads: Value must be greater"),
        ("Relative tolerance", "1e", "Relative tolerance: Please enter a number"),
        ("Other options", "{seed", "not valid JSON"),
        ("Other options", '{"sead": 1}', "did you mean 'seed'"),
    ):
        page.get_by_label(label).press_sequentially(typed)
        options.click()  # folded away, where the browser would say nothing
        button(page, "Compile and run").click()
        expect(page.get_by_role("alert")).to_contain_text(told)
        page.locator("details").evaluate("details => details.open = true")
        page.get_by_label(label).fill("")
    expect(page.get_by_text("mlp.pt2")).to_be_visible()
    assert "Failed to load resource" in complaints.pop()


@pytest.mark.parametrize("address", ["/runs/gone", "/models/gone", "/workbench/gone", "/no/such/page"])
def test_what_is_missing_gets_a_page_with_no_hint_for_programs(page, complaints, address):
    page.goto(address)
    expect(page.get_by_role("alert")).to_contain_text("Not found")
    expect(page.get_by_role("alert")).not_to_contain_text("/v1")
    assert "404" in complaints.pop()


def test_programs_still_get_json_for_an_unknown_address(server):
    assert server.client.get("/no/such/page").json()["code"] == "not_found"
    assert server.client.get("/v1/nothing", headers=HTML).json()["code"] == "not_found"
    assert "swagger" in server.client.get("/docs", headers=HTML).text


def test_a_download_that_is_refused_says_why(page, server, complaints):
    run = server.post(b"no model").json()
    page.goto(f"/runs/{run['id']}")
    link = page.get_by_role("link", name="Model", exact=True)
    link.wait_for()
    server.client.delete(f"/v1/runs/{run['id']}")
    link.click()
    expect(page.get_by_role("dialog")).to_contain_text("There is no run")
    assert "404" in complaints.pop()
