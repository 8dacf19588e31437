"""The console in headless Chromium."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.servers import cache_server, eventually, free_address, inference_server, metric
from warmkiln import Client

HTML = """<img src=x onerror="window.ran=1"><script>window.ran=1</script></figcaption>"'&amp;<b>"""
TOKEN = "console-0123456789abcdef"


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        opened, faults = context.new_page(), []
        opened.on("pageerror", lambda error: faults.append(error))
        yield opened
        assert not faults


def test_a_prompt_full_of_html_is_drawn_with_previews_and_stays_text(page, tmp_path):
    http, fetched = free_address(), []
    page.on("request", lambda request: fetched.append(request.url))
    with inference_server(tmp_path, backend="eager", http=http, replica=HTML) as address:
        page.goto(f"http://{http}/")
        expect(page.locator("#replica")).to_contain_text(HTML)
        page.evaluate(
            """() => new MutationObserver(() => (window.seen ??= new Set()).add(picture.src))
                .observe(picture, {attributeFilter: ["src"]})"""
        )
        page.locator("[name=prompt]").fill(prompt := f"a red circle {HTML}")
        page.get_by_label("Seed").fill("9007199254740993")
        page.get_by_role("button", name="Generate").click()
        expect(page.locator("#status")).to_contain_text("from seed 9007199254740993")
        *previews, last = page.evaluate("[...window.seen]")
        assert {each.partition(";")[0] for each in previews} == {"data:image/jpeg"}
        (file,) = Client(address).generate(prompt, seed=2**53 + 1).files
        assert last == "data:image/png;base64," + base64.b64encode(file).decode()
        expect(page.locator("#caption")).to_have_text(prompt)
        expect(page.locator("#engines")).to_contain_text("denoiser: eager")
        expect(page.locator("#timings")).to_contain_text("Denoise")

        page.locator("[name=prompt]").fill("<lora:&lt;i&gt;none>")
        page.get_by_role("button", name="Generate").click()
        expect(page.locator("#status.error")).to_contain_text("&lt;i&gt;none")
    assert (page.evaluate("window.ran"), page.locator("img, script").count()) == (None, 2)
    assert {url.split("/")[2] for url in fetched if not url.startswith("data:")} == {http}
    page.set_viewport_size({"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_grid_follows_the_engines_and_a_click_compiles(page, compiler, tmp_path):
    def cell(size):
        return page.locator(f'[data-cell="demo {size}"]')

    (token := tmp_path / "token").write_text(TOKEN)
    http, pages = free_address(), free_address()
    settings = {"http": http, "compile_token_file": token, "metrics_listen": pages}
    with cache_server(tmp_path / "cache") as cache:
        with inference_server(tmp_path / "other", cache=cache, warmup="64x64"):
            compiler.may_finish.clear()
        with inference_server(tmp_path / "this", cache=cache, **settings):
            page.goto(f"http://{http}/")
            expect(page.locator("#trouble")).to_contain_text("needs a token")
            page.get_by_label("Token").fill(TOKEN)
            for side in ("Width", "Height"):
                page.get_by_label(side).fill("64")
            expect(cell("64×64")).to_have_text("cached")
            expect(cell("128×128")).to_have_text("missing")
            cell("128×128").click()
            eventually(lambda: compiler.running)
            expect(cell("128×128")).to_have_text("building")

            for side in ("Width", "Height"):
                page.get_by_label(side).fill("")
            page.get_by_label("If no engine is ready").select_option(label="Wait for it")
            page.get_by_role("button", name="Generate").click()
            expect(page.locator("#status")).to_contain_text("Waiting for the denoiser: building")
            page.get_by_role("button", name="Stop").click()
            eventually(lambda: metric(pages, "warmkiln_requests") == 0)

            compiler.may_finish.set()
            expect(cell("128×128")).to_have_text("loaded")
            page.get_by_role("button", name="Generate").click()
            expect(page.locator("#engines")).to_contain_text("denoiser: loaded")


def test_another_site_can_neither_call_it_nor_frame_it(page, tmp_path):
    http, pages = free_address(), free_address()

    class OtherSite(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("content-type", "text/html")
            self.end_headers()
            url = f"http://{http}/"
            self.wfile.write(f'<iframe src="{url}"></iframe><a href="{url}">Open</a>'.encode())

    send = """url => fetch(url, {method: "POST", mode: "no-cors", body: '{"prompt": ""}'})
        .then(() => {}, () => {})"""
    server = inference_server(tmp_path, backend="eager", http=http, metrics_listen=pages)
    with server, ThreadingHTTPServer(("127.0.0.1", 0), OtherSite) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        page.evaluate(send, url := f"http://{http}/v1/images/generations")
        assert metric(pages, "warmkiln_images_total") == 0
        assert page.frames[1].locator("#order").count() == 0
        page.get_by_text("Open").click()
        expect(page.locator("#order")).to_be_visible()
        page.evaluate(send, url)
        assert metric(pages, "warmkiln_images_total") == 1
        other.shutdown()
