"""What is particular to the three backends that start from the ONNX graph, on real runtimes."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import onnx
import pytest
import torch
from diffusers.models.attention_processor import Attention
from torch import nn

from tests.support import webui
from tests.support.cases import CASES, lora, request_for
from tests.support.checkpoints import edit_json
from tests.support.graphs import error, on_meta
from tests.support.pictures import EQUAL_DB, describe, oracle, outcomes, psnr
from tests.support.servers import cache_server, inference_server
from warmkiln import BuildFailedError, CacheClient, Client
from warmkiln_service.backends import open_backends
from warmkiln_service.backends.base import BuildSpec, ShapeRange
from warmkiln_service.backends.interface import Interface
from warmkiln_service.backends.onnx import weight_slots
from warmkiln_service.backends.onnxruntime.providers import PROVIDERS, OnnxRuntimeOptions
from warmkiln_service.backends.onnxruntime.session import Session
from warmkiln_service.backends.tensorrt.builder import EngineBuilder
from warmkiln_service.backends.tensorrt.library import TensorRtLibrary, TensorRtOptions
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.models.weights import Weights
from warmkiln_service.pipeline.families import COMPONENT_NAMES

CPU, PROMPT = torch.device("cpu"), "a red circle"
WITHOUT_A_GPU = {"backend": "tensorrt", "backend_options": "tensorrt.weights=inputs"}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    with cache_server(tmp_path_factory.mktemp("cache")) as address:
        yield address


@pytest.fixture
def replica(cache, tmp_path_factory):
    @contextmanager
    def start(**settings):
        server = inference_server(tmp_path_factory.mktemp("data"), cache=cache, **settings)
        with server as address, Client(address) as client:
            yield client

    return start


def entries(cache, backend):
    with CacheClient(cache) as client:
        manifests = [each.manifest for each in client.entries()]
    return [each for each in manifests if each.key.fields["backend"] == backend]


@pytest.mark.slow
@pytest.mark.parametrize("component", ["vae_decoder", "denoiser"])
def test_tensorrt_plans_are_built_stored_and_fetched_with_no_gpu(replica, cache, component):
    settings = {**WITHOUT_A_GPU, "components": component, "precision": "fp16"}
    profile = {
        "min": {"width": 32},
        "opt": {"width": 64, "height": 64},
        "max": {"width": 96, "batch_size": 2},
    }
    with replica(**settings, max_builds=2) as kiln:
        assert outcomes(kiln.compile([(64, 64)], profiles=[profile])) == ["BUILT"] * 2
    with replica(**settings, build="never") as kiln:
        events = []
        uses = kiln.compile([(64, 64)], profiles=[profile], on_event=events.append)
        assert outcomes(uses) == ["FETCHED"] * 2
        assert any("unchecked" in each.warning for each in events)
        (use,) = kiln.generate(PROMPT, steps=1).engines
        assert (use.backend, "NVIDIA GPU" in use.reason) == ("eager", True)
    plans = [
        each for each in entries(cache, "tensorrt") if each.key.fields["component"] == component
    ]
    assert sorted(each.key.fields["width"] for each in plans) == ["32:64:96", "64"]
    for plan in plans:
        assert "model_hash" not in plan.key.fields
        assert {blob.name: blob.size for blob in plan.blobs}["engine.plan"] > 10_000


def layers(width, count):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count))).requires_grad_(False)


def built(name, width, count, folder):
    backend = open_backends(CPU, {})[name]
    with torch.device("meta"):
        module = layers(width, count)
    recipe = backend.adapt(Recipe(), "denoiser")
    build_spec = BuildSpec(module, lambda m, given: {"output": m(given["x"])}, {"x": (1, 4, width)})
    backend.build(dataclasses.replace(build_spec, recipe=recipe), folder, folder)
    return backend


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    built("onnxruntime", 32, 2, folder := tmp_path_factory.mktemp("plan"))
    return folder


def test_tensorrt_finds_every_weight_by_name_for_a_refit(small):
    builder = EngineBuilder(TensorRtLibrary("tensorrt_rtx"), TensorRtOptions())
    builder.parse(small, interface := Interface.read(small))
    assert builder.network.num_inputs == 1
    names = list(weight_slots(interface))
    assert names == [f"weight/{name}" for name in layers(32, 2).state_dict()]
    assert all(map(builder.network.are_weights_marked_refittable, names))


def test_an_exact_graph_leaves_no_sizes_to_work_out(tmp_path):
    backend, given = open_backends(CPU, {})["onnxruntime"], torch.randn(2, 8, 3, 5)
    (module := nn.GroupNorm(4, 8).requires_grad_(False)).weight.normal_()
    module.bias.normal_()
    recipe = backend.adapt(Recipe(), "")
    build_spec = BuildSpec(on_meta(module), call_with_x, {"x": given.shape}, recipe)
    backend.build(build_spec, tmp_path, tmp_path)
    operators = {each.op_type for each in onnx.load(tmp_path / "graph.onnx").graph.node}
    assert operators == {"Reshape", "InstanceNormalization", "Mul", "Add"}
    engine = backend.bind(backend.load(tmp_path), Weights(module))
    assert error(engine({"x": given})["output"], module(given)) < 1e-5


def call_with_x(module, inputs):
    return {"output": module(inputs["x"])}


@pytest.mark.slow
def test_tensorrt_builds_a_real_vaes_attention_over_a_profile(tmp_path):
    options = {"tensorrt": {"package": "tensorrt_rtx", "weights": "inputs"}}
    backend = open_backends(CPU, options)["tensorrt"]
    module = on_meta(Attention(512, heads=1, dim_head=512).requires_grad_(False))
    sizes = ShapeRange(*({"x": (1, tokens, 512)} for tokens in (1024, 16384, 4096)))
    recipe = backend.adapt(Recipe(for_profile=True), "")
    build_spec = BuildSpec(module, call_with_x, sizes.traced, recipe, shape_range=sizes)
    backend.build(build_spec, tmp_path, tmp_path)
    assert (tmp_path / "engine.plan").stat().st_size > 10_000


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("allow_cpu_nodes", [False, True])
def test_a_provider_that_does_not_load_is_an_error_and_never_the_cpu(small, allow_cpu_nodes):
    weights = {f"weight/{name}": each for name, each in layers(32, 2).state_dict().items()}
    options = OnnxRuntimeOptions(allow_cpu_nodes=allow_cpu_nodes)
    with pytest.raises(BuildFailedError, match="DmlExecutionProvider did not"):
        Session(small / "model.onnx", weights, PROVIDERS["directml"], options, CPU)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_a_graph_with_over_two_gigabytes_of_weights_exports_and_loads(name, tmp_path):
    backend, module, given = built(name, 8192, 9, tmp_path), layers(8192, 9), torch.rand(1, 4, 8192)
    assert sum(each.nbytes for each in module.parameters()) > 2**31
    engine = backend.bind(backend.load(tmp_path), Weights(module))
    assert error(engine({"x": given})["output"], module(given)) < 1e-4


@pytest.mark.slow
def test_torch_compile_takes_plans_that_were_loaded_while_it_traced_another(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))  # a build sets it
    backend, module = built("torch-compile", 32, 20, tmp_path), layers(32, 20)
    given = torch.rand(1, 4, 32)

    def run(plan):
        return backend.bind(plan, Weights(module))({"x": given})["output"]

    with ThreadPoolExecutor(1) as device:
        first, plans = device.submit(run, backend.load(tmp_path)), []
        while not wait([first], timeout=0.05).done:
            plans.append(backend.load(tmp_path))
        results = [first.result(), *device.map(run, plans[:: len(plans) // 5 + 1])]
    assert len(results) > 1
    assert max(error(each, module(given)) for each in results) < 1e-4


@pytest.mark.slow
def test_backends_share_one_export_and_fastest_chooses_among_real_ones(replica, cache):
    settings = {"components": "vae_decoder"}
    with replica(backend="onnxruntime", **settings) as kiln:
        kiln.compile([(48, 48)])

    def graphs(backend):
        sized = (each for each in entries(cache, backend) if each.key.fields["width"] == "48")
        return {blob.digest for each in sized for blob in each.blobs if blob.name == "graph.onnx"}

    exported = graphs("onnx")
    with replica(backend="fastest", **settings) as kiln:
        (winner,) = kiln.compile([(48, 48)])
        tuning = kiln.list_engines()[0].choices[0]
    assert len(exported) == 1
    assert graphs("openvino") == graphs("onnxruntime") == graphs("onnx") == exported
    assert set(tuning.seconds) == {"inductor", "openvino", "onnxruntime"}
    assert winner.backend == min(tuning.seconds, key=tuning.seconds.get)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["int8", "int4"])
def test_nncf_compresses_a_component_and_its_blob_is_cached(replica, cache, method):
    settings = {"backend": "openvino", "components": "denoiser"}
    settings["quantize"] = {"denoiser": f"{method}_weights"}
    with replica(**settings) as kiln:
        kiln.compile()
    with replica(**settings, build="never") as kiln:
        result = kiln.generate(PROMPT, seed=1, miss_policy="fail")
    (use,) = result.engines
    assert use.rewrites[method] > 50
    assert use.key_fields["weights_hash"] == use.key_fields["model_hash"]
    assert describe(result.images[0]) == ("red", "circle")
    assert 15 < psnr(result.images[0], oracle(PROMPT, 1)) < 70
    (entry,) = (each for each in entries(cache, "openvino") if each.key.fields == use.key_fields)
    assert "compiled.blob" in [blob.name for blob in entry.blobs]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "option", "with_lora"),
    [("openvino", "cache_blob", "openvino"), ("onnxruntime", "olive", "eager")],
)
def test_a_plan_with_baked_weights_is_right_and_never_ignores_a_lora(
    replica, zoo, backend, option, with_lora
):
    settings = {"backend": backend, "backend_options": {backend: {option: True}}}
    settings |= {"models": {"sd": str(zoo.home / "sd")}, "lora_dir": zoo.home / "loras"}
    with replica(**settings, components="denoiser") as kiln:
        for more, ran_on in (({}, backend), (lora("ink"), with_lora)):
            result = kiln.generate(**(request := request_for("sd", **more)), miss_policy="wait")
            assert psnr(result.images[0], zoo.draw(**request)) >= EQUAL_DB
            assert result.engines[0].backend == ran_on
            assert "weights_hash" in result.engines[0].key_fields


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_every_kind_of_component_exports(replica, zoo):
    cases = [
        CASES[name] for name in ("sd-control", "flux-text", "kandinsky-image", "cascade-image")
    ]
    settings = {"backend": "onnxruntime", "components": COMPONENT_NAMES, "max_builds": 2}
    with replica(**settings, **zoo.settings()) as kiln:
        kiln.compile(requests=[case.request for case in cases])
        uses = [use for case in cases for use in case.check(kiln, zoo, miss_policy="fail").engines]
    assert {use.component for use in uses} == {*COMPONENT_NAMES} - {"text_encoder_3", "ip_adapter"}
    assert {use.backend for use in uses} == {"onnxruntime"}


@pytest.mark.slow
def test_so_does_an_ip_adapter(replica, zoo, tmp_path):
    brought = webui.Brought(zoo, tmp_path)
    request = request_for("sd", image_prompts=webui.image_prompts("sd"))
    with replica(**brought.settings("sd"), backend="onnxruntime", components="ip_adapter") as kiln:
        result = kiln.generate(**request, miss_policy="wait")
    assert {(use.component, use.backend) for use in result.engines} == {
        ("ip_adapter", "onnxruntime")
    }
    assert psnr(result.images[0], brought.with_image_prompts(request)) >= EQUAL_DB


@pytest.mark.slow
def test_olive_narrows_to_fp16_but_not_the_vae_encoder(replica, demo_copy):
    edit_json(demo_copy / "vae/config.json", force_upcast=False)
    settings = {"backend": "onnxruntime", "backend_options": "onnxruntime.olive=true"}
    settings["models"] = {"narrow": str(demo_copy)}
    with replica(**settings, precision="fp16", components="vae_decoder,vae_encoder") as kiln:
        assert [use.precision for use in kiln.compile()] == ["fp16", "fp32"]
        decoder, encoder = sorted(kiln.list_engines(), key=lambda each: each.component)
    assert decoder.relative_error > 1e-4 > encoder.relative_error
