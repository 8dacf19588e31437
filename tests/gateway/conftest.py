import pytest

from tests.support.callers import callers


@pytest.fixture(scope="module")
def three_callers(tmp_path_factory):
    """Settings: two have a model each, and one has none."""
    grants = {"alice": {"models": ["alices-*"]}, "bob": {"models": ["bobs-*"]}, "carol": {}}
    named = callers(tmp_path_factory.mktemp("tokens"), **grants)
    return {"callers": named, "models": {"alices-model": "demo", "bobs-model": "demo"}}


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
