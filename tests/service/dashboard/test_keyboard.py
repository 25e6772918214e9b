"""A run from start to finish with the keyboard alone, over a slow network."""

import pytest
from playwright.sync_api import expect

from tests.service.dashboard.pages import button, heading

_SLOW = {"offline": False, "latency": 150, "downloadThroughput": 200_000, "uploadThroughput": 50_000}


def tab_to(page, target):
    expect(target).to_be_visible()
    for _ in range(150):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"Tab never reaches {target}")


def press(page, target):
    tab_to(page, target)
    page.keyboard.press("Enter")


@pytest.mark.slow
def test_a_run_is_made_read_and_deleted(page, mlp_file):
    page.context.new_cdp_session(page).send("Network.emulateNetworkConditions", _SLOW)
    page.goto("/")
    press(page, page.get_by_role("link", name="New run").first)
    tab_to(page, page.locator("input[type=file]").first)
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Space")
    chooser.value.set_files(mlp_file)
    press(page, button(page, "Compile and run"))
    expect(heading(page, "Parity")).to_be_visible()

    press(page, button(page, "Delete"))
    page.keyboard.press("Escape")
    expect(button(page, "Delete")).to_be_focused()
    page.keyboard.press("Enter")
    press(page, button(page.get_by_role("dialog"), "Delete"))
    expect(heading(page, "Parity")).to_have_count(0)
