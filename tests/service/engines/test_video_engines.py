"""A video model's block plans: keys, Compile, demand, LoRAs, offloading and reloads."""

import copy
from contextlib import contextmanager

import pytest

from tests.support import loras
from tests.support.pictures import EQUAL_DB, outcomes
from tests.support.servers import eventually, inference_server
from tests.support.video_zoo import frames_in, generate, request_for, worst_psnr
from tests.support.zoo import seeded
from warmkiln import Client, InvalidArgumentError
from warmkiln.v1 import inference_pb2 as pb

SAME_DB = EQUAL_DB + 10
BF16, INT8 = {"precision": "bf16"}, {"quantize": {"denoiser": "int8_dynamic"}}


@pytest.fixture
def replica(graph_compiler, video_zoo, tmp_path):
    @contextmanager
    def start(model, edits=None, **changes):
        # The fake compiler holds the event loop, which renews the lease.
        settings = video_zoo.settings(model) | {"build_lease_seconds": 600} | changes
        with inference_server(tmp_path, edits=edits, **settings) as at, Client(at) as kiln:
            yield kiln

    return start


def assert_on_engines(kiln, video_zoo, request, pipeline=None, **options):
    response = generate(kiln, **request, **{"miss_policy": "wait"} | options)
    expected, _ = video_zoo.film(**request, pipeline=pipeline)
    assert worst_psnr(frames_in(response.videos[0]), expected) >= SAME_DB
    assert {each.backend for each in response.engines} == {"fake"}
    assert not response.warnings
    return response


def test_one_build_serves_both_experts_and_a_mismatch_names_the_frames(
    replica, video_zoo, graph_compiler
):
    with replica("wan-experts") as kiln:
        kind = {"shape": {"width": 64, "height": 64, "frames": 9}}
        assert sorted(outcomes(kiln.compile(kinds=[kind]))) == ["BUILT", "REBOUND"]
        for frames, outcome, mismatch in ((9, "LOADED", []), (5, "REBOUND", ["frames"])):
            request = request_for("wan-experts", frames=frames)
            uses = assert_on_engines(kiln, video_zoo, request, miss_policy="fail").engines
            assert outcomes(uses) == [outcome] * 2
            assert [(u.shape.frames, u.mismatch) for u in uses] == [(frames, mismatch)] * 2
        with pytest.raises(InvalidArgumentError, match="the nearest is 9") as caught:
            kiln.compile(kinds=[{"shape": {"frames": 8}}])
    assert (graph_compiler.builds, caught.value.field) == (["denoiser"], "kinds[0].frames")


@pytest.mark.slow
def test_demand_has_the_task_and_the_frames_and_warms_the_next_replica(replica, video_zoo):
    request = request_for("wan-5b", "video_from_first")
    with replica("wan-5b", demand_report_seconds=1) as kiln:
        assert_on_engines(kiln, video_zoo, request)
        (kind,) = eventually(lambda: kiln._stub.ListShapes(pb.ListShapesRequest()).demanded)
    assert (kind.task, kind.shape.frames) == ("video_from_first", 9)
    with replica("wan-5b", warm_from_traffic=4) as kiln:
        response = assert_on_engines(kiln, video_zoo, request, miss_policy="fail")
    assert outcomes(response.engines) == ["LOADED"]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["wan-experts", "ltx2"])
@pytest.mark.parametrize("method", ["merged", "factors"])
def test_a_lora_runs_on_engines(replica, video_zoo, tmp_path, model, method):
    pipeline = copy.copy(video_zoo.pipeline(model))
    pipeline.transformer = copy.deepcopy(pipeline.transformer)
    with seeded():
        tensors = loras.trained(pipeline.transformer, loras.ATTENTION)
    file = loras.save(loras.in_peft_style({"transformer": tensors}), tmp_path / "a.safetensors")
    request = request_for(model)
    plain, tuned = (video_zoo.film(**request, pipeline=each)[0] for each in (None, pipeline))
    assert worst_psnr(plain, tuned) < EQUAL_DB
    with replica(model, loras={"high_noise": str(file)}, exact_after_requests=100) as kiln:
        if method == "factors":
            kiln.compile(requests=[request | {"loras": "high_noise"}])
        first, *second = assert_on_engines(
            kiln, video_zoo, request, pipeline, loras="high_noise"
        ).engines
    assert (first.loras, first.lora_method) == (["high_noise"], method)
    assert not any(each.loras for each in second)


@pytest.mark.slow
@pytest.mark.parametrize("offload", ["model", "group", "sequential"])
@pytest.mark.parametrize("model", ["wan-experts-first", "ltx2"])
def test_offloading_changes_nothing(replica, video_zoo, model, offload):
    with replica(model, offload=offload) as kiln:
        response = assert_on_engines(kiln, video_zoo, request_for(model, "video_from_both"))
        assert response.timings.offload_seconds > 0


@pytest.mark.slow
@pytest.mark.parametrize("model", ["wan-both", "minimax"])
def test_a_reload_tries_a_new_video_model(replica, video_zoo, model):
    with replica("wan", edits := {}) as kiln:
        edits |= video_zoo.settings("wan", model)
        changes = {each.name: each.outcome for each in kiln.reload()}
        assert changes[model] == pb.CHANGE_OUTCOME_ADDED


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings"), [("wan-5b", BF16), ("wan-5b", INT8), ("ltx2", BF16), ("minimax", INT8)]
)
def test_a_narrower_type_stays_close(replica, video_zoo, model, settings):
    request = request_for(model)
    with replica(model, **settings) as kiln:
        response = generate(kiln, **request, miss_policy="wait")
    assert ([each.backend for each in response.engines], response.warnings) == (["fake"], [])
    expected, other = (video_zoo.film(**request | {"seed": each})[0] for each in (7, 8))
    assert worst_psnr(frames_in(response.videos[0]), expected) > worst_psnr(other, expected) + 10
