"""Each makes a list of calls with one language's client, and says how each ended."""

import base64
import hashlib
import json
import os
import shutil
import subprocess

from google.protobuf.json_format import ParseDict

from tests.support.programs import ROOT, find_program
from warmkiln import Client, JobState, Tls, WarmkilnError, job_error
from warmkiln.transport import INFERENCE_SERVICE
from warmkiln.v1.inference_pb2 import GenerateRequest, ListJobsRequest, UpscaleRequest

DEBIANS_GO = "/usr/share/gocode"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def digests(files):
    return [hashlib.sha256(file).hexdigest() for file in files]


class Python:
    def calls(self, address, tls, calls):
        files = Tls(*map(str.encode, tls)) if tls else None
        return [self._ending(address, files, call) for call in calls]

    def _ending(self, address, tls, call):
        try:
            with Client(address, tls=tls, token=call.get("token"), retries=call["retries"]) as kiln:
                return self._make(kiln, call, call["timeoutMs"] / 1000)
        except WarmkilnError as error:
            reason = "" if error.code.name == "DEADLINE_EXCEEDED" else error.reason
            return failure(error.code.name, reason, error.field, error.mismatch)
        except KeyboardInterrupt:
            return failure("CANCELLED", "")

    def _make(self, kiln, call, timeout):
        if "job" in call:
            return self._about_jobs(kiln, call, timeout=timeout)
        if "compile" in call:
            shapes, model = call["compile"]["shapes"], call["compile"].get("model")
            sizes = [(each["width"], each["height"]) for each in shapes]
            uses = kiln.compile(sizes, model=model, frames=shapes[0].get("frames"), timeout=timeout)
            return {"engines": [use.key for use in uses]}
        if "upscale" in call:
            asked = ParseDict(call["upscale"], UpscaleRequest())
            return {"images": digests(kiln.upscale(asked.image, asked.name, timeout=timeout).files)}
        if "generate" not in call:
            model, loaded = kiln.list_models()[0].name, len(kiln.list_engines())
            return {"model": model, "loaded": loaded, "replica": kiln.server_info().replica}
        steps = []

        def hear(event):
            assert not event.WhichOneof("event").endswith("chunk")
            if event.HasField("step"):
                steps.append(event)
                if len(steps) == call.get("cancelAtStep"):
                    raise KeyboardInterrupt

        options = _options(call["generate"])
        result = kiln.generate(**options, on_event=hear, timeout=timeout, request_id="scenario")
        ending = _files(result) | {"steps": len(steps)}
        return ending | {"attempts": result.attempts, "requestId": result.request_id}

    def _about_jobs(self, kiln, call, **usual):
        match call["job"]:
            case "submit":
                options = _options(call["request"]) | {"idempotency_key": call.get("key")}
                return {"id": kiln.submit_job(**options, **usual).id}
            case "get" | "cancel" as verb:
                return _standing(getattr(kiln, f"{verb}_job")(call["id"], **usual))
            case "watch":
                heard = []
                ended = kiln.watch_job(call["id"], on_event=heard.append, **usual)
                return _standing(ended) | {"heard": JobState.Name(heard[-1].state)}
            case "wait" | "download" as verb:
                get = kiln.wait_for_job if verb == "wait" else kiln.download_job
                result = get(call["id"], **usual)
                return _files(result) | {"pixels": result.usage.output_pixels}
        asked = ParseDict(call["request"], ListJobsRequest())
        listed = kiln.list_jobs(asked.state, page_size=asked.page_size, **usual)
        return {"ids": [job.id for job in listed]}


def _files(result):
    if result.videos:
        return {"videos": digests(each.data for each in result.videos)}
    return {"images": digests(result.files)}


def _options(request):
    fields = ParseDict(request, GenerateRequest()).ListFields()
    return {"prompt": ""} | {field.name: value for field, value in fields}


def _standing(job):
    return {"state": JobState.Name(job.state), "failed": job_error(job) is not None}


def failure(code, reason=None, field="", mismatch=()):
    reason = code if reason is None else reason
    return {"code": code, "reason": reason, "field": field, "mismatch": list(mismatch)}


class Program:
    def __init__(self, scenario, example):
        self._scenario, self.example = scenario, example

    def calls(self, address, tls, calls):
        given = json.dumps({"address": address, "tls": tls, "calls": calls})
        return json.loads(run(*self._scenario, input=given))


def typescript(home):
    """As a user gets it: packed, so that a file left out of the package is missed."""
    node, source = find_program("node"), ROOT / "clients/node"
    packed = run(find_program("npm"), "pack", "--dry-run", "--json", "--ignore-scripts", cwd=source)
    names = [each["path"] for each in json.loads(packed)[0]["files"]]
    for name in (*names, "dist/test/scenario.js", "dist/examples/draw.js"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source / name, home / name)
    (home / "node_modules").symlink_to(source / "node_modules")
    return Program([node, home / "dist/test/scenario.js"], [node, home / "dist/examples/draw.js"])


def go(home):
    """With Debian's libraries, which needs no module proxy."""
    tool, find = find_program("go"), {"GO111MODULE": "off", "GOPATH": f"{home}:{DEBIANS_GO}"}
    source = shutil.copytree(ROOT / "clients/go", home / "src/warmkiln/clients/go")
    environment = os.environ | find | {"GOCACHE": str(ROOT / ".tools/go-cache"), "CGO_ENABLED": "0"}
    assert run(find_program("gofmt"), "-l", source) == ""
    run(tool, "build", "-o", f"{home}/", "./...", cwd=source, env=environment)
    return Program([home / "scenario"], [home / "draw", "-server"])


def grpcurl(*arguments):
    return run(find_program("grpcurl", "grpcurl"), "-plaintext", *arguments)


def drawn_by_grpcurl(address, request):
    reply = grpcurl("-d", json.dumps(request), address, f"{INFERENCE_SERVICE}/Generate")
    return digests(base64.b64decode(image["data"]) for image in json.loads(reply)["images"])
