"""Waiting, warnings, bad input, and living in someone else's process."""

import asyncio
import io
import os
import subprocess
import sys
import warnings

import pytest
import torch

import warmkiln
from tests.support.pictures import EQUAL_DB, outcomes
from tests.support.scripts import decibels, draw, make
from tests.support.servers import cache_server, eventually, free_address
from warmkiln import AccelerationWarning, InvalidArgumentError, cli

NAME = "community"


@pytest.fixture
def pipeline():
    return make(NAME)


@pytest.fixture(scope="module")
def expected():
    return draw(NAME, make(NAME))


def test_calls_run_eager_until_the_engine_is_ready(accelerate, call_compiler, pipeline, expected):
    call_compiler.may_finish.clear()
    handle = accelerate(pipeline, wait=False)
    assert handle.engines == []
    with warnings.catch_warnings(action="error", category=AccelerationWarning):
        assert decibels(draw(NAME, pipeline), expected) == float("inf")
    assert outcomes(handle.engines) == ["EAGER"] and "background" in handle.engines[0].reason
    call_compiler.may_finish.set()
    handle.wait()
    for outcome in ("BUILT", "LOADED"):
        calls = call_compiler.calls
        assert decibels(draw(NAME, pipeline), expected) > EQUAL_DB + 30
        assert call_compiler.calls == calls + 4  # two blocks, in two steps
        assert [(each.model, each.component) for each in handle.engines] == [
            ("transformer", "denoiser")
        ]
        assert outcomes(handle.engines) == [outcome]


def test_a_dropped_build_is_named(accelerate, call_compiler, pipeline, tmp_path):
    call_compiler.may_finish.clear()
    handle = accelerate(pipeline, wait=False)
    draw(NAME, pipeline)
    with pytest.warns(AccelerationWarning, match="the Mixer of transformer was dropped.*wait=True"):
        handle.remove()
    assert not list((tmp_path / "scratch").glob("process-*"))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [({"failure": "no room"}, "no room"), ({"error": 0.1}, "differs from eager")],
)
@pytest.mark.parametrize("wait", [True, False])
def test_a_failed_build_or_check_only_warns(
    accelerate, call_compiler, pipeline, expected, fault, cause, wait
):
    vars(call_compiler).update(fault)
    handle = accelerate(pipeline, wait=wait)
    with pytest.warns(AccelerationWarning, match=cause) as warned:
        for _ in range(2):
            assert decibels(draw(NAME, pipeline), expected) == float("inf")
            handle.wait()
    assert (len(warned), call_compiler.builds) == (1, ["Mixer"])


def test_a_cache_that_is_away_only_warns(accelerate, pipeline, expected):
    handle = accelerate(pipeline, cache=free_address())
    with pytest.warns(AccelerationWarning, match="cache service failed") as warned:
        assert decibels(draw(NAME, pipeline), expected) > EQUAL_DB
    assert (len(warned), outcomes(handle.engines)) == (1, ["BUILT"])


def test_it_has_a_replicas_token_and_signatures(accelerate, tmp_path, monkeypatch):
    (tokens := tmp_path / "tokens").write_text("a-long-enough-token-for-writing\n")
    for name in ("ours", "theirs"):
        assert cli.main(["cache", "keygen", str(tmp_path / name)]) == 0

    def outcome(name, **settings):
        handle = accelerate(pipeline := make(NAME), data_dir=tmp_path / name, **settings)
        draw(NAME, pipeline)
        return outcomes(handle.engines)

    with cache_server(tmp_path / "fleet", write_token_file=tokens) as cache:
        monkeypatch.setenv("WARMKILN_CACHE", cache)
        with pytest.warns(AccelerationWarning, match="UNAUTHENTICATED"):
            assert outcome("stranger") == ["BUILT"]
        monkeypatch.setenv("WARMKILN_CACHE_TOKEN_FILE", str(tokens))
        assert outcome("first", signing_key=tmp_path / "ours.key") == ["BUILT"]
        reader = {"trusted_keys": tmp_path / "ours.pub", "build": "never"}
        assert outcome("second", **reader) == ["FETCHED"]
        with pytest.warns(AccelerationWarning, match="was not used"):
            assert outcome("third", signing_key=tmp_path / "theirs.key") == ["BUILT"]


def test_it_works_inside_an_event_loop_and_sets_nothing(accelerate, pipeline, expected):
    def process_wide():
        flags = torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.mkldnn.enabled
        return dict(os.environ), flags, torch.get_rng_state().tolist(), list(warnings.filters)

    async def cell():
        handle = accelerate(pipeline)
        assert decibels(draw(NAME, pipeline), expected) > EQUAL_DB
        handle.wait()
        handle.remove()
        return outcomes(handle.engines)

    before = process_wide()
    assert asyncio.run(cell()) == ["BUILT"]
    assert process_wide() == before


def test_a_terminal_shows_a_build(accelerate, call_compiler, pipeline, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    call_compiler.may_finish.clear()
    handle = accelerate(pipeline, wait=False)
    draw(NAME, pipeline)
    eventually(lambda: "warmkiln: building the Mixer of transformer [00:0" in terminal.getvalue())
    call_compiler.may_finish.set()
    handle.wait()


@pytest.mark.parametrize(
    ("given", "settings", "text"),
    [
        ("owner/model", {}, "a loaded diffusers pipeline or a torch module, not a str"),
        (torch.nn.Linear, {}, "not the class Linear"),
        (None, {"cash": "x:1"}, "no setting 'cash'; did you mean"),
        (None, {"cache": "no port"}, "cache: "),
        (None, {"precision": "bf16"}, r"own \.to\(\)"),
        (None, {"backend": "openvino"}, "backend has 'openvino'"),
        (None, {"components": ["denoser"]}, "components has 'denoser'"),
        (None, {"components": ["controlnet"]}, "no transformer, UNet or VAE"),
        (None, {"backend_options": "inductor.quick=true"}, "inductor lacks"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(pipeline, tmp_path, given, settings, text):
    kind = type(pipeline)
    with pytest.raises(InvalidArgumentError, match=text):
        warmkiln.accelerate(given or pipeline, data_dir=tmp_path, **settings)
    assert type(pipeline) is kind and "forward" not in vars(pipeline.transformer.blocks[0])


def test_the_import_is_light_and_a_missing_extra_is_named():
    script = (
        "import sys, warmkiln; assert not {'torch', 'warmkiln_service'} & {*sys.modules};"
        "sys.modules['torch'] = None; warmkiln.accelerate(object())"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "accelerate needs torch: pip install 'warmkiln[service]'" in done.stderr
