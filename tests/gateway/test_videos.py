"""/v1/videos with OpenAI's own client, videos as /v1/jobs, and both in Chromium."""

import base64
import io
import shutil
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from types import SimpleNamespace

import openai
import pytest
from playwright.sync_api import expect

from tests.gateway.test_jobs import Http
from tests.support.browser import press
from tests.support.callers import callers, token_of
from tests.support.checkpoints import add_safety_checker
from tests.support.servers import eventually, free_address, inference_server, metric
from tests.support.video_zoo import frames_in, picture
from warmkiln import Client
from warmkiln_service.models.sources.source import DEMO_FOLDER

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API:DeprecationWarning")
QUICK = {"steps": 1, "seed": 7}
SMALL = {"width": 128, "height": 32, "frames": 5, **QUICK}
ASKED = {"prompt": "a", "size": "128x32", "seconds": "0.25", "extra_body": QUICK}
PLAYS = """async (video) => {
    video.muted = true;
    await video.play();
    const start = video.currentTime;
    while (video.currentTime === start) await new Promise(requestAnimationFrame);
    return [video.videoWidth, video.videoHeight, video.duration];
}"""
SEEKS = """async (video) => {
    video.pause();
    video.currentTime = 1.5;
    await new Promise((resolve) => video.addEventListener("seeked", resolve));
    return video.currentTime;
}"""


def png(seed):
    picture(seed, (128, 32)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def data_url(seed):
    return f"data:image/png;base64,{base64.b64encode(png(seed)).decode()}"


@contextmanager
def serving(home, **settings):
    http, pages = free_address(), free_address()
    settings |= {"backend": "eager", "http": http, "metrics_listen": pages}
    with (
        inference_server(home, **settings) as address,
        Client(address, token=token_of("alice")) as kiln,
        openai.OpenAI(base_url=f"http://{http}/v1", api_key=token_of("alice")) as api,
    ):
        yield SimpleNamespace(kiln=kiln, api=api, address=http, http=Http(http), pages=pages)


@pytest.fixture(scope="module")
def server(video_zoo, tmp_path_factory):
    models = video_zoo.settings("wan", "wan-experts-first")["models"] | {"demo": "demo"}
    with serving(tmp_path_factory.mktemp("videos"), models=models) as started:
        yield started


@pytest.fixture(scope="module")
def finished(server):
    video = server.api.videos.create_and_poll(**ASKED, poll_interval_ms=20)
    return video, server.api.videos.download_content(video.id).content


def test_openais_client_creates_polls_and_downloads(server, finished):
    video, file = finished
    assert (video.status, video.progress, video.model) == ("completed", 100, "wan")
    assert (video.size, video.seconds, video.error) == ("128x32", "0.31", None)
    assert 0 < video.created_at <= video.completed_at < video.expires_at
    assert file == server.kiln.generate("a", model="wan", **SMALL).videos[0].data
    assert frames_in(SimpleNamespace(data=file)).shape == (5, 32, 128, 3)


@pytest.mark.slow
def test_a_reference_is_the_first_frame_and_further_fields_are_served(server):
    own = {"fps": 8, "guidance_scale_2": 9, "video_format": "lossless", "steps": 2, "seed": 7}
    asked = ASKED | {"seconds": "1", "extra_body": own | {"last_image": {"image_url": data_url(1)}}}
    video = server.api.videos.create(**asked, model="sora-2", input_reference=png(0))
    assert (video.model, video.size, video.seconds) == ("wan-experts-first", "128x32", "1.12")
    assert "no model is named 'sora-2'" in video.warmkiln["warnings"][0]
    assert server.api.videos.poll(video.id, poll_interval_ms=20).status == "completed"
    ends = {"init_image": png(0), "last_image": png(1), "frames": 9}
    expected = server.kiln.generate("a", model=video.model, **SMALL | own | ends)
    assert server.api.videos.download_content(video.id).content == expected.files[0]


@pytest.mark.parametrize(
    ("header", "status", "part"),
    [
        ("bytes=0-", 206, slice(None)),
        ("bytes=10-19", 206, slice(10, 20)),
        ("bytes=-5", 206, slice(-5, None)),
        ("bytes=100-99999999", 206, slice(100, None)),
        ("bytes=0-1,5-6", 200, slice(None)),
        (f"bytes={'9' * 5000}-", 200, slice(None)),
        ("bytes=99999999-", 416, None),
    ],
    ids=range(7),
)
def test_a_range_gives_that_part(server, finished, header, status, part):
    video, file = finished
    for path in (f"/v1/videos/{video.id}/content", f"/v1/jobs/{video.id}/files/0"):
        with closing(HTTPConnection(server.address, timeout=60)) as connection:
            connection.request("GET", path, headers={"range": header})
            reply = connection.getresponse()
            body, span = reply.read(), reply.headers["content-range"]
        assert reply.status == status
        if part:
            places = range(len(file))[part]
            assert (body, reply.headers["content-type"]) == (file[part], "video/mp4")
            assert span == (f"bytes {places[0]}-{places[-1]}/{len(file)}" if status > 200 else None)
        else:
            assert span == f"bytes */{len(file)}"


@pytest.mark.parametrize(
    ("changes", "extra", "parameter", "said"),
    [
        ({"model": "demo"}, {}, "model", "makes images"),
        ({"seconds": "100"}, {}, "seconds", "seconds is 100, which takes 1601 frames"),
        ({"seconds": "3000"}, {}, "seconds", "makes at most"),
        ({"seconds": "nan"}, {}, "seconds", "seconds: input should be"),
        ({"seconds": "four"}, {}, "seconds", "valid number"),
        ({"size": "65x32"}, {}, "size", "size's width is 65"),
        ({"model": "wan", "input_reference": png(0)}, {}, "input_reference", "no first frame"),
        ({"model": "wan-experts-first"}, {}, "input_reference", "send input_reference"),
        ({}, {"input_reference": {"file_id": "a"}}, "input_reference", "keeps no files"),
        ({}, {"frames": 5}, "seconds", "send one"),
        ({}, {"fps": 0}, "fps", "greater than or equal to 1"),
        ({}, {"n": 2}, "n", "/v1/jobs"),
        ({}, {"image": data_url(0)}, "image", "as input_reference"),
        ({}, {"second": 1}, None, "did you mean 'seconds'"),
        ({}, {"loras": [{"name": "a", "expert": 1, "x": 2}]}, "loras[0].x", "unknown parameter"),
    ],
    ids=range(15),
)
def test_what_cannot_be_honoured_is_refused_by_name(server, changes, extra, parameter, said):
    with pytest.raises(openai.BadRequestError) as caught:
        server.api.videos.create(**ASKED | changes | {"extra_body": extra})
    assert (caught.value.param, said in caught.value.body["message"]) == (parameter, True)


def test_nothing_is_deleted_and_no_other_variant_or_order_is_made_up(server, finished):
    videos, (video, file) = server.api.videos, finished
    for call, said in (
        (lambda: videos.delete(video.id), "deletes this one by itself at 20"),
        (lambda: videos.download_content(video.id, variant="thumbnail"), "variant is"),
        (lambda: videos.list(order="asc"), "order is"),
        (lambda: videos.list(limit=101), "from 1 to 100"),
        (lambda: videos.list(after="x"), "after must be"),
    ):
        with pytest.raises(openai.BadRequestError, match=said):
            call()
    assert videos.download_content(video.id).content == file


def test_the_image_routes_refuse_a_video_model_and_default_to_another(server):
    images = server.api.images
    calls = partial(metric, server.pages, "warmkiln_call_seconds_count", method="GenerateStream")
    before = calls()
    for call in (images.generate, lambda **asked: images.edit(image=png(0), **asked)):
        with pytest.raises(openai.BadRequestError, match="use POST /v1/videos"):
            call(prompt="a", model="wan")
    assert images.generate(prompt="a", size="32x32", extra_body=QUICK).size == "32x32"
    assert eventually(lambda: calls() - before) == 1


def test_a_job_gives_each_video_by_its_url(server):
    path = server.http.submit({"prompt": "a", "size": "128x32", "frames": 5, "n": 2, **QUICK})
    response = server.http.ended(path)["response"]
    assert (response["warnings"], ["data" in each for each in response["videos"]]) == (
        [],
        [False] * 2,
    )
    expected = server.kiln.generate("a", batch_size=2, **SMALL).files
    files = [server.http.file(each["url"]) for each in response["videos"]]
    assert files == [("video/mp4", each) for each in expected]
    body = {"prompt": "a", "model": "wan", "output_format": "png"}
    assert "as video_format" in server.http.ask("POST", "/v1/jobs", body)[1]["error"]["message"]


@pytest.mark.slow
def test_a_list_has_pages_of_only_the_callers_own_videos(video_zoo, tmp_path):
    models = video_zoo.settings("wan", "ltx2")["models"] | {"demo": "demo"}
    named = callers(tmp_path, alice={"models": ["*"]}, bob={"models": ["*"]})
    with serving(tmp_path, models=models, callers=named, max_running_jobs=0) as server:
        videos, ids = server.api.videos, []
        for _ in range(3):
            ids.append(videos.create(**ASKED).id)
            of_images = server.kiln.submit_job("a", model="demo").id
        server.kiln.cancel_job(ids[0])
        assert [(each.id, each.status) for each in videos.list(limit=2)] == list(
            zip(ids[::-1], ("queued", "queued", "failed"), strict=True)
        )
        assert [videos.list(limit=most).has_more for most in (2, 3)] == [True, False]
        assert videos.retrieve(ids[0]).error.code == "cancelled"
        with pytest.raises(openai.NotFoundError, match="makes images"):
            videos.retrieve(of_images)
        with pytest.raises(openai.BadRequestError, match="queued"):
            videos.download_content(ids[1])
        with pytest.raises(openai.BadRequestError, match=f"/v1/jobs/{ids[1]}/cancel"):
            videos.delete(ids[1])

        bobs = server.api.with_options(api_key=token_of("bob")).videos
        assert list(bobs.list()) == []
        for call in (bobs.retrieve, bobs.download_content, bobs.delete):
            with pytest.raises(openai.NotFoundError, match="unknown job"):
                call(ids[1])

        keyed = {"model": "ltx2", "seconds": "4", "extra_headers": {"Idempotency-Key": "k"}}
        first, again = (videos.create(prompt="a", size="720x1280", **keyed) for _ in range(2))
        assert (first.id, first.size, first.seconds) == (again.id, "704x1280", "4.04")
        assert first.warmkiln["warnings"][0].startswith("size was rounded down")
        with pytest.raises(openai.BadRequestError, match=r"at least 0\.38 at 24 fps"):
            videos.create(prompt="a", model="ltx2", seconds="0.1")


@pytest.mark.slow
def test_a_closed_checkpoint_is_opened_to_learn_what_it_makes(video_zoo, tmp_path):
    video_zoo.pipeline("wan")
    for name in ("films", "films-too", "films-also"):
        shutil.copytree(video_zoo.home / "wan", tmp_path / "models" / name)
    shutil.copytree(DEMO_FOLDER, tmp_path / "models/draws")
    named = callers(tmp_path, alice={"models": ["*"]})
    settings = {"model_dir": tmp_path / "models", "callers": named}
    with serving(tmp_path / "data", **settings) as server:
        with pytest.raises(openai.BadRequestError, match="makes videos"):
            server.api.images.generate(prompt="a", model="films")
        with pytest.raises(openai.BadRequestError, match="makes images"):
            server.api.videos.create(prompt="a", model="draws")
        assert list(server.kiln.list_jobs()) == []
        video = server.api.videos.create_and_poll(**ASKED, model="films-too", poll_interval_ms=20)
        path = server.http.submit({"prompt": "a", "model": "films-also", "size": "16x16", **QUICK})
        assert server.http.ended(path)["response"]["warnings"] == []
    with serving(tmp_path / "data", **settings) as server:
        assert [(each.id, each.seconds) for each in server.api.videos.list()][1:] == [
            (video.id, "0.31")
        ]


@pytest.mark.slow
def test_a_video_that_the_safety_checker_caught_has_failed(video_zoo, tmp_path):
    video_zoo.pipeline("wan")
    add_safety_checker(folder := shutil.copytree(video_zoo.home / "wan", tmp_path / "wan"), -2)
    with serving(tmp_path, models={"wan": str(folder)}) as server:
        video = server.api.videos.create_and_poll(**ASKED, poll_interval_ms=20)
        assert (video.status, video.error.code) == ("failed", "content_policy_violation")
        with pytest.raises(openai.BadRequestError, match="safety checker"):
            server.api.videos.download_content(video.id)


@pytest.mark.slow
def test_chromium_plays_and_seeks_the_content(server, page):
    asked = ASKED | {"seconds": "2", "extra_body": QUICK | {"fps": 4}}
    video = server.api.videos.create_and_poll(**asked, poll_interval_ms=20)
    page.goto(f"http://{server.address}/v1/videos/{video.id}/content")
    assert page.locator("video").evaluate(PLAYS) == [128, 32, 2.25]
    assert page.locator("video").evaluate(SEEKS) == 1.5


def fill(page, **values):
    for name, value in values.items():
        page.locator(f"[name={name}]").fill(str(value))


def saved_video(page):
    with page.expect_download() as saving:
        page.get_by_text("Save video").click()
    assert saving.value.suggested_filename == "warmkiln-7.mp4"
    return saving.value.path().read_bytes()


@pytest.mark.slow
def test_the_console_previews_plays_and_saves(server, page):
    page.goto(f"http://{server.address}/")
    expect(page.get_by_label("Frames", exact=True)).to_have_attribute("placeholder", "81")
    for name in ("First frame", "Last frame", "Hires scale", "Low-noise guidance"):
        expect(page.get_by_label(name)).to_be_hidden()
    fill(page, prompt="a", fps=10, **SMALL | {"steps": 2})
    press(page, "Generate")
    expect(page.locator("#status")).to_contain_text("128×32, 5 frames at 10 fps")
    assert page.get_attribute("#picture", "src").startswith("data:image/jpeg")
    expect(page.locator("#picture")).to_be_hidden()
    assert page.locator("#video").evaluate(PLAYS) == [128, 32, 0.5]
    assert saved_video(page) == server.kiln.generate("a", fps=10, **SMALL | {"steps": 2}).files[0]


@pytest.mark.slow
def test_the_console_sends_both_frames_and_goes_back_to_pictures(server, page, tmp_path):
    page.goto(f"http://{server.address}/")
    page.get_by_label("Model").first.select_option(model := "wan-experts-first")
    fill(page, prompt="a", guidanceScale2=9, **SMALL | {"steps": 2})
    press(page, "Generate")
    expect(page.locator("#field-error")).to_contain_text("needs the video's first frame")
    for seed, name in enumerate(("First frame", "Last frame")):
        (file := tmp_path / f"{seed}.png").write_bytes(png(seed))
        page.get_by_label(name).set_input_files(file)
    press(page, "Generate")
    ends = {"init_image": png(0), "last_image": png(1), "guidance_scale_2": 9, "steps": 2}
    assert saved_video(page) == server.kiln.generate("a", model=model, **SMALL | ends).files[0]
    expect(page.locator("#warnings")).to_be_empty()

    page.get_by_label("Model").first.select_option("demo")
    expect(page.get_by_role("button", name="Start from it")).to_be_hidden()
    press(page, "Generate")
    expect(page.get_by_text("Save picture")).to_be_visible()
    expect(page.locator("#picture")).to_be_visible()
    assert page.get_attribute("#video", "src") is None


@pytest.mark.slow
def test_a_change_of_token_takes_the_video_away(video_zoo, page, tmp_path):
    named = callers(tmp_path, alice={"models": ["*"]})
    with serving(tmp_path, **video_zoo.settings("wan"), callers=named) as server:
        page.goto(f"http://{server.address}/")
        page.get_by_label("Token").fill(token_of("alice"))
        fill(page, prompt="alice's secret", **SMALL)
        press(page, "Generate")
        assert page.locator("#video[src]").evaluate(PLAYS)[:2] == [128, 32]
        page.get_by_label("Token").fill("")
        eventually(lambda: page.locator("#video").evaluate("(video) => !video.videoWidth"))
        assert [each for each in ("alice", "blob:") if each in page.content()] == []
