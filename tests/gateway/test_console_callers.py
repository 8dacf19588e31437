"""One browser tab, and several callers' tokens."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import press
from tests.support.callers import token_of
from tests.support.servers import eventually, free_address, inference_server, metric

EVERYTHING = """() => document.documentElement.outerHTML
    + [...order.elements].map((each) => each.value)
    + JSON.stringify([localStorage, sessionStorage, document.cookie])"""
OPENS = """(url) => Object.assign(new Image(), {src: url}).decode().then(() => true, () => false)"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, three_callers):
    home, http, pages = tmp_path_factory.mktemp("callers"), free_address(), free_address()
    with inference_server(home, backend="eager", http=http, metrics_listen=pages, **three_callers):
        yield f"http://{http}/", pages


def test_a_change_of_token_leaves_nothing_of_the_last_callers(page, server):
    page.goto(server[0])
    page.locator("[name=prompt]").fill("alice's secret")  # it outlasts the first token
    page.get_by_label("Token").fill(token_of("alice"))
    expect(page.locator("#grid")).to_contain_text("alices-model")
    page.get_by_label("Steps", exact=True).fill("1")
    page.get_by_label("Seed").fill("7654321")
    press(page, "Generate")
    expect(page.locator("#usage")).to_contain_text("16,384 pixels, for alice")
    expect(page.locator("#caption")).to_have_text("alice's secret")
    press(page, "Start from it")
    urls = [page.get_attribute(each, "src") for each in ("#picture", "#start img")]
    assert [page.evaluate(OPENS, url) for url in urls] == [True, True]

    for token, shown in (("", "needs a token"), (token_of("bob"), "bobs-model")):
        page.get_by_label("Token").fill(token)
        expect(page.locator("body")).to_contain_text(shown)
        left = page.evaluate(EVERYTHING)
        assert [each for each in ("alice", "7654321", "blob:") if each in left] == []


@pytest.mark.slow
def test_a_change_of_token_stops_a_request_and_no_model_is_said_plainly(page, server):
    url, pages = server
    made = metric(pages, "warmkiln_images_total")
    page.goto(url)
    page.get_by_label("Token").fill(token_of("alice"))
    expect(page.locator("#grid")).to_contain_text("alices-model")
    page.get_by_label("Steps", exact=True).fill("150")
    page.get_by_label("Width").fill("256")
    press(page, "Generate")
    expect(page.locator("#status")).to_contain_text("of 150")
    page.get_by_label("Token").fill(token_of("carol"))
    expect(page.get_by_text("This token may use no model")).to_be_visible()
    eventually(lambda: metric(pages, "warmkiln_requests") == 0)
    assert metric(pages, "warmkiln_images_total") == made
    assert page.get_attribute("#picture", "src") is None
    page.get_by_label("Token").fill(token_of("bob"))
    expect(page.locator("#grid")).to_contain_text("bobs-model")
    expect(page.get_by_text("This token may use no model")).to_be_hidden()
