"""A server that a proxy puts under a path of its own."""

import pytest
from playwright.sync_api import expect

from tests.service.dashboard.pages import button, delete, downloaded, heading
from tests.service.server import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("prefixed") / "data", flags=["--path-prefix", "/kiln"]) as running:
        yield running


@pytest.mark.slow
def test_every_address_stays_under_the_prefix(page, server):
    root = f"{server.url.removesuffix('/kiln')}/kiln"
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(f"{root}/")
    page.get_by_role("link", name="New run").click()
    expect(page.get_by_role("link", name="New run")).to_have_attribute("aria-current", "page")
    page.get_by_label("Drop or choose a model").set_input_files(
        {"name": "a", "mimeType": "", "buffer": b"text"}
    )
    button(page, "Compile and run").click()
    expect(heading(page, "The run ended in an error")).to_be_visible()
    page.reload()
    expect(page.get_by_role("group", name="curl command")).to_contain_text(f"{root}/v1/runs/")
    assert downloaded(page, "Model").read_bytes() == b"text"
    links = page.locator("a[href]").evaluate_all("links => links.map((link) => link.href)")
    delete(page)
    expect(page).to_have_url(f"{root}/")
    assert [each for each in requested + links if not each.startswith(f"{root}/")] == []
