"""Every RPC and HTTP route, as one caller. The oracle is a server on which the other never was."""

import base64
import io
import json
import random
import re
import shutil
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import quote

import grpc
import pytest
from google.protobuf.json_format import MessageToDict, MessageToJson
from google.protobuf.message_factory import GetMessageClass

from tests.support import checkpoints, families, upscalers
from tests.support.callers import callers, token_of
from tests.support.fakes import FakeCompiler
from tests.support.named_files import SMALL, Stock
from tests.support.servers import eventually, free_address, inference_server
from tests.support.zoo import photo, seeded
from warmkiln import BuildFailedError, Client
from warmkiln.messages import message
from warmkiln.v1 import inference_pb2 as pb
from warmkiln.v1.inference_pb2_grpc import InferenceServiceStub
from warmkiln_service.config.settings import Settings
from warmkiln_service.gateway import console
from warmkiln_service.gateway.server import application

METHODS = pb.DESCRIPTOR.services_by_name["InferenceService"].methods_by_name
NO_JOB = "0" * 32
# Alice's own, Bob's, near misses of Bob's, and bare names that both have.
NAMES = {
    "model": ["", "base", "tuned", "alice/tuned", "secret-first", "secret-broken", "secret-frist"],
    "lora": ["style", "alice/style", "secret-named", "bob/secret-lora", "secret-lora", "bob/style"],
    "embedding": ["mood", "alice/mood", "secret-word", "bob/secret-word", "secret-wrod"],
    "vae": ["alice-vae", "secret-vae", "secret-broken-vae"],
    "controlnet": ["edges", "alice/edges", "bob/edges", "secret-net"],
    "upscaler": ["big", "alice/big", "bob/big", "bob/secret-big", "secret-big"],
    "ip_adapter": ["secret-face"],
}
NAMES["model"] += ["bob/tuned", "./bob/tuned/", "secret-tuned", "alice/../bob/tuned"]
NAMES["lora"] += ["./bob/secret-lora.safetensors", "bob\\style", "secret-lroa"]
OWN = {"model": ["", "base", "tuned"], "lora": ["style"], "embedding": ["mood"]}
OWN |= {"vae": ["alice-vae"], "controlnet": ["edges"], "upscaler": ["big"], "ip_adapter": []}


def png():
    photo((32, 32)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def write_files(stock, home, owner):
    """Both owners have the same bare names, and the same VAE in their models."""
    models = home / "model"
    names = {"model": ("tuned", "secret-tuned"), "lora": ("style", "secret-lora")}
    for kind, (usual, secret) in (names | {"embedding": ("mood", "secret-word")}).items():
        for name in (usual, secret) if owner == "bob" else (usual,):
            ending = "" if kind == "model" else ".safetensors"
            stock.write(kind, home / kind / owner / f"{name}{ending}")
    with seeded(len(owner)):
        families.write_controlnet(models / "controlnet" / owner / "edges", stock.base)
        families.alive(checkpoints.tiny_vae).save_pretrained(home / f"{owner}-vae")
    net = "realesr-general-x4v3" if owner == "alice" else "RealESRGAN_x2plus"
    file = upscalers.write(net, models / "upscale_models" / owner)
    file = file.rename(file.with_stem("big"))
    if owner == "bob":
        shutil.copy(file, file.with_stem("secret-big"))


def start(stack, home, stock, has_bob, films=None):
    grants = {"models": ["base", "alice/*"], "add_ons": ["alice/*", "alice-vae"]}
    tables = {"alice": grants | {"loras": ["alice/*"], "embeddings": ["alice/*"]}}
    models, vaes = {"base": str(stock.base)}, {"alice-vae": str(home / "alice-vae")}
    settings = {f"{kind}_dir": home / kind for kind in ("model", "lora", "embedding")}
    if has_bob:
        tables["secret-bob"] = dict.fromkeys(tables["alice"], ("base", "bob/*", "secret-*"))
        first = str(shutil.copytree(home / "model/bob/secret-tuned", home / "first"))
        models = {"secret-first": first, "secret-broken": str(home / "none"), **models}
        models["secret-films"] = films
        vaes |= {"secret-vae": str(home / "bob-vae"), "secret-broken-vae": str(home / "none")}
        settings["loras"] = {"secret-named": str(home / "lora/bob/secret-lora.safetensors")}
        settings["ip_adapters"] = {"secret-face": str(home / "none")}
    (deployers := home / "deployers").write_text("\n".join(map(token_of, (*tables, "operator"))))
    settings |= {"compile_token_file": deployers, "reload_token_file": deployers}
    settings |= {"callers": callers(home, **tables), "models": models, "vaes": vaes}
    settings |= {"http": free_address(), "demand_report_seconds": 1, "replica": "one"}
    address = stack.enter_context(inference_server(home / "data", **settings))
    stub = InferenceServiceStub(stack.enter_context(grpc.insecure_channel(address)))
    return SimpleNamespace(address=address, http=settings["http"], stub=stub, job=NO_JOB)


def work_as_bob(server, compiler):
    """Gives what Alice must never see."""
    picture, secrets = photo((32, 32)), {"secret-", "bob/"}
    with Client(server.address, token=token_of("secret-bob")) as bob:
        everything = {"prompt": "secret-word, mood <lora:secret-lora> <lora:style>"}
        everything |= {"controls": [{"name": "bob/edges", "image": picture}], "vae": "secret-vae"}
        everything |= {"upscale": {"name": "bob/big"}, "loras": ["secret-named"]}
        for fields in ({}, {"model": "tuned"}, {"model": "base", **everything}):
            result = bob.generate(**{"prompt": "a"} | SMALL | fields, miss_policy="wait")
            secrets |= {*result.lora_hashes.values(), *result.embedding_hashes.values()}
            secrets |= set() if fields.get("model") == "base" else {result.model_hash}
            own = (e for e in result.engines if e.component == "denoiser" and e.model != "base")
            secrets |= {text for e in own for text in (e.key, e.key_fields["model_hash"])}
        compiler.error = 1  # Alice's models share its VAE's engine, and so its failure
        with pytest.raises(BuildFailedError):
            bob.compile(requests=[{"prompt": "a"} | SMALL | {"width": 48}])
        compiler.error = 0
        server.job = bob.submit_job("a", **SMALL, idempotency_key="key").id
        secrets.add(base64.b64encode(bob.wait_for_job(server.job).files[0]).decode()[60:200])
        small = {"width": 16, "height": 16, "frames": 1, "steps": 1}
        server.video = bob.submit_job("a", model="secret-films", **small, miss_policy="eager").id
        bob.wait_for_job(server.video)
    assert server.video in http(server, "GET", "/v1/videos", caller="secret-bob")[0]["text"]
    eventually(lambda: len(rpc(server, "ListShapes", {}, "secret-bob")[0].get("demanded", ())) > 2)
    return secrets | {server.job, server.video}


def auth(name):
    return [("authorization", f"Bearer {token_of(name)}")]


@pytest.fixture(scope="module")
def servers(tmp_path_factory, video_zoo):
    home = tmp_path_factory.mktemp("isolation")
    stock = Stock(home)
    write_files(stock, home / "alone", "alice")
    write_files(stock, shutil.copytree(home / "alone", home / "shared"), "bob")
    with ExitStack() as stack:
        (compiler := FakeCompiler()).may_finish.set()
        compiler.install(stack.enter_context(pytest.MonkeyPatch.context()))
        films = video_zoo.settings("wan")["models"]["wan"]
        shared = start(stack, home / "shared", stock, has_bob=True, films=films)
        shared.secrets = work_as_bob(shared, compiler)
        yield shared, start(stack, home / "alone", stock, has_bob=False)


def rpc(server, method, fields, caller="alice"):
    """Its replies, and then its error."""
    request = message(GetMessageClass(METHODS[method].input_type), fields)
    answers = []
    try:
        reply = getattr(server.stub, method)(request, metadata=auth(caller), timeout=120)
        for each in reply if METHODS[method].server_streaming else [reply]:
            answers.append(MessageToDict(each))
    except grpc.RpcError as error:
        answers.append({"code": error.code().name, "error": error.details()})
    return answers


def http(server, verb, path, body=None, caller="alice"):
    headers = dict(auth(caller))
    if isinstance(body, dict) and "image" in body:
        parts = [(f'name="{n}"', str(v).encode()) for n, v in body.items() if n != "image"]
        parts.append(('name="image"; filename="a.png"', body["image"]))
        start = "--cut\r\nContent-Disposition: form-data; {}\r\n\r\n".format
        body = (
            b"".join(start(name).encode() + value + b"\r\n" for name, value in parts) + b"--cut--"
        )
        headers["content-type"] = "multipart/form-data; boundary=cut"
    with closing(HTTPConnection(server.http, timeout=120)) as connection:
        connection.request(
            verb, path, json.dumps(body) if isinstance(body, dict) else body, headers
        )
        reply = connection.getresponse()
        text = reply.read().decode(errors="replace")
    return [{"code": reply.status, "error" if reply.status >= 400 else "text": text}]


def drawing(chance, kind=None, name=None):
    """With this name, and some of Alice's own."""
    names = {k: chance.choice(own) for k, own in OWN.items() if own and chance.random() < 0.2}
    names |= {kind: name} if kind else {}
    fields = {**SMALL, "prompt": "a", "miss_policy": "wait", "model": names.get("model", "")}
    if lora := names.get("lora"):
        fields |= chance.choice([{"loras": [lora]}, {"prompt": f"a <lora:{lora}>"}])
    if word := names.get("embedding"):
        fields["prompt"] += f", {chance.choice(['', 'embedding:'])}{word}"
    for key, field in (("controlnet", "controls"), ("ip_adapter", "image_prompts")):
        fields |= {field: [{"name": names[key], "image": png()}]} if key in names else {}
    fields |= {"upscale": {"name": names["upscaler"]}} if "upscaler" in names else {}
    return fields | {"vae": names.get("vae", "")}


def calls(chance, job, video):
    """Each is (a method or a route, a function of the server, what was sent)."""

    def by_rpc(method, fields):
        return method, lambda server: rpc(server, method, fields), fields

    def by_http(verb, route, body=None, **places):
        path = re.sub(r"{(\w+)\S*?}", lambda found: quote(places[found[1]]), route)
        return f"{verb} {route}", lambda server: http(server, verb, path, body), (path, body)

    def by_console(method, fields):
        sent = MessageToJson(message(console._CALLS[method], fields))
        return by_http("POST", "/console/{method}", sent, method=method)

    def in_any_way(method, fields):
        ways = [by_rpc, by_console] if method in console._CALLS else [by_rpc]
        return chance.choice(ways)(method, fields)

    for kind, names in NAMES.items():
        for name in names:
            asked = drawing(chance, kind, name)
            yield by_rpc("Generate", asked)
            yield in_any_way(
                *chance.choice(
                    [
                        ("GenerateStream", {"request": asked}),
                        ("SubmitJob", {"request": asked}),
                        ("Compile", {"requests": [asked], "dry_run": chance.random() < 0.5}),
                    ]
                )
            )
    for name in NAMES["model"]:
        body = {"prompt": "a", "model": name or "base", "size": "32x32", "steps": 1, "seed": 1}
        yield by_rpc("Generate", drawing(chance) | {"refiner": {"model": name}})
        yield by_rpc("Compile", {"kinds": [{"model": name, "shape": {"width": 32, "height": 32}}]})
        yield by_http("GET", "/v1/models/{name:path}", name=name or "base")
        yield by_http("POST", "/v1/images/generations", body)
        yield by_http("POST", "/v1/images/edits", body | {"image": png(), "steps": 2})
        yield by_http("POST", "/v1/jobs", body)
        yield by_http("POST", "/v1/videos", body)
    for name in ("", "sora-2", "secret-films"):
        yield by_http("POST", "/v1/videos", {"prompt": "a", "model": name})
    yield by_http("GET", "/v1/videos")
    for verb, end in (("GET", ""), ("GET", "/content"), ("DELETE", "")):
        yield by_http(verb, "/v1/videos/{id}" + end, id=video)
    for name in NAMES["upscaler"]:
        yield by_rpc("Upscale", asked := {"name": name, "image": png(), "miss_policy": "wait"})
        yield in_any_way("UpscaleStream", {"request": asked})
    yield by_rpc("SubmitJob", {"request": drawing(chance), "idempotency_key": "key"})
    for method in ("GetJob", "WatchJob", "DownloadJob", "CancelJob"):
        yield by_rpc(method, {"id": job})
    for verb, end in (("GET", ""), ("GET", "/events"), ("POST", "/cancel")):
        yield by_http(verb, "/v1/jobs/{id}" + end, id=job)
    yield by_http("GET", "/v1/jobs/{id}/files/{index}", id=job, index="0")
    for method in ("ListModels", "ListEngines", "ListShapes", "GetServerInfo"):
        yield from (by_rpc(method, {}), by_console(method, {}))
    yield from (by_rpc("ListJobs", {}), by_http("GET", "/v1/jobs"), by_http("GET", "/v1/models"))
    yield from (by_http("GET", e.path) for e in routes() if "." in e.path or e.path == "/")


def routes():
    return application(None, Settings())._app.routes


def lasting(answers):
    """What must be the same on both servers."""
    last = answers[-1] if answers else {}
    done = last.get("done", last)
    kept = "code", "error", "images", "modelHash", "loraHashes", "embeddingHashes", "warnings"
    return {key: done[key] for key in (*kept, "models", "loras") if key in done}


def leaks(secrets, answers, sent):
    """A caller's own words come back in errors, so those do not count."""
    text, asked = (json.dumps(each, default=str).replace("\\", "") for each in (answers, sent))
    names = (name.replace("\\", "") for each in NAMES.values() for name in each)
    for name in sorted(filter(asked.__contains__, names), key=len, reverse=True):
        text = text.replace(name, "")
    return {each for each in secrets if each in text and each not in asked}


def test_a_caller_finds_nothing_of_anothers(servers):
    shared, alone = servers
    tried, codes = set(), set()
    for name, call, sent in calls(random.Random(0), shared.job, shared.video):
        answers = call(shared)
        assert leaks(shared.secrets, answers, sent) == set(), (name, sent, answers)
        assert lasting(answers) == lasting(call(alone)), (name, sent)
        tried.add(name)
        codes.add(answers[-1].get("code"))
    assert rpc(shared, "ListModels", {}) == rpc(alone, "ListModels", {})
    assert {None, 200, 404, "NOT_FOUND"} <= codes
    served = {f"{verb} {each.path}" for each in routes() for verb in each.methods - {"HEAD"}}
    assert tried | {"Reload"} == {*METHODS, *served}


def test_what_a_shared_engine_says_of_its_failure_names_no_other_model(servers):
    shared, _ = servers
    asked = {**SMALL, "width": 48, "prompt": "a", "miss_policy": "wait"}
    answers = rpc(shared, "Generate", asked)
    assert "differs from eager" in answers[0]["error"]
    for policy in ("eager", "fail"):
        answers += rpc(shared, "Generate", asked | {"miss_policy": policy})
    answers += rpc(shared, "Compile", {"requests": [asked]})
    answers += rpc(shared, "ListEngines", {})
    assert leaks(shared.secrets, answers, asked) == set()


@pytest.mark.parametrize("method", ["ListModels", "ListEngines", "ListShapes", "GetServerInfo"])
def test_the_operator_sees_what_a_caller_does_not(servers, method):
    shared, _ = servers
    assert "secret-" in leaks(shared.secrets, rpc(shared, method, {}, "operator"), {})


def test_the_operator_cannot_draw_for_nobody(servers):
    for method in ("Generate", "SubmitJob"):
        assert rpc(servers[0], method, {}, "operator")[0]["code"] == "PERMISSION_DENIED"
    assert rpc(servers[0], "ListJobs", {}, "operator") == [{}]


def test_a_reload_tells_a_caller_no_names(servers):
    shared, _ = servers
    assert "secret-" in leaks(shared.secrets, rpc(shared, "Reload", {}, "operator"), {})
    answers = rpc(shared, "Reload", {})
    assert answers[-1]["code"] == "FAILED_PRECONDITION"
    assert leaks(shared.secrets, answers, {}) == set()
