"""Metrics, traces and logs, and the dashboard and the manual that describe them."""

import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.sdk.trace import TracerProvider

from tests.support.servers import (
    cache_server,
    eventually,
    free_address,
    inference_server,
    metric,
    page,
)
from warmkiln import Client, DeadlineExceededError, FailedPreconditionError, WarmkilnError
from warmkiln.v1.inference_pb2 import GenerateRequest
from warmkiln.v1.inference_pb2_grpc import InferenceServiceStub
from warmkiln_cache.settings import CacheSettings
from warmkiln_hosting.logs import JsonFormatter, TextFormatter
from warmkiln_service.config.settings import Settings

ROOT = Path(__file__).parents[3]
SECRET = "a private wish"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for group in request.resource_spans:
            facts = {each.key: each.value.string_value for each in group.resource.attributes}
            spans = (span for scope in group.scope_spans for span in scope.spans)
            self.spans += [(facts["service.name"], span) for span in spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@contextmanager
def collecting():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"http://127.0.0.1:{port}", collector.spans
    finally:
        server.stop(None)


def test_one_trace_runs_from_the_client_through_the_service_to_the_cache(compiler, tmp_path):
    provider = TracerProvider(shutdown_on_exit=False)
    with (
        collecting() as (endpoint, spans),
        cache_server(tmp_path / "cache", otlp_endpoint=endpoint) as cache,
        inference_server(tmp_path, cache=cache, otlp_endpoint=endpoint) as address,
        provider.get_tracer("test").start_as_current_span("page") as root,
    ):
        kiln = Client(address, tracer_provider=provider)
        kiln.generate(SECRET, steps=1, miss_policy="wait", request_id="r1")
        with pytest.raises(WarmkilnError):
            kiln.generate(f"<lora:{SECRET}>")
    by_id = {span.span_id: span for _, span in spans}

    def lineage(span):
        parent = by_id.get(span.parent_span_id)
        return [*(lineage(parent) if parent else []), span.name.rpartition("/")[2]]

    def facts(span):
        return {each.key: each.value.string_value for each in span.attributes}

    others = [span for _, span in spans if int.from_bytes(span.trace_id) != root.context.trace_id]
    # For no request, a replica looks for plans that it owes the cache, and deals in demand.
    apart = ["ListEntries"], ["ReportDemand"], ["GetDemand"]
    assert [each for each in map(lineage, others) if each not in apart] == []
    in_cache = [span for name, span in spans if name == "warmkiln-cache" and span not in others]
    assert ["GenerateStream", "engines", "Lookup"] in map(lineage, in_cache)
    assert ["GenerateStream", "engines", "build", "Commit"] in map(lineage, in_cache)
    assert {facts(span)["request_id"] for span in in_cache} == {"r1"}
    good, bad = (span for _, span in spans if span.name.endswith("/GenerateStream"))
    assert facts(good)["warmkiln.engines"] == "denoiser:BUILT,vae_decoder:BUILT"
    assert (good.status.message, bad.status.message) == ("", "NOT_FOUND")
    assert good.parent_span_id not in (b"", root.context.span_id.to_bytes(8)), "the client's span"
    assert SECRET not in str(spans)


def test_metrics_count_what_happened_and_are_those_of_the_manual_and_the_dashboard(
    compiler, tmp_path
):
    ours, its = free_address(), free_address()
    with (
        cache_server(tmp_path / "cache", metrics_listen=its) as cache,
        inference_server(tmp_path, cache=cache, metrics_listen=ours, local_copy=False) as address,
    ):
        kiln = Client(address)
        results = [kiln.generate("", steps=2, batch_size=2, miss_policy="wait") for _ in "ab"]
        with pytest.raises(FailedPreconditionError):
            kiln.generate("", miss_policy="fail")
        kiln.reload()
        compiler.may_finish.clear()
        with grpc.insecure_channel(address) as channel:
            request = GenerateRequest(miss_policy="MISS_POLICY_WAIT")
            waiting = InferenceServiceStub(channel).Generate.future(request)
            eventually(lambda: metric(ours, "warmkiln_requests", state="queued") == 1)
            eventually(lambda: metric(its, "warmkiln_cache_builds", state="running") == 1)
            waiting.cancel()
        with pytest.raises(DeadlineExceededError):
            kiln.generate("", miss_policy="wait", timeout=2)
        eventually(lambda: not metric(ours, "warmkiln_calls_open"))

        def calls(code):
            return metric(ours, "warmkiln_call_seconds_count", method="GenerateStream", code=code)

        assert (calls("OK"), calls("FAILED_PRECONDITION"), calls("DEADLINE_EXCEEDED")) == (2, 1, 1)
        assert metric(ours, "warmkiln_images_total", model="demo") == 4
        for outcome in ("built", "loaded"):
            assert metric(ours, "warmkiln_engine_uses_total", outcome=outcome) == 2
        assert metric(ours, "warmkiln_build_seconds_count", result="built") == 2
        assert metric(ours, "warmkiln_engines", state="loaded") == 2
        assert metric(ours, "warmkiln_step_requests_count") == 4
        assert metric(ours, "warmkiln_reloads_total", result="ok") == 1
        assert metric(ours, "warmkiln_model_info", hash=results[0].model_hash) == 1
        assert metric(ours, "warmkiln_stage_seconds_sum", stage="denoise") == pytest.approx(
            sum(each.timings.denoise_seconds for each in results)
        )
        assert metric(ours, "warmkiln_memory_used_bytes") == kiln.server_info().memory[0].used_bytes
        assert metric(its, "warmkiln_cache_entries") == 4
        assert metric(its, "warmkiln_cache_mismatches_total", field="batch") > 0
        exposed = page(ours, "/metrics")[1] + page(its, "/metrics")[1]
        assert page(ours, "/other")[0] == 404

    def names(text):
        found = re.findall(r"\bwarmkiln_[a-z_]+", text)
        return {re.sub("_(bucket|sum|count|created|total)$", "", each) for each in found}

    assert names((ROOT / "docs/operations.md").read_text()) == names(exposed)
    dashboard = json.loads((ROOT / "deploy/grafana/warmkiln.json").read_text())
    queries = " ".join(t["expr"] for panel in dashboard["panels"] for t in panel.get("targets", ()))
    series = set(re.findall(r"\b(?:warmkiln|process)_[a-z_]+", queries))
    assert len(series) > 20
    assert series <= set(re.findall(r"^\w+", exposed, re.MULTILINE))


def test_the_manual_has_every_setting():
    manual = (ROOT / "docs/configuration.md").read_text()
    settings = {*Settings.model_fields, *CacheSettings.model_fields}
    assert settings - set(re.findall(r"`(\w+)`", manual)) == set()


@pytest.mark.parametrize("log_prompts", [False, True])
def test_logs_have_the_request_id_and_prompts_only_if_asked(tmp_path, caplog, log_prompts):
    caplog.handler.setFormatter(JsonFormatter())
    for package in ("warmkiln_hosting", "warmkiln_cache", "warmkiln_service"):
        caplog.set_level(logging.DEBUG, package)
    with inference_server(tmp_path, backend="eager", log_prompts=log_prompts) as address:
        kiln = Client(address)
        kiln.generate(SECRET * 40, negative_prompt=SECRET, steps=1, request_id='a "b" c=d')
        for prompt in (f"<lora:{SECRET}>", f"<lora:{SECRET}:x>"):
            with pytest.raises(WarmkilnError, match=SECRET):
                kiln.generate(prompt, request_id="bad")
    lines = [json.loads(line) for line in caplog.text.splitlines()]
    (served,) = (each for each in lines if each["message"] == "served")
    assert (served["request_id"], served["size"]) == ('a "b" c=d', "128x128")
    assert served["total_seconds"] > served["denoise_seconds"] > 0
    codes = [each["code"] for each in lines if each.get("request_id") == "bad"]
    assert codes == ["NOT_FOUND", "INVALID_ARGUMENT"]
    assert sum(SECRET in str(each) for each in lines) == 3 * log_prompts


def test_no_text_can_pass_for_another_line_of_the_log():
    given = {"msg": "a\n2026 ERROR b", "warmkiln_fields": {"prompt": "c\nd e=f", "steps": 2}}
    first, second = TextFormatter().format(logging.makeLogRecord(given)).splitlines()
    assert (first[-2:], second) == (" a", '  2026 ERROR b prompt="c\\nd e=f" steps=2')
