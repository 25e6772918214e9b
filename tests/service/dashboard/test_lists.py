"""The list of runs and a model's history, over a store of known rows."""

import csv
import json
import re

import pytest
from playwright.sync_api import expect

from tests.service.dashboard.stored import row, store
from tests.service.server import Server

FORMULA = '=HYPERLINK("x","y")'

# Oldest first, each with the regression that it must show.
RANKER = [
    (row("ranker"), ""),
    (row("ranker", ms=1.3, spread=0.5), ""),  # within the noise
    (row("ranker"), ""),
    (row("ranker", ms=2, eager_ms=4), ""),  # the machine slowed both sides
    (row("ranker"), ""),
    (row("ranker", ms=3, threads=4), ""),  # another setup
    (row("ranker", ms=1.5), "1.50× as slow"),
    (row("ranker", error=5e-5), "Error grew 50×"),
    (row("ranker", verdict="fail", error=0.5), "Parity no longer passes"),
    (row("ranker", error=0.0), ""),
    (row("ranker", status="failed"), "No longer runs"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    data = tmp_path_factory.mktemp("lists") / "data"
    many = [row(f"net-{index:02}", ms=1 / (1 + index)) for index in range(60)]
    store(data, [*many, row(FORMULA, verdict="inconclusive"), *(each for each, _ in RANKER)])
    with Server(data) as running:
        yield running


def names(page):
    return page.locator("tbody a.name")


def test_search_and_filter_live_in_the_address(page):
    page.goto("/")
    page.get_by_label("Search by name").press_sequentially("RANK")
    expect(names(page)).to_have_count(len(RANKER))
    expect(page.get_by_label("Search by name")).to_be_focused()
    page.get_by_label("Verdict").select_option("Fail")
    expect(names(page)).to_have_count(1)
    expect(page).to_have_url("/?q=RANK&verdict=fail")

    page.reload()
    expect(page.locator("tbody .badge")).to_have_text(["Fail"])
    page.get_by_label("Verdict").select_option("Error")
    expect(page.locator("tbody .badge")).to_have_text(["Error"])
    page.get_by_label("Search by name").fill("no such name")
    page.get_by_role("link", name="Clear the filters").click()
    expect(names(page)).to_have_count(50)


def test_sorting_and_paging_by_keyboard(page):
    page.goto("/?q=net")
    page.get_by_role("link", name="Speed-up").press("Enter")
    expect(page.get_by_role("columnheader", name="Speed-up")).to_have_attribute("aria-sort", "descending")
    page.keyboard.press("Enter")
    expect(names(page)).to_have_text([f"net-{index:02}" for index in range(50)])
    page.get_by_role("link", name="Next page").press("Enter")
    expect(names(page)).to_have_text([f"net-{index}" for index in range(50, 60)])
    page.get_by_role("link", name="Previous page").press("Enter")
    expect(names(page).first).to_have_text("net-00")


def test_exports_follow_the_filter_and_a_formula_stays_text(page):
    page.goto("/?verdict=inconclusive")
    texts = {}
    for kind in ("CSV", "JSON"):
        with page.expect_download() as started:
            page.get_by_role("link", name=kind).click()
        texts[kind] = started.value.path().read_text("utf-8-sig")
    assert [line["name"] for line in csv.DictReader(texts["CSV"].splitlines())] == [f"'{FORMULA}"]
    assert [run["name"] for run in json.loads(texts["JSON"])["runs"]] == [FORMULA]


def test_history_marks_regressions_and_not_noise(page):
    page.goto("/history")
    page.get_by_role("link", name="ranker").click()
    expect(page.locator("tbody td:nth-child(4)")).to_have_text([text for _, text in reversed(RANKER)])
    expect(page.get_by_role("group", name="Worst error over time").locator("path.solid")).to_have_count(2)
    expect(page.get_by_role("group", name="Speed-up over time").locator("path.solid")).to_have_count(1)
    before, slow = RANKER[4][0]["id"], RANKER[6][0]["id"]
    expect(page.get_by_role("link", name="as slow")).to_have_attribute(
        "href", f"/compare?a={before}&b={slow}"
    )


def test_an_unknown_run_says_so(page, complaints):
    page.goto("/runs/gone")
    expect(page.get_by_role("alert")).to_contain_text("Not found")
    assert "404" in complaints.pop()


def test_the_theme_follows_the_system_until_it_is_chosen(page):
    def is_dark():
        red = page.evaluate("getComputedStyle(document.documentElement).backgroundColor.match(/\\d+/)[0]")
        return int(red) < 128

    page.emulate_media(color_scheme="dark")
    page.goto("/")
    assert is_dark()
    page.get_by_role("button", name="Dark theme").click()
    page.reload()
    assert not is_dark()


def test_pages_forbid_inline_code_and_serve_only_their_own_files(server):
    reply = server.client.get("/runs/any/diagnosis")
    assert "script-src 'self';" in reply.headers["content-security-policy"]
    folder = re.search(r"/assets/\w+", reply.text)[0]
    assert "immutable" in server.client.get(f"{folder}/js/main.js").headers["cache-control"]
    assert server.client.get(f"{folder}/%2e%2e/routes.py").status_code == 404
    assert server.client.get("/assets/another-release/js/main.js").status_code == 404
