import pytest
from playwright.sync_api import expect

from tests.service.dashboard.browser import chromium

PATIENCE_MS = 90_000


# Not for the whole session: Playwright holds an event loop open, which would break other tests' own.
@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with chromium() as running:
        yield running


@pytest.fixture
def complaints():
    """What the page logged, threw, or asked of another host. A test pops those that it expects."""
    found = []
    yield found
    assert not found


@pytest.fixture
def page(browser, server, complaints):
    context = browser.new_context(base_url=server.url, locale="en-US")
    context.set_default_timeout(PATIENCE_MS)
    page = context.new_page()

    def check_host(request):
        if not request.url.removeprefix("blob:").startswith(f"{server.url}/"):
            complaints.append(request.url)

    page.on(
        "console", lambda message: message.type in ("error", "warning") and complaints.append(message.text)
    )
    page.on("pageerror", lambda error: complaints.append(error.stack or error.message))
    page.on("request", check_host)
    yield page
    context.close()
