"""What a person does in a browser. Importing this skips a test where Playwright is missing."""

import os

import pytest

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

PATIENCE = 120_000 if os.environ.get("CI") else 20_000
expect.set_options(timeout=PATIENCE)


def button(tab, name):
    return tab.get_by_role("button", name=name, exact=True)


def fold(scope, name):
    return scope.locator("summary", has_text=name)


def freeze(tab):
    """From now on the page does not learn what others do, as between two of its refreshes."""

    def hold_refreshes(route):
        route.abort() if "x-podwall-refresh" in route.request.headers else route.continue_()

    tab.route("**/*", hold_refreshes)


def press_twice(target):
    """A double click whose first request is carried out, though its reply is never shown."""
    status = target.evaluate(
        """async (button) => {
            const body = new URLSearchParams(new FormData(button.form, button));
            const address = button.form.getAttribute("action");
            return (await fetch(address, { method: "POST", body, redirect: "manual" })).type;
        }"""
    )
    assert status == "opaqueredirect"
    target.click()


def tab_to(target):
    """Move the focus there with the Tab key alone."""
    element = target.element_handle()
    for _ in range(400):
        if element.evaluate("target => target === document.activeElement"):
            return target.page.keyboard
        target.page.keyboard.press("Tab")
    raise AssertionError(f"The Tab key never reaches {target}.")
