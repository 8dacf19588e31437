import pytest


@pytest.fixture(scope="module")
def browser():
    from tests.support.browser import chromium

    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        opened, faults = context.new_page(), []
        opened.on("pageerror", lambda error: faults.append(error))
        yield opened
        assert not faults
