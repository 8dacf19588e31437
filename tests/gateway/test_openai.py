"""OpenAI's own client, and bare HTTP, against a real server's gateway."""

import base64
import io
import json
import socket
import ssl
import sys
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import openai
import pytest
from PIL import Image

from tests.support.certificates import Authority
from tests.support.checkpoints import add_safety_checker
from tests.support.pictures import EQUAL_DB, oracle, psnr
from tests.support.servers import eventually, free_address, inference_server, metric
from tests.support.zoo import mask, photo
from warmkiln import Client, FailedPreconditionError, InvalidArgumentError

TOKEN = "gateway-0123456789abcdef"
PROMPT, QUICK = "a red circle", {"seed": 1, "steps": 3}
GENERATIONS = "/v1/images/generations"


@contextmanager
def gateway(home, **settings):
    http, pages = free_address(), free_address()
    settings = {"backend": "eager", "http": http, "metrics_listen": pages} | settings
    with inference_server(home, **settings) as address, Client(address, token=TOKEN) as kiln:
        kiln.http, kiln.pages = http, pages
        kiln.openai = openai.OpenAI(base_url=f"http://{http}/v1", api_key=TOKEN, max_retries=0)
        yield kiln


@pytest.fixture(scope="module")
def kiln(tmp_path_factory):
    (token := (home := tmp_path_factory.mktemp("gateway")) / "token").write_text(TOKEN)
    settings = {"token_file": token, "http_hosts": "Kiln.example", "max_request_size": "1MiB"}
    with gateway(home, **settings, max_input_pixels=100_000) as client:
        yield client


def exchange(kiln, method, path, body=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    with closing(HTTPConnection(kiln.http, timeout=60)) as connection:
        connection.request(method, path, body, {"authorization": f"Bearer {TOKEN}"} | headers)
        reply = connection.getresponse()
        return reply.status, json.loads(reply.read())


def png(image, **options):
    image.save(file := io.BytesIO(), "png", **options)
    return file.getvalue()


def picture(text):
    return Image.open(io.BytesIO(base64.b64decode(text)))


def with_holes(image):
    (image := image.convert("RGBA")).putalpha(mask().convert("L").point(lambda level: 255 - level))
    return image


def test_it_lists_models_and_generates_what_diffusers_does(kiln):
    assert list(kiln.openai.models.list()) == [kiln.openai.models.retrieve("demo")]
    reply = kiln.openai.images.generate(
        prompt=PROMPT, n=2, size="96x64", extra_body=QUICK, extra_headers={"x-request-id": "mine"}
    )
    for seed, image in enumerate(reply.data, 1):
        expected = oracle(PROMPT, seed, steps=3, width=96, height=64)
        assert (image.seed, psnr(picture(image.b64_json), expected) >= EQUAL_DB) == (seed, True)
    assert (len(reply.data), reply.size, reply._request_id) == (2, "96x64", "mine")
    assert [use["backend"] for use in reply.warmkiln["engines"]] == ["eager"] * 2


def test_a_tools_own_model_name_and_options_work_and_the_reply_says_what_did_not(kiln):
    options = {"quality": "hd", "response_format": "url", "output_format": "webp", "user": "me"}
    reply = kiln.openai.images.generate(prompt="", model="dall-e-3", **options, extra_body=QUICK)
    kind, text = reply.data[0].url.split(",")
    assert (kind, picture(text).format) == ("data:image/webp;base64", "WEBP")
    assert [each.split()[:3] for each in reply.warmkiln["warnings"]] == [
        ["quality", "has", "no"],
        ["the", "default", "model"],
    ]


@pytest.mark.parametrize(
    "form", ["no mask", "transparent", "turned", "white", "holes in the image"]
)
def test_an_edit_equals_the_services(kiln, form):
    image, holes, turn = photo(), with_holes(photo()), Image.Exif()
    turn[0x0112] = 6
    masks = {
        "transparent": png(holes),
        "turned": png(holes.transpose(Image.Transpose.ROTATE_90), exif=turn),
        "white": png(mask().convert("RGBA")),
    }
    image = holes if form == "holes in the image" else image
    given = {"mask": masks[form]} if form in masks else {}
    reply = kiln.openai.images.edit(image=[png(image)], prompt=PROMPT, **given, extra_body=QUICK)
    plain, masked = (
        kiln.generate(PROMPT, init_image=image, mask_image=each, **QUICK) for each in (None, mask())
    )
    assert psnr(plain.images[0], masked.images[0]) < EQUAL_DB
    expected = plain if form == "no mask" else masked
    assert base64.b64decode(reply.data[0].b64_json) == expected.files[0]


def test_a_stream_has_its_partial_images_and_then_the_whole(kiln):
    options = {"prompt": PROMPT, "extra_body": {"seed": 1, "steps": 6}}
    *partial, last = kiln.openai.images.generate(**options, stream=True, partial_images=2)
    assert [(each.type, each.partial_image_index) for each in partial] == [
        ("image_generation.partial_image", index) for index in (0, 1)
    ]
    assert picture(partial[0].b64_json).format == "JPEG"
    assert last.b64_json == kiln.openai.images.generate(**options).data[0].b64_json


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "kind", "parameter", "advice"),
    [
        ({"size": "65x64"}, openai.BadRequestError, "size", "nearest is 64"),
        ({"size": "large"}, openai.BadRequestError, "size", "512x768"),
        ({"n": 9}, openai.BadRequestError, "n", "8"),
        ({"n": 0}, openai.BadRequestError, "n", "1"),
        ({"background": "transparent"}, openai.BadRequestError, "background", "opaque"),
        ({"model": "dmeo"}, openai.NotFoundError, "model", "did you mean 'demo'"),
        ({"extra_body": {"seed": -2}}, openai.BadRequestError, "seed", "cannot be"),
        ({"extra_body": {"sead": 1}}, openai.BadRequestError, None, "did you mean 'seed'"),
        ({"extra_body": {"init_image": __file__}}, openai.BadRequestError, None, "unknown"),
    ],
)
def test_errors_are_openais(kiln, stream, options, kind, parameter, advice):
    with pytest.raises(kind) as caught:
        kiln.openai.images.generate(prompt=PROMPT, stream=stream, **options)
    assert (caught.value.param, caught.value.type) == (parameter, "invalid_request_error")
    assert advice in caught.value.body["message"]


@pytest.mark.parametrize(
    ("files", "parameter"),
    [
        ({"image": b"not an image"}, "image"),
        ({"image": b""}, "image"),
        ({"image": [png(photo())] * 2}, "image"),
        ({"image": png(photo()), "mask": png(with_holes(photo()))[:-200]}, "mask"),
        ({"image": png(photo()), "mask": png(Image.new("RGBA", (400, 400)))}, "mask"),
    ],
    ids=range(5),
)
def test_a_bad_upload_is_named(kiln, files, parameter):
    with pytest.raises(openai.BadRequestError) as caught:
        kiln.openai.images.edit(prompt=PROMPT, **files)
    assert caught.value.param == parameter


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (GENERATIONS, b"{", 400),
        (GENERATIONS, b"[]", 400),
        (GENERATIONS, b"\xff\xff\xff", 400),
        (GENERATIONS, b"[" * 100_000, 400),
        (GENERATIONS, rb'{"prompt": "\ud800"}', 400),
        (GENERATIONS, rb'{"prompt": "", "\ud800": 1}', 400),
        (GENERATIONS, b'{"prompt": "", "guidance_scale": NaN}', 400),
        (GENERATIONS, bytes(1 + 2**20), 413),
        (GENERATIONS, [bytes(2**19)] * 2 + [b"and more, with no length"], 413),
        ("/v1/images/edits", b'{"prompt": ""}', 400),
        ("/v1/chat/completions", b"{}", 404),
        ("/v1/models", b"{}", 405),
        ("/console/GenerateStream", b'{"none": 1}', 400),
        ("/console/GenerateStream", b"\xff", 400),
        ("/console/Compile", b"{}", 403),
        ("/console/Reload", b"{}", 404),
    ],
    ids=range(16),
)
def test_a_bad_request_gets_an_error_in_json(kiln, path, body, status):
    found, reply = exchange(kiln, "POST", path, body)
    keys = reply["error"].keys() - ({"field"} if path.startswith("/console") else set())
    assert (found, keys) == (status, {"message", "type", "param", "code"})


def test_it_takes_the_services_tokens(kiln):
    for key in ("none", "another-0123456789abcdef"):
        with pytest.raises(openai.AuthenticationError):
            kiln.openai.with_options(api_key=key).images.generate(prompt=PROMPT)
    assert exchange(kiln, "GET", "/v1/models", authorization="Bearer é")[0] == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "kiln.example:443", "origin": "https://kiln.example:443"}, 200),
        ({"host": "[::1]:80", "sec_fetch_site": "same-origin"}, 200),
        ({"host": "other.example", "origin": "http://other.example"}, 403),
        ({"host": "localhost.other.example"}, 403),
        ({"host": "localhost", "origin": "http://localhost:3000"}, 403),
        ({"origin": "null"}, 403),
        ({"sec_fetch_site": "same-site"}, 403),
        ({"sec_fetch_site": "cross-site", "sec_fetch_dest": "document"}, 403),
    ],
)
def test_other_sites_are_refused(kiln, headers, status):
    assert exchange(kiln, "POST", "/console/ListModels", b"{}", **headers)[0] == status


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gives_a_delay_and_a_caller_who_leaves_frees_its_place(
    compiler, tmp_path, stream
):
    compiler.may_finish.clear()
    limits = {"max_running_requests": 1, "max_queued_requests": 1}
    body = json.dumps({"prompt": "", "miss_policy": "wait", "stream": stream})
    with gateway(tmp_path, backend="auto", **limits) as kiln:
        callers = [HTTPConnection(kiln.http) for _ in "ab"]
        for caller in callers:
            caller.request("POST", GENERATIONS, body)
        eventually(lambda: metric(kiln.pages, "warmkiln_requests") == 2)
        with pytest.raises(openai.RateLimitError) as caught:
            kiln.openai.with_options(api_key="none").images.generate(prompt="")
        assert int(caught.value.response.headers["retry-after"]) >= 1
        for caller in callers:
            caller.close()
        eventually(lambda: metric(kiln.pages, "warmkiln_requests") == 0, 30)


def test_an_image_that_the_safety_checker_catches_is_an_error(demo_copy, tmp_path):
    add_safety_checker(demo_copy, -2.0)
    with gateway(tmp_path, models={"guarded": str(demo_copy)}) as kiln:
        with pytest.raises(openai.BadRequestError) as caught:
            kiln.openai.images.generate(prompt=PROMPT, extra_body=QUICK)
        with pytest.raises(openai.APIError, match="safety checker"):
            list(kiln.openai.images.generate(prompt=PROMPT, extra_body=QUICK, stream=True))
    assert caught.value.code == "content_policy_violation"


def test_it_has_the_services_tls_and_follows_a_rotation(tmp_path):
    def answers(authority, identity):
        context = ssl.create_default_context(cafile=authority.file)
        context.verify_flags = ssl.VERIFY_DEFAULT
        if identity:
            context.load_cert_chain(*identity)
        http = openai.DefaultHttpxClient(verify=context)
        with openai.OpenAI(base_url=url, api_key="none", http_client=http, max_retries=0) as client:
            try:
                return bool(client.models.list().data)
            except openai.APIConnectionError:
                return False

    old, new = Authority(tmp_path, "old"), Authority(tmp_path, "new")
    (trusted := tmp_path / "trusted").write_bytes(old.file.read_bytes())
    files = dict(zip(("tls_cert", "tls_key"), old.issue("server"), strict=True))
    with gateway(tmp_path, **files, tls_client_ca=trusted) as kiln:
        url, callers = f"https://{kiln.http}/v1", [None, old.issue("first"), new.issue("second")]
        assert [answers(old, each) for each in callers] == [False, True, False]
        new.issue("server")
        trusted.write_bytes(new.file.read_bytes())
        assert [answers(new, each) for each in callers] == [False, False, True]


def test_it_does_not_start_exposed_on_a_taken_port_or_without_its_extra(tmp_path, monkeypatch):
    def start(http):
        with gateway(tmp_path, http=http):
            pass

    with pytest.raises(InvalidArgumentError, match="in the clear"):
        start("0.0.0.0:0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(FailedPreconditionError, match="pick another with --http"):
            start(address)
    monkeypatch.delitem(sys.modules, "warmkiln_service.gateway.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(FailedPreconditionError, match=r"warmkiln\[http\]"):
        start(address)


@pytest.mark.parametrize(("hires", "size"), [(False, "64x64"), (0, "64x64"), (True, "128x128")])
def test_hires_can_be_switched(kiln, hires, size):
    body = json.dumps({"prompt": PROMPT, "size": "64x64", "hires": hires, **QUICK})
    assert exchange(kiln, "POST", GENERATIONS, body)[1]["size"] == size


def test_an_image_holds_no_prompt_unless_asked_and_a_safety_identifier_is_ignored(kiln):
    for asked in ({}, {"png_text": True}):
        reply = kiln.openai.images.generate(
            prompt=PROMPT, extra_body=QUICK | asked | {"safety_identifier": "someone"}
        )
        assert ("parameters" in picture(reply.data[0].b64_json).text) == bool(asked)
        assert "warnings" not in reply.warmkiln


def test_no_partial_image_passes_a_safety_checker(demo_copy, tmp_path):
    add_safety_checker(demo_copy, -2.0)
    seen, options = [], {"stream": True, "partial_images": 3, "extra_body": {"steps": 8}}
    with gateway(tmp_path, models={"m": str(demo_copy)}) as kiln, pytest.raises(openai.APIError):
        seen += (each.type for each in kiln.openai.images.generate(prompt=PROMPT, **options))
    assert seen == []


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"GET /v1/models HTTP/1.1\r\n",
        b"GET /v1/models HTTP/1.1\r\nhost: localhost\r\n\r\nG",
        f"POST {GENERATIONS} HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{{".encode(),
    ],
    ids=["nothing", "half a header", "a byte after a request", "half a body"],
)
def test_connections_that_stall_are_closed_and_others_are_then_served(tmp_path, monkeypatch, sent):
    for name in ("connections.HEADER_SECONDS", "middleware.BODY_SECONDS"):
        monkeypatch.setattr(f"warmkiln_service.gateway.{name}", 0.5)
    limits = dict.fromkeys(["max_running_requests", "max_queued_requests", "max_other_calls"], 1)
    with gateway(tmp_path, **limits) as kiln, ExitStack() as held:
        host, port = kiln.http.split(":")
        idle = [held.enter_context(socket.create_connection((host, port), 30)) for _ in range(8)]
        for each in idle:
            each.sendall(sent)
        for each in idle:
            each.makefile("rb").read()  # until the server closes it
        assert exchange(kiln, "GET", "/v1/models")[0] == 200
