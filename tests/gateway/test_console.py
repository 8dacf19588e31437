"""The console in headless Chromium."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.support.browser import press, saved
from tests.support.servers import cache_server, eventually, free_address, inference_server, metric
from warmkiln import Client, EngineMissError

HTML = """<img src=x onerror="window.ran=1"><script>window.ran=1</script></figcaption>"'&amp;<b>"""
TOKEN = "console-0123456789abcdef"


def cell(page, size):
    return page.locator(f'[data-cell="demo {size}"]')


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
        assert (last, saved(page)) == (page.get_attribute("#save", "href"), file)
        expect(page.locator("#caption")).to_have_text(prompt)
        expect(page.locator("#engines")).to_contain_text("denoiser: eager")
        expect(page.locator("#timings")).to_contain_text("Denoise")

        page.locator("[name=prompt]").fill("<lora:&lt;i&gt;none>")
        page.get_by_role("button", name="Generate").click()
        expect(page.locator("#field-error")).to_contain_text("&lt;i&gt;none")
    assert (page.evaluate("window.ran"), page.locator("img, script").count()) == (None, 2)
    assert {url.split("/")[2] for url in fetched if not url.startswith(("data:", "blob:"))} == {
        http
    }
    page.set_viewport_size({"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_grid_follows_the_engines_and_a_click_compiles(page, compiler, tmp_path):
    (token := tmp_path / "token").write_text(TOKEN)
    http, pages = free_address(), free_address()
    settings = {"http": http, "compile_token_file": token, "metrics_listen": pages}
    with cache_server(tmp_path / "cache") as cache:
        with inference_server(tmp_path / "other", cache=cache, warmup="64x64"):
            compiler.may_finish.clear()
        with inference_server(tmp_path / "this", cache=cache, **settings):
            page.goto(f"http://{http}/")
            expect(page.locator("#trouble")).to_contain_text("Type it into the Token field")
            page.get_by_label("Token").fill(TOKEN)
            for side in ("Width", "Height"):
                page.get_by_label(side).fill("64")
            expect(cell(page, "64×64")).to_have_text("cached")
            expect(cell(page, "128×128")).to_have_text("missing")
            cell(page, "128×128").click()
            eventually(lambda: compiler.running)
            expect(cell(page, "128×128")).to_have_text("building")

            for side in ("Width", "Height"):
                page.get_by_label(side).fill("")
            page.get_by_label("If no engine is ready").select_option(label="Wait for it")
            page.get_by_role("button", name="Generate").click()
            expect(page.locator("#status")).to_contain_text("Waiting for the denoiser: building")
            page.get_by_role("button", name="Stop").click()
            eventually(lambda: metric(pages, "warmkiln_requests") == 0)

            compiler.may_finish.set()
            expect(cell(page, "128×128")).to_have_text("loaded")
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


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The address of a console with no engines."""
    with inference_server(
        tmp_path_factory.mktemp("plain"), backend="eager", http=(http := free_address())
    ):
        yield f"http://{http}/"


def drawn(page, url):
    page.goto(url)
    page.get_by_label("Steps", exact=True).fill("2")
    page.get_by_label("Steps", exact=True).press("Enter")
    expect(page.locator("#status")).to_contain_text("from seed")
    return page.locator("#picture").get_attribute("src"), page.inner_text("#status").split()[-1]


def test_a_picture_is_saved_and_its_seed_reused_by_keyboard(page, plain):
    picture, seed = drawn(page, plain)
    first = saved(page)
    page.locator("#generate").focus()
    page.keyboard.press("Tab")
    with page.expect_download() as saving:
        page.keyboard.press("Enter")
    assert saving.value.suggested_filename == f"warmkiln-{seed}.png"
    assert saving.value.path().read_bytes() == first
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("[name=seed]")).to_have_value(seed)
    with page.expect_request("**/GenerateStream") as sent:
        page.keyboard.press("Enter")
    assert sent.value.post_data_json["request"]["seed"] == seed
    expect(page.locator("#generate")).to_be_enabled()
    assert (page.get_attribute("#picture", "src") != picture, saved(page)) == (True, first)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("width", "100", "Width is 100, and must be"), ("seed", "9" * 23, "Seed must be a whole")],
)
def test_a_bad_field_is_marked_in_view_and_the_picture_stays(page, plain, name, value, message):
    page.set_viewport_size({"width": 390, "height": 400})
    picture, seed = drawn(page, plain)
    (field := page.locator(f"[name={name}]")).fill(value)
    press(page, "Generate")
    expect(page.locator("#field-error")).to_contain_text(message)
    expect(field).to_have_attribute("aria-invalid", "true")
    for each in (field, page.locator("#field-error")):
        expect(each).to_be_in_viewport(ratio=1)
    expect(page.locator("#picture:visible")).to_have_attribute("src", picture)
    expect(page.locator("#status")).to_contain_text(seed)
    field.fill("")
    expect(page.locator("#field-error, [aria-invalid]")).to_have_count(0)


@pytest.mark.slow
def test_columns_outlast_a_restart_and_a_click_outlasts_a_redraw(page, compiler, tmp_path):
    with inference_server(tmp_path) as address, Client(address) as kiln:
        kiln.compile([(192, 128)])
        with pytest.raises(EngineMissError):
            kiln.generate("a red circle", width=160, miss_policy="fail")
    with inference_server(tmp_path, http=(http := free_address())):
        page.goto(f"http://{http}/")
        expect(cell(page, "192×128")).to_have_text("cached")
        expect(cell(page, "160×128")).to_have_text("missing")

        page.get_by_label("If no engine is ready").select_option(label="Fail")
        press(page, "Generate")
        expect(page.locator("#field-error")).to_contain_text("no engine is ready for the denoiser")

        for side in ("Width", "Height"):
            page.get_by_label(side).fill("64")
        cell(page, "128×128").click(delay=500)
        expect(cell(page, "64×64")).to_have_text("missing")
        expect(cell(page, "128×128")).to_have_text("loaded")
        expect(cell(page, "128×128")).to_be_focused()


@pytest.mark.slow
@pytest.mark.parametrize("site", ["disk"], indirect=True)
def test_it_says_when_the_server_is_away_and_recovers(page, fleet):
    def is_away(away):
        expect(page.get_by_text("The server is away").first).to_be_visible(visible=away)
        expect(page.locator("#stale")).to_be_visible(visible=away)

    flags = fleet.cache().address, f"--http={(http := free_address())}", "--warmup=128x128"
    replica = fleet.replica("one", *flags)
    page.goto(f"http://{http}/")
    expect(cell(page, "128×128")).to_have_text("loaded")
    replica.pause()
    is_away(True)
    replica.resume()
    is_away(False)

    replica.kill()
    press(page, "Generate")
    cell(page, "128×128").click()
    expect(page.get_by_text("The server is away")).to_have_count(2)
    is_away(True)
    fleet.replica("one", *flags[:2])
    is_away(False)
    expect(cell(page, "128×128")).to_have_text("cached")
    expect(page.locator("#status")).to_contain_text("This request made no picture")


@pytest.mark.slow
def test_builds_hold_no_connection_and_further_clicks_do_nothing(page, compiler, tmp_path):
    compiler.may_finish.clear()
    sent, models = [], {f"m{at}": "demo" for at in range(7)}
    page.on("request", lambda request: sent.append(request.post_data or ""))
    with inference_server(tmp_path, http=(http := free_address()), models=models):
        page.goto(f"http://{http}/")
        cells = page.locator("[data-cell]")
        expect(cells).to_have_text(["missing"] * 7)
        # In one task, so that no survey comes between: the models share their engines.
        cells.evaluate_all("all => [...all, ...all].forEach(each => each.click())")
        eventually(lambda: compiler.running)
        page.get_by_label("Steps", exact=True).fill("1")
        press(page, "Generate")
        expect(page.locator("#status")).to_contain_text("from seed")
        assert sum("shapes" in each and "dryRun" not in each for each in sent) == 7
        compiler.may_finish.set()
        expect(cells).to_have_text(["loaded"] * 7)


@pytest.mark.slow
def test_a_miss_says_why_and_a_button_compiles_that_request(page, compiler, tmp_path):
    with inference_server(tmp_path, http=(http := free_address()), warmup="128x128"):
        page.goto(f"http://{http}/")
        expect(cell(page, "128×128")).to_have_text("loaded")
        page.locator("[name=prompt]").fill("a red circle " * 30)
        page.get_by_label("Steps", exact=True).fill("1")
        page.get_by_label("If no engine is ready").select_option(label="Fail")
        press(page, "Generate")
        expect(page.locator("#field-error")).to_contain_text("prompt_tokens")
        press(page, "Compile this request")
        expect(page.locator("#status")).to_contain_text("Its engines are ready")
        expect(page.locator("#field-error")).to_have_count(0)
        press(page, "Generate")
        expect(page.locator("#engines")).to_contain_text("denoiser: loaded")


@pytest.mark.slow
def test_an_earlier_picture_cannot_pass_for_one_that_was_stopped_or_lost(page, tmp_path):
    def begin_a_long_one():
        page.get_by_label("Steps", exact=True).fill("150")
        press(page, "Generate")
        expect(page.locator("#status")).to_contain_text("of 150")

    def expect_it_set_aside(status):
        expect(page.locator("#status")).to_contain_text(status)
        expect(page.locator("#caption")).to_have_text("An earlier picture: a red circle")
        expect(page.locator("#account")).to_be_hidden()

    settings = {"backend": "eager", "http": (http := free_address()), "drain_seconds": 1}
    with inference_server(tmp_path, **settings):
        drawn(page, f"http://{http}/")
        page.get_by_label("Width").fill("256")
        begin_a_long_one()
        press(page, "Stop")
        expect_it_set_aside("Stopped")
        begin_a_long_one()
    expect(page.locator("#trouble")).to_contain_text("The server is away")
    with inference_server(tmp_path, **settings):
        expect(page.locator("#trouble")).to_be_hidden()
        expect_it_set_aside("This request made no picture")


def test_a_refusal_goes_once_the_token_is_typed(page, tmp_path):
    (token := tmp_path / "token").write_text(TOKEN)
    with inference_server(
        tmp_path, backend="eager", http=(http := free_address()), token_file=token
    ):
        page.goto(f"http://{http}/")
        press(page, "Generate")
        expect(page.get_by_text("The server needs a token")).to_have_count(2)
        page.get_by_label("Token").fill(TOKEN)
        expect(page.get_by_text("The server needs a token")).to_have_count(0)


@pytest.mark.slow
def test_a_phone_shows_the_progress_and_a_cell_beside_a_long_name(page, tmp_path):
    models = {"a_checkpoint_with_a_long_name_v1.0_fp16": "demo"}
    page.set_viewport_size({"width": 390, "height": 720})
    with inference_server(tmp_path, backend="eager", http=(http := free_address()), models=models):
        page.goto(f"http://{http}/")
        page.get_by_label("Steps", exact=True).fill("150")
        press(page, "Generate")
        expect(page.locator("#status")).to_contain_text("of 150")
        for each in ("#progress", "#status"):
            expect(page.locator(each)).to_be_in_viewport(ratio=0.9)
        page.evaluate("scrollTo(0, document.body.scrollHeight)")
        expect(page.locator("[data-cell]").first).to_be_in_viewport(ratio=1)
