"""A job that is stopped goes on from its saved steps, and gives what an unbroken run does."""

from contextlib import contextmanager

import pytest
import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

from tests.support.gates import StepGate
from tests.support.marks import slow_but
from tests.support.servers import eventually, inference_server
from tests.support.video_zoo import frames_in, generate, request_for
from warmkiln import Client, ResourceExhaustedError
from warmkiln.messages import message
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.serving.generation import trees
from warmkiln_service.serving.generation.run import Run

PICTURE = {"prompt": "a red circle, held", "steps": 6, "width": 32, "height": 32, "seed": 1}


class Replicas:
    """One after another, on one data directory."""

    def __init__(self, home, monkeypatch):
        self.home, self.gate, self.calls = home, StepGate(monkeypatch), 0
        self.settings = {"backend": "eager"}
        compute = Run._compute

        def counted(run, call, *others):
            outputs = compute(run, call, *others)
            self.calls += call.component.name in ("denoiser", "prior")
            return outputs

        monkeypatch.setattr(Run, "_compute", counted)

    @contextmanager
    def start(self, **changes):
        self.calls = 0
        with inference_server(self.home, **self.settings | changes) as at, Client(at) as kiln:
            yield kiln

    def submit(self, asked):
        with self.start(max_running_jobs=0) as kiln:
            self.job = kiln._stub.SubmitJob(message(pb.SubmitJobRequest, {"request": asked})).id

    def stop_at(self, step):
        """Gives how often the denoiser ran."""
        self.gate.at = step
        with self.start():
            eventually(lambda: self.gate.waiting)
        return self.calls

    def finish(self, asked, **changes):
        """The job's response and an unbroken one, each with how often the denoiser ran."""
        self.gate.open.set()
        with self.start(**changes) as kiln:
            job = kiln.watch_job(self.job)
            assert (job.state, job.attempts) == (pb.JOB_STATE_SUCCEEDED, 1), job.error
            resumed, calls = kiln._stub.GetJob(pb.GetJobRequest(id=job.id)).response, self.calls
            return resumed, calls, generate(kiln, **asked), self.calls - calls

    def files(self, pattern="*"):
        return sorted((self.home / "jobs/results" / self.job).glob(pattern))


@pytest.fixture
def replicas(tmp_path, monkeypatch):
    return Replicas(tmp_path, monkeypatch)


def check_two_stops(replicas, asked):
    replicas.submit(asked)
    earlier = replicas.stop_at(2), replicas.stop_at(4)
    assert [len(replicas.files(each)) for each in ("steps-*", "step-cache-*")] == [2, 1]
    resumed, calls, unbroken, all_calls = replicas.finish(asked)
    assert min(*earlier, calls) > 0
    assert sum(earlier) + calls == all_calls
    assert resumed.images == unbroken.images
    assert resumed.skipped_steps == unbroken.skipped_steps
    assert bool(unbroken.skipped_steps) == ("step_cache_threshold" in asked)
    return resumed, unbroken


@pytest.mark.parametrize(
    ("scheduler", "more"),
    slow_but([("dpmpp_2m_sde", {"hires": 2}), ("euler_a", {"batch_size": 2}), ("heun", {})]),
)
def test_a_picture(replicas, scheduler, more):
    check_two_stops(replicas, PICTURE | {"scheduler": scheduler} | more)


@pytest.mark.parametrize(
    ("model", "more"),
    slow_but(
        [
            ("wan", {"step_cache_threshold": 0.9}),
            ("wan-experts-first", {"step_cache_threshold": 0.9}),
            ("wan-5b", {"batch_size": 2}),
            ("ltx2", {}),
            ("ltx2-perturbed", {}),
            ("cogvideox", {}),
            ("minimax", {}),
        ],
        "wan",
    ),
)
def test_a_video(replicas, video_zoo, model, more):
    replicas.settings |= video_zoo.settings(model)
    asked = request_for(model, prompt="a red ball, held", steps=7, **more)
    resumed, unbroken = check_two_stops(replicas, asked)
    assert len(resumed.videos) == more.get("batch_size", 1)
    for ours, theirs in zip(resumed.videos, unbroken.videos, strict=True):
        assert (frames_in(ours) == frames_in(theirs)).all()


@pytest.mark.slow
def test_it_resumes_on_engines_what_began_in_eager(replicas, compiler):
    asked = PICTURE | {"miss_policy": "wait"}
    replicas.submit(asked)
    earlier = replicas.stop_at(3)
    resumed, calls, unbroken, all_calls = replicas.finish(asked, backend="auto")
    assert {each.backend for each in resumed.engines} == {"fake"}
    assert (earlier + calls, resumed.images) == (all_calls, unbroken.images)


@pytest.mark.parametrize("damage", slow_but(["changed", "gone", "cache", "defaults"], "changed"))
def test_a_record_that_cannot_be_trusted_starts_the_job_again(replicas, damage, caplog):
    replicas.submit(PICTURE)
    replicas.stop_at(3)
    (file,) = replicas.files("step-cache-*" if damage == "cache" else "steps-*")
    changes = {}
    if damage == "defaults":
        changes["models"] = {"demo": {"source": "demo", "defaults": {"guidance_scale": 3.01}}}
    elif damage == "gone":
        file.unlink()
    else:
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data)
    resumed, calls, unbroken, all_calls = replicas.finish(PICTURE, **changes)
    assert (calls, resumed.images) == (all_calls, unbroken.images)
    assert "starts again" in caplog.text


@pytest.mark.slow
def test_the_progress_of_a_job_that_is_cancelled_is_deleted_and_no_longer_counted(replicas):
    replicas.submit(PICTURE)
    replicas.stop_at(3)
    with replicas.start(max_running_jobs=0, max_stored_size="1KiB") as kiln:
        assert kiln.get_job(replicas.job).saved_steps == 3
        with pytest.raises(ResourceExhaustedError, match="max_stored_size"):
            Client(kiln.address, retries=0).submit_job("a")
        kiln.cancel_job(replicas.job)
        eventually(lambda: not replicas.files())
        assert kiln.submit_job("a")


TENSORS = st.builds(
    lambda sides, dtype: torch.arange(sides[0] * sides[1]).view(sides).to(dtype).t(),
    st.tuples(st.integers(0, 3), st.integers(1, 3)),
    st.sampled_from([torch.float32, torch.bfloat16, torch.bool]),
)
VALUES = st.recursive(
    st.none() | st.integers() | st.text() | TENSORS | st.builds(Transformer2DModelOutput, TENSORS),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@given(VALUES)
def test_a_result_comes_back_as_it_was(value):
    def shown(held):
        return repr(tree_map_only(torch.Tensor, lambda each: repr(each.contiguous()), held))

    twice = [value, value]
    assert shown(trees.loads(trees.Tree.dumps([trees.Tree(twice)]))) == shown([twice])


def test_a_result_of_an_unknown_kind_is_refused():
    with pytest.raises(TypeError, match="set"):
        trees.Tree({"a": {1}})
