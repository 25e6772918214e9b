"""What a user does on a page, for the tests to share."""

import base64
import re

from playwright.sync_api import expect

from tests import models

_DROP = """(target, files) => {
  const dataTransfer = new DataTransfer();
  for (const [name, content] of files)
    dataTransfer.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], name));
  target.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


def heading(page, text):
    return page.get_by_role("heading", name=text)


def button(page, text):
    return page.get_by_role("button", name=text, exact=True)


def shown_id(page):
    return re.search(r"[0-9a-f]{32}", page.url)[0]


def downloaded(page, label):
    with page.expect_download() as started:
        page.get_by_role("link", name=label, exact=True).click()
    return started.value.path()


def drop(target, *paths):
    target.evaluate(_DROP, [[path.name, base64.b64encode(path.read_bytes()).decode()] for path in paths])


def delete(page):
    button(page, "Delete").click()
    button(page.get_by_role("dialog"), "Delete").click()


def slow_double_click(page, target, between):
    """Two clicks at one spot, with the page redrawn in between, as on a fast server."""
    target.hover()
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        expect(between).to_be_visible()


def assert_fits_a_phone(page, *addresses):
    page.set_viewport_size({"width": 360, "height": 700})
    for address in addresses:
        page.goto(address)
        expect(page.locator("main")).to_have_attribute("aria-busy", "false")
        expect(page.get_by_role("alert")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, address


def run_of(server, folder, function, *args, **options):
    file = models.save(models.Fn(function), args, folder / "model.pt2")
    return server.post(file, threads=1, **options).raise_for_status().json()
