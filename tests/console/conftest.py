import pytest

from tests.console.serving import serving, shop_in
from tests.servers import program


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """`podwall serve` on apps.py. Tests share it, so each minds only its own runs."""
    with serving(shop_in(tmp_path_factory.mktemp("shop")), "serve", "app.py") as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    """For a module only, since its event loop is in the way of async tests."""
    from tests.console.browsing import playwright

    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def new_tab(browser):
    """Each is another person's. No script may fail, and the page's own policy may block nothing."""
    from tests.console.browsing import PATIENCE

    tabs, complaints = [], []

    def new_tab(**options):
        tabs.append(tab := browser.new_context(**options).new_page())
        tab.set_default_timeout(PATIENCE)
        tab.on("pageerror", complaints.append)
        tab.on("console", lambda said: "Security Policy" in said.text and complaints.append(said))
        return tab

    yield new_tab
    for tab in tabs:
        tab.context.close()
    assert not complaints


@pytest.fixture
def tab(new_tab):
    return new_tab()
