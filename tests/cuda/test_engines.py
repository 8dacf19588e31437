"""Each kind of engine builds, loads and serves a request, on each generation of GPU."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.cuda.counting import assert_a_step_never_waits, stacks_of_plans
from tests.support import cases, quantised_files
from tests.support.controlnets import NETS, control
from tests.support.pictures import outcomes
from tests.support.transformer_zoo import LONG_PROMPT, request_for
from warmkiln import UnavailableError

pytestmark = pytest.mark.timeout(1800)
GENERATIONS = 75, 86, 90, 120
MODEL = "krea2-turbo"  # it has one kind of block, and so one plan
WITH_LORA = request_for(MODEL, **cases.lora(MODEL))


def generations(*quick):
    return [pytest.param(sm, marks=[pytest.mark.slow] * (sm not in quick)) for sm in GENERATIONS]


def on_engines(kiln, request, sm):
    result = kiln.generate(**request, miss_policy="fail")
    assert not result.warnings
    assert {use.key_fields["hardware"].partition("x")[0] for use in result.engines} == {f"sm_{sm}"}
    assert result.images[0].size == (request["width"], request["height"])
    return result.engines


@pytest.mark.parametrize("sm", generations(90))
def test_a_unet_and_its_vae(gpu, zoo, sm):
    request, components = cases.request_for("sd"), ["denoiser", "vae_decoder"]
    serve = partial(gpu.serve, sm, models={"sd": zoo.home / "sd"}, components=components)
    with serve() as kiln:
        assert outcomes(kiln.compile(requests=[request])) == ["BUILT"] * 2
        denoiser, _ = on_engines(kiln, request, sm)
        assert {"attention", "fused_qkv", "group_norm"} <= set(denoiser.rewrites)
        assert stacks_of_plans(kiln) == {"RW"}
        step = assert_a_step_never_waits(kiln, request, miss_policy="fail")
        assert step.launches < 50  # the UNet is one graph, and the rest is the scheduler's
        with_pool = kiln.server_info().memory[0].used_bytes
    with serve(backend_options={"inductor": {"cuda_graphs": False}}) as kiln:
        assert assert_a_step_never_waits(kiln, request, miss_policy="fail").launches > 100
        assert kiln.server_info().memory[0].used_bytes < with_pool


@pytest.mark.parametrize("sm", generations(90))
def test_block_plans_and_a_loras_factors(gpu, transformer_zoo, sm):
    settings = transformer_zoo.settings(MODEL) | {"exact_after_requests": 100}
    with gpu.serve(sm, components=["denoiser"], **settings) as kiln:
        kiln.compile(requests=[request_for(MODEL), WITH_LORA])
        other = request_for(MODEL, width=96, height=128, batch_size=3, prompt=LONG_PROMPT)
        for request in (request_for(MODEL), other, WITH_LORA):
            (denoiser,) = on_engines(kiln, request, sm)
            assert "blocks" in denoiser.key_fields
            assert denoiser.rewrites["attention"] == 1  # so it has no mask
            assert_a_step_never_waits(kiln, request, miss_policy="fail")
        assert denoiser.lora_method == "factors"
        waits, draw = kiln.counts.waits, partial(kiln.generate, **request_for(MODEL, steps=100))
        with ThreadPoolExecutor(2) as callers:
            together = list(callers.map(lambda seed: draw(seed=seed), range(2)))
        assert together[0].engines[0].shared
        assert kiln.counts.waits - waits == 2  # each fetches its pixels
        assert stacks_of_plans(kiln) == {"RW"}


@pytest.mark.parametrize(
    ("form", "sm"),
    [
        *(
            pytest.param(form, sm, marks=[pytest.mark.slow] * (sm != quick))
            for form, quick in (("scaled", 86), ("int8-convrot-16", 120), ("Q4_0", 75))
            for sm in GENERATIONS
        ),
        *(pytest.param(form, 75, marks=pytest.mark.slow) for form in ("fp8-e5m2", "nvfp4")),
    ],
)
def test_a_quantised_file(gpu, transformer_zoo, tmp_path, form, sm):
    tensors = transformer_zoo.pipeline(MODEL).transformer.state_dict()
    quantised_files.write(tensors, form, file := tmp_path / "model.bin")
    model = {"source": file, "config": transformer_zoo.home / MODEL}
    with gpu.serve(sm, models={MODEL: model}, components=["denoiser"]) as kiln:
        assert outcomes(kiln.compile(requests=[request_for(MODEL)])) == ["BUILT"]
        (denoiser,) = on_engines(kiln, request_for(MODEL), sm)
        has_e4m3 = form in ("scaled", "nvfp4")
        assert ("widening" in denoiser.rewrites) == (has_e4m3 and sm < 89)
        assert ("int8" in denoiser.rewrites) == ("convrot" in form)
        assert_a_step_never_waits(kiln, request_for(MODEL), miss_policy="fail")


@pytest.mark.parametrize("sm", generations(86))
def test_multiplying_in_fp8_takes_ada_or_later(gpu, transformer_zoo, sm):
    settings = transformer_zoo.settings(MODEL) | {"quantize": "denoiser=fp8"}
    server = gpu.serve(sm, components=["denoiser"], **settings)
    if sm < 89:
        with pytest.raises(UnavailableError, match="from Ada on"), server:
            pass
        return
    with server as kiln:
        kiln.compile(requests=[request_for(MODEL)])
        assert "fp8" in on_engines(kiln, request_for(MODEL), sm)[0].rewrites


@pytest.mark.parametrize("sm", generations(75))
def test_int8_for_a_denoiser_and_its_language_model(gpu, transformer_zoo, sm):
    settings = transformer_zoo.settings(MODEL) | {"components": ["denoiser", "text_encoder"]}
    with gpu.serve(
        sm, quantize="denoiser=int8_dynamic,text_encoder=int8_dynamic", **settings
    ) as kiln:
        kiln.compile(requests=[request_for(MODEL)])
        # The first has fewer tokens than CUDA's product takes.
        for request in (request_for(MODEL, width=32, height=32), request_for(MODEL, batch_size=3)):
            assert ["int8" in use.rewrites for use in on_engines(kiln, request, sm)] == [True] * 2
        assert_a_step_never_waits(kiln, request, miss_policy="fail")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "sm"), [("klein", 120), ("z-image-turbo", 75), ("qwen-image", 86)]
)
def test_a_whole_family_at_two_sizes(gpu, transformer_zoo, model, sm):
    with gpu.serve(sm, **transformer_zoo.settings(model)) as kiln:
        kiln.compile(requests=[request_for(model)])
        for request in (request_for(model), request_for(model, width=96, batch_size=2)):
            assert [use.component for use in on_engines(kiln, request, sm)] == [
                "text_encoder",
                "denoiser",
                "vae_decoder",
            ]
            assert_a_step_never_waits(kiln, request, miss_policy="fail")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "sm"), [("flux-union", 90), ("z-union-2.1", 86)])
def test_a_transformers_controlnet(gpu, transformer_zoo, name, sm):
    model, components = NETS[name][0], ["denoiser", "controlnet"]
    request = request_for(model, controls=[control(name)])
    with gpu.serve(
        sm, components=components, **transformer_zoo.settings(model, nets=[name])
    ) as kiln:
        kiln.compile(requests=[request])
        larger = request | {"width": 96, "height": 96}
        assert {use.component for use in on_engines(kiln, larger, sm)} == set(components)
        assert_a_step_never_waits(kiln, request, miss_policy="fail")
