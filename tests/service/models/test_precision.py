"""Half precision: what `auto` takes, what it holds in memory, and how near its images are."""

import gc
import shutil
import statistics

import pytest
import torch

from tests.support.cases import CASES, lora, request_for
from tests.support.checkpoints import add_safety_checker, edit_json, edit_weights, load
from tests.support.graphs import Rewritten
from tests.support.modules import whole
from tests.support.pictures import NoiseInFp32, psnr
from tests.support.servers import inference_server
from tests.support.zoo import Zoo
from warmkiln import Client
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.engines.hardware import MODERN_GPU
from warmkiln_service.engines.keys.spec import spec_for
from warmkiln_service.engines.loading.rounding import RoundedToTf32
from warmkiln_service.engines.loading.verification import example_inputs
from warmkiln_service.models.precision import DTYPES, named_tensors
from warmkiln_service.models.sources.source import DEMO_FOLDER
from warmkiln_service.pipeline.job import RequestShape
from warmkiln_service.pipeline.precisions import PrecisionRule
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.tracing.shape_trace import trace_shapes

HALVES = "bf16", "fp16"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def one_of(zoo, name):
    settings = zoo.settings()
    return {"models": {name: settings["models"][name]}, "lora_dir": settings["lora_dir"]}


@pytest.mark.parametrize(
    ("name", "fast", "asked", "expected"),
    [
        ("sdxl", MODERN_GPU, {}, {"unet": "fp16", "text_encoder_2": "fp16", "vae": "bf16"}),
        ("sd", MODERN_GPU, {}, {"unet": "bf16", "text_encoder": "fp16"}),  # upcast_attention
        ("flux", MODERN_GPU, {}, {"transformer": "bf16", "text_encoder_2": "bf16", "vae": "bf16"}),
        ("pixart", MODERN_GPU, {}, {"transformer": "bf16", "text_encoder": "bf16"}),
        ("kandinsky", MODERN_GPU, {}, {"unet": "fp16", "prior_prior": "fp16", "movq": "fp16"}),
        ("cascade", MODERN_GPU, {}, {"decoder": "bf16", "prior_prior": "bf16"}),
        ("flux", ("fp16", "fp32"), {}, {"transformer": "fp16", "vae": "fp32"}),
        ("sdxl", ("bf16", "fp32"), {}, {"unet": "bf16", "text_encoder": "bf16", "vae": "bf16"}),
        ("sdxl", MODERN_GPU, {"default": "fp16"}, {"unet": "fp16", "vae": "fp32"}),
        ("pixart", MODERN_GPU, {"vae_decoder": "fp32"}, {"transformer": "bf16", "vae": "fp32"}),
    ],
)
def test_auto_follows_the_model(zoo, tmp_path, name, fast, asked, expected):
    settings = zoo.settings()["models"][name]
    model = load(data_dir=tmp_path, precisions=PrecisionRule(asked, fast), **settings)
    chosen = {each.label.part: each.precision for each in model.placed_modules.own.values()}
    assert expected.items() <= chosen.items()


@pytest.mark.parametrize("precision", HALVES)
@pytest.mark.parametrize("name", ["sdxl", "sd3", "flux"])
def test_each_tensor_has_the_type_that_its_library_gives_it(zoo, tmp_path, name, precision):
    for part, held in load(zoo.home / name, tmp_path).held.items():
        if held.weights:
            theirs = type(held.value).from_pretrained(
                zoo.home / name / part, dtype=DTYPES[precision]
            )
            ours = named_tensors(whole(held.weights, precision))
            torch.testing.assert_close(ours, named_tensors(theirs), rtol=0, atol=0)


def saved_as(precision, source, folder):
    def narrow(tensors):
        tensors |= {name: each.to(DTYPES[precision]) for name, each in tensors.items()}

    files = list(shutil.copytree(source, folder).rglob("*.safetensors"))
    for each in files:
        edit_weights(each, narrow)
    edit_json(folder / "vae/config.json", force_upcast=False)
    return sum(each.stat().st_size for each in files)


def tensor_bytes():
    """Of all that this process has, whatever the server's ledger says."""
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor and each.is_cpu)
    storages = (each.untyped_storage() for each in tensors if each.layout is torch.strided)
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


@pytest.mark.parametrize(
    ("name", "precision"), [("sdxl", "fp16"), ("flux", "bf16"), slow("pixart", "bf16")]
)
def test_a_model_at_its_files_precision_takes_what_they_do(zoo, tmp_path, name, precision):
    size, before = saved_as(precision, zoo.home / name, tmp_path / name), tensor_bytes()
    settings = {"models": {name: str(tmp_path / name)}, "max_cached_prompts": 1}
    with inference_server(tmp_path, backend="eager", precision=precision, **settings) as address:
        Client(address).generate(**request_for(name, steps=1))
        (memory,) = Client(address).server_info().memory
        assert 0.9 * size < memory.used_bytes <= 1.15 * size
        assert 0.9 * size < tensor_bytes() - before <= 1.15 * size


@pytest.mark.parametrize("target", [slow("cpu"), "gpu"])
def test_an_engine_adds_only_the_tensors_that_it_lays_out(tmp_path, target):
    """The demo's files are fp16, so that at bf16 each tensor is a copy and not its file's pages."""
    model = load("demo", tmp_path)
    _, call, _ = trace_shapes(RequestShape(model, Shape(64, 64, 1, True, 77)))
    weights, inputs = call.part.weights, example_inputs(spec_for(call, Recipe(), {}))
    eager, recipe = whole(weights, "bf16"), Recipe("bf16", target=target)
    narrow = {n: t if n == "timestep" else t.bfloat16() for n, t in inputs.items()}
    facts = {"weights": weights, "invariant_inputs": call.component.invariant_inputs}
    Rewritten(eager, call.component.run, narrow, recipe, **facts)  # it imports and caches
    before = tensor_bytes()
    graph = Rewritten(eager, call.component.run, narrow, recipe, **facts)
    laid_out = [each for each in graph.slots if each.source.layout or each.source.stacked]
    assert 0 < tensor_bytes() - before == sum(each.size for each in laid_out)


def test_a_merged_lora_is_held_at_the_working_precision(zoo, tmp_path):
    def added(precision):
        server = inference_server(
            tmp_path, backend="eager", precision=precision, **one_of(zoo, "sd")
        )
        with server as address, Client(address) as kiln:
            used = []
            for options in ({}, lora("ink")):
                kiln.generate(**request_for("sd", steps=1, **options))
                used.append((kiln.server_info().memory[0].used_bytes, tensor_bytes()))
        return [after - before for before, after in zip(*used, strict=True)]

    wide, narrow = added("fp32"), added("bf16")
    assert narrow[0] == wide[0] / 2 > 0
    assert wide[1] - narrow[1] == narrow[0]  # both also hold the LoRA's file, and what they encoded


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision", "backend"),
    [
        *((n, "bf16", "eager") for n in ("demo", "flux", "sdxl", "sd3", "cascade", "pixart")),
        *((n, "fp16", "eager") for n in ("demo", "sd", "sdxl", "kandinsky")),
        *(("demo", each, "inductor") for each in HALVES),
        ("flux", "fp16", "inductor"),
    ],
)
def test_it_is_as_near_to_fp32_as_diffusers_own_half_precision(
    zoo, tmp_path, name, precision, backend
):
    home = DEMO_FOLDER.parent if name == "demo" else zoo.home
    settings = {} if name == "demo" else one_of(zoo, name)
    settings |= {"components": "denoiser,vae_decoder,text_encoder,text_encoder_2", "max_builds": 2}
    ours, theirs = [], []
    with inference_server(tmp_path, backend=backend, precision=precision, **settings) as address:
        for seed in range(12):
            request = request_for(name, seed=seed)
            exact = Zoo(home).draw(**request)
            with NoiseInFp32():
                theirs.append(psnr(Zoo(home, dtype=DTYPES[precision]).draw(**request), exact))
            result = Client(address).generate(**request, miss_policy="wait")
            ours.append(psnr(result.images[0], exact))
    assert {use.backend for use in result.engines} == {backend}
    medians = statistics.median(ours), statistics.median(theirs)
    print(name, precision, backend, "ours {:.1f} dB, diffusers' {:.1f} dB".format(*medians))
    assert 80 > medians[0] >= medians[1] - 3 > 15


@pytest.mark.parametrize("offload", ["none", slow("sequential")])
@pytest.mark.slow
def test_add_ons_previews_and_every_family_run_at_half_precision(keeper, zoo, tmp_path, offload):
    names = "sd-two-controls", "sd-vae", "sdxl-refiner-inpaint", "sd3-lora", "cascade-image"
    requests = [CASES[name].request for name in (*names, "kandinsky-image")]
    requests.append(request_for("sd", deep_cache_interval=2, **lora("ink")))
    settings = {"backend": "eager", "precision": "fp16", "offload": offload, **zoo.settings()}
    with inference_server(tmp_path, **settings) as address, Client(address) as kiln:
        for each in requests:
            narrow = kiln.generate(**each, preview_every=2, on_event=repr).images[0]
            assert 35 < psnr(narrow, keeper.generate(**each).images[0]) < 85


def test_the_halves_of_a_vae_can_differ(zoo, tmp_path):
    own = {"source": str(zoo.home / "sd"), "precision": {"default": "bf16", "vae_encoder": "fp32"}}
    with inference_server(tmp_path, backend="eager", models={"sd": own}) as address:
        uses = Client(address).generate(**CASES["sd-image"].request).engines
        vaes = [r.size_bytes for r in Client(address).server_info().residents if r.part == "vae"]
    assert [use.precision for use in uses] == ["fp32", "bf16", "bf16"]
    assert max(vaes) == 2 * min(vaes)


@pytest.mark.parametrize(("threshold", "is_caught"), [(-2.0, True), (2.0, False)])
def test_a_safety_checker_at_half_precision_rounds_no_picture(
    demo_copy, tmp_path, threshold, is_caught
):
    add_safety_checker(demo_copy, threshold)
    models = {"checked": str(demo_copy), "plain": "demo"}
    with inference_server(tmp_path, backend="eager", precision="bf16", models=models) as address:
        draw = Client(address).generate
        options = {"seed": 1, "steps": 2, "guidance_scale": 3, "width": 64, "height": 64}
        checked, plain = (draw("a red circle", model=name, **options).images[0] for name in models)
    assert checked.tobytes() == (bytes(64 * 64 * 3) if is_caught else plain.tobytes())


def test_tf32_keeps_ten_bits_of_a_convolutions_operands():
    picture = torch.tensor([1 + 2**-10, 1 + 2**-12, -1 - 3 * 2**-12]).view(1, 1, 1, 3)
    with RoundedToTf32():
        result = torch.nn.functional.conv2d(picture, torch.full((1, 1, 1, 1), 1 + 2**-12))
    assert result.flatten().tolist() == [1 + 2**-10, 1, -1 - 2**-10]
