"""The list of runs and a model's history, over a store of known rows."""

import csv
import json
import re

import pytest
from playwright.sync_api import expect

from tests.service.dashboard.pages import button, delete
from tests.service.dashboard.stored import row, store
from tests.service.server import Server

pytestmark = pytest.mark.slow

FORMULA = '=HYPERLINK("x","y")'

# Oldest first, each with the regression that it must show.
RANKER = [
    (row("ranker"), ""),
    (row("ranker", ms=1.3, spread=0.5), ""),  # within the noise
    (row("ranker"), ""),
    (row("ranker", ms=2, eager_ms=4), ""),  # the machine slowed both sides
    (row("ranker"), ""),
    (row("ranker", ms=3, threads=4), ""),  # another setup
    (row("ranker", ms=1.5, model_id="1" * 64), "1.50× as slow"),  # retrained, under a name of its own
    (row("ranker", ms=0.00165, overlapped=True), ""),
    (row("ranker", ms=1.5), ""),  # no slower than the last reliable timing
    (row("ranker", verdict="fail", error=1e-6, options={"rtol": 0, "atol": 0}), ""),  # another tolerance
    (row("ranker", error=5e-5), "Error grew 50×"),
    (row("ranker", verdict="fail", error=0.5), "Parity no longer passes"),
    (row("ranker", error=0.0), ""),
    (row("ranker", status="failed"), "No longer runs"),
]
# Two files that only share their name.
UNRELATED = [row("model.pt2"), row("model.pt2", verdict="fail", error=0.5, ms=9, model_id="1" * 64)]
DOOMED = [row("doomed"), row("doomed"), row("doomed", verdict="fail")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    data = tmp_path_factory.mktemp("lists") / "data"
    many = [row(f"net-{index:02}", ms=1 / (1 + index)) for index in range(60)]
    store(
        data,
        [*many, row(FORMULA, verdict="inconclusive"), *UNRELATED, *DOOMED, *(each for each, _ in RANKER)],
    )
    with Server(data) as running:
        yield running


def names(page):
    return page.locator("tbody a.name")


def test_search_and_filter_live_in_the_address(page):
    page.goto("/runs")
    page.get_by_label("Search by name").press_sequentially("RANK")
    expect(names(page)).to_have_count(len(RANKER))
    expect(page.get_by_label("Search by name")).to_be_focused()
    page.get_by_label("Verdict").select_option("Fail")
    expect(names(page)).to_have_count(2)
    expect(page).to_have_url("/?q=RANK&verdict=fail")

    page.reload()
    expect(page.locator("tbody .badge")).to_have_text(["Fail"] * 2)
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


def test_files_that_only_share_a_name_are_not_compared(page):
    page.goto("/history?name=model.pt2")
    expect(page.locator("tbody td:nth-child(4)")).to_have_text(["", ""])


def test_an_overlapped_timing_is_marked_and_left_out_of_trends(page):
    page.goto("/?q=ranker")
    expect(page.get_by_role("cell", name="1212")).to_contain_text("Overlapped")
    page.goto("/history?name=ranker")
    expect(page.get_by_role("cell", name="1212")).to_contain_text("Overlapped")
    expect(page.locator(".stats")).to_contain_text("best 2.00×")
    expect(page.get_by_text("Left out: 1 timing")).to_be_visible()


def test_ticks_last_and_can_always_be_taken_off(page):
    page.goto("/?q=net")
    ticked = page.get_by_role("group", name="Ticked runs").get_by_role("button")
    for name in ("net-59", "net-58", "net-57"):
        page.get_by_label(f"Select {name}").check()
    expect(page.get_by_label("Select net-59")).not_to_be_checked()
    page.get_by_role("link", name="Next page").click()
    expect(names(page)).to_have_count(10)
    page.reload()
    expect(ticked).to_contain_text(["net-58", "net-57"])
    ticked.first.click()
    page.get_by_label("Select net-00").check()
    page.get_by_role("link", name="Speed-up").click()
    expect(page.get_by_label("Select net-57")).to_be_checked()
    expect(button(page, "Compare (2 of 2)")).to_be_visible()


def test_deleting_a_run_keeps_the_filters_and_drops_its_tick(page, server):
    failed = server.post(b"no model", name="doomed").json()["id"]
    page.goto("/?sort=name&order=asc")
    page.get_by_label("Search by name").fill("doomed")
    expect(names(page)).to_have_count(len(DOOMED) + 1)
    page.locator(f"input[data-key='{failed}']").check()
    page.locator(f"a[data-key='{failed}']").click()
    delete(page)
    expect(page).to_have_url("/?q=doomed&sort=name&order=asc")
    expect(names(page)).to_have_count(len(DOOMED))
    expect(button(page, "Compare")).to_be_visible()

    server.client.delete(f"/v1/runs/{DOOMED[0]['id']}")  # as from another tab
    expect(names(page)).to_have_count(len(DOOMED) - 1)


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
