"""Prompt weights, embeddings, IP-Adapters and tiny VAEs, in eager and on real engines."""

import io
import json
import shutil

import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from tests.support import webui
from tests.support.cases import request_for
from tests.support.checkpoints import edit_json
from tests.support.pictures import COLOURS, EQUAL_DB, describe, diffusers_pipeline, psnr
from tests.support.servers import inference_server
from tests.support.zoo import photo
from warmkiln import (
    Client,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    WarmkilnError,
)
from warmkiln_service.models.add_ons.textual_inversion import EmbeddingLibrary
from warmkiln_service.pipeline.images import previews

pytestmark = pytest.mark.timeout(3600)
SAME_DB = EQUAL_DB + 10
MODELS = "sd", "sdxl"
NAMES = {"sd": "bad-hands_v2", "sdxl": "xl neg"}


@pytest.fixture(scope="module")
def brought(zoo, tmp_path_factory):
    return webui.Brought(zoo, tmp_path_factory.mktemp("brought"))


def serving(brought, home, backend):
    components = "denoiser,text_encoder,text_encoder_2"
    settings = brought.settings(*MODELS, "flux") | {"backend": backend, "max_builds": 2}
    return inference_server(home, **settings, components=components)


@pytest.fixture(scope="module")
def plain(brought, tmp_path_factory):
    with serving(brought, tmp_path_factory.mktemp("plain"), "eager") as at, Client(at) as client:
        yield client


@pytest.fixture(scope="module", params=["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def draw(request, brought, plain, tmp_path_factory):
    with (
        serving(brought, tmp_path_factory.mktemp("server"), request.param) as at,
        Client(at) as kiln,
    ):

        def on_that_backend(**fields):
            kiln.compile(requests=[fields])
            result = kiln.generate(**fields, miss_policy="fail")
            assert ({use.backend for use in result.engines}, result.warnings) == (
                {request.param},
                [],
            )
            return result

        on_that_backend.kiln = kiln
        yield on_that_backend


def assert_equal_and_changed(result, expected, without):
    assert psnr(without.images[0], expected) < EQUAL_DB
    assert psnr(result.images[0], expected) >= SAME_DB


@pytest.mark.parametrize("model", MODELS)
def test_weights_in_both_prompts_equal_the_formula(draw, plain, zoo, model):
    texts = {"prompt": "a (red:4) [circle]", "negative_prompt": "((blue)) (square:0.2)"}
    request, pipeline = request_for(model, **texts), diffusers_pipeline(zoo.home / model)
    ours = webui.weighted_arguments(pipeline, "", [[("a", 1), ("red", 4), ("circle", 1 / 1.1)]])
    ours |= webui.weighted_arguments(pipeline, "negative_", [[("blue", 1.21), ("square", 0.2)]])
    unweighted = request_for(model, prompt="a red circle", negative_prompt="blue square")
    result = draw(**request)
    assert_equal_and_changed(
        result, webui.drawn(pipeline, request, **ours), plain.generate(**unweighted)
    )
    assert (result.prompt_syntax, result.negative_prompt_syntax) == ("a1111", "a1111")


@pytest.mark.parametrize("field", ["prompt", "negative_prompt"])
def test_an_escaped_bracket_loses_its_backslash(plain, zoo, field):
    request = request_for("sd", **{field: r"mira \(old kiln\), red hat"})
    expected = zoo.draw(**request | {field: "mira (old kiln), red hat"})
    as_typed = plain.generate(**request, prompt_syntax="literal")
    assert_equal_and_changed(plain.generate(**request), expected, as_typed)


@pytest.mark.parametrize("factor", [5, -5, 0.2, 1.6])
def test_the_mean_is_restored_only_by_a_factor_near_1(plain, zoo, factor):
    pipeline = diffusers_pipeline(zoo.home / "sdxl")

    def arguments(weight, restores):
        pieces = [[("a", 1), ("red", weight), ("circle", 1)]]
        return webui.weighted_arguments(pipeline, "", pieces, restores)

    # The first encoder's mean is linear in the weight, so two weights give the one for that factor.
    found = []
    arguments(0, found.append)
    at_zero = 1 / found[0].item()
    weight = round((1 / factor - at_zero) / (1 - at_zero), 3)
    request = request_for("sdxl", prompt=f"a (red:{weight}) circle")
    always, never, near = (
        webui.drawn(pipeline, request, **arguments(weight, restores))
        for restores in (lambda it: True, lambda it: False, lambda it: 0.5 <= it <= 2)
    )
    assert psnr(near, never if factor == 1.6 else always) < EQUAL_DB
    assert psnr(plain.generate(**request).images[0], near) >= SAME_DB


def test_clip_skip_reads_both_prompts_alike(plain):
    """Guidance away from the prompt itself must do nothing."""
    request = request_for("sd", clip_skip=1, negative_prompt="a red circle")
    unguided = plain.generate(**request | {"guidance_scale": 1}).images[0]
    other = plain.generate(**request | {"negative_prompt": "blue"})
    assert_equal_and_changed(plain.generate(**request), unguided, other)


def test_a_long_prompt_is_cut_at_a_break_and_back_to_a_comma(plain, zoo):
    pipeline = diffusers_pipeline(zoo.home / "sdxl")
    first, rest = "a " * 69 + ",", "red " * 9
    request = request_for("sdxl", prompt=f"blue BREAK ({first} {rest}:1.4)", negative_prompt="a")
    pieces = [[("blue", 1)], [(first, 1.4)], [(rest, 1.4)]]
    arguments = webui.weighted_arguments(pipeline, "", pieces)
    arguments |= webui.weighted_arguments(pipeline, "negative_", [[("a", 1)], [], []])
    result = plain.generate(**request)
    assert psnr(result.images[0], webui.drawn(pipeline, request, **arguments)) >= SAME_DB + 10
    assert (result.prompt_syntax, result.negative_prompt_syntax) == ("a1111", "literal")


def test_prose_stays_literal_unless_the_request_says_otherwise(plain, zoo):
    prose, marked = (request_for("sd", prompt=each) for each in ("a (red) circle (16:9)", "(a:2)"))
    for request, syntax in ((prose, None), (marked, "literal")):
        result = plain.generate(**request, prompt_syntax=syntax)
        assert psnr(result.images[0], zoo.draw(**request)) >= SAME_DB
        assert result.prompt_syntax == "literal"
    asked = plain.generate(
        **request_for("sd", prompt="a (red)"), prompt_syntax="a1111", png_text=True
    )
    assert (
        asked.images[0].tobytes()
        == plain.generate(**request_for("sd", prompt="a (red:1.1)")).images[0].tobytes()
    )
    assert (
        plain.generate(**json.loads(asked.images[0].text["warmkiln"])["request"]).files
        == asked.files
    )


def test_another_family_warns_of_marks_and_refuses_the_reading(plain):
    request = request_for("flux", prompt="a (red:1.2)", steps=1)
    assert "prompt seems to have weights" in plain.generate(**request).warnings[0]
    assert not plain.generate(**request, prompt_syntax="literal").warnings
    with pytest.raises(InvalidArgumentError, match="flux model takes no weights"):
        plain.generate(**request, prompt_syntax="a1111")


@pytest.mark.parametrize(
    ("field", "text", "kind", "named"),
    [
        ("prompt", "((a)) [b|c]", InvalidArgumentError, "alternate"),
        ("negative_prompt", "(a:inf)", InvalidArgumentError, "inf"),
        ("prompt", "a BREAK " * 9, InvalidArgumentError, "a BREAK fills its piece"),
        ("prompt", "embedding:bad-hand, a", NotFoundError, "unknown embedding 'bad-hand'"),
        ("negative_prompt", "embedding:xl neg", FailedPreconditionError, "another architecture"),
    ],
)
def test_a_prompt_that_cannot_be_followed_is_refused(plain, field, text, kind, named):
    with pytest.raises(kind, match=named) as caught:
        plain.generate(**request_for("sd", **{field: text}))
    assert caught.value.field == field


@pytest.mark.parametrize("model", MODELS)
def test_an_embedding_equals_diffusers_and_needs_no_engine_of_its_own(draw, plain, brought, model):
    before = draw(**request_for(model, prompt="a red circle", negative_prompt="blue"))
    engines, name = len(draw.kiln.list_engines()), NAMES[model]
    request = request_for(model, prompt=f"a {name} circle", negative_prompt=f"embedding:{name}")
    theirs = {"prompt": "a <e> circle", "negative_prompt": "<e>"}
    result = draw(**request)
    assert_equal_and_changed(
        result, webui.drawn(brought.with_embedding(model), request, **theirs), before
    )
    assert (len(result.embedding_hashes), len(draw.kiln.list_engines())) == (1, engines)
    assert (
        draw(**request_for(model, prompt="a red circle", negative_prompt="blue")).files
        == before.files
    )


def test_every_spelling_of_an_embedding(plain):
    def files(text):
        return plain.generate(**request_for("sd", prompt=f"a ({text}:1.3), red", steps=1)).files

    spellings = "BAD-HANDS_V2", "embedding:Bad-Hands_v2.pt", "embedding:styles\\\\Bad-Hands_v2"
    assert all(files(each) == files("embedding:styles/Bad-Hands_v2") for each in spellings)
    assert not plain.generate(**request_for("sd", prompt="bad-hands_v22", steps=1)).embedding_hashes
    (warning,) = plain.generate(**request_for("sd", prompt="xl neg", steps=1)).warnings
    assert warning.endswith("so prompt has its name as plain text")
    assert "xl neg" in plain.catalogue().embeddings


def test_each_layout_of_an_embeddings_file(tmp_path):
    vectors = torch.randn(2, 8)
    first = torch.nn.ParameterDict({"*": torch.nn.Parameter(vectors)})
    torch.save(
        {"string_to_token": {"*": torch.tensor(265)}, "string_to_param": first}, tmp_path / "old.pt"
    )
    torch.save({"<toy>": vectors[0]}, tmp_path / "learned.bin")
    save_file({"emb_params": vectors.half()}, tmp_path / "new.safetensors")
    save_file({"a": vectors, "b": vectors + 1}, tmp_path / "lora.safetensors")
    save_file({"emb_params": vectors / 0}, tmp_path / "burnt.safetensors")
    library = EmbeddingLibrary(tmp_path)
    for name, expected in {
        "old": vectors,
        "learned": vectors[:1],
        "new": vectors.half().float(),
    }.items():
        assert torch.equal(library.get(name).vectors["text_encoder"], expected)
    for name, named in {"lora": "has 2 tensors", "burnt": "finite numbers"}.items():
        with pytest.raises(FailedPreconditionError, match=named):
            library.get(name)


@pytest.mark.parametrize("model", MODELS)
def test_two_ip_adapters_equal_diffusers_at_any_scales(draw, plain, brought, model):
    prompts, without = webui.image_prompts(model), plain.generate(**request_for(model))
    request = request_for(model, image_prompts=prompts)
    assert_equal_and_changed(
        draw(**request), expected := brought.with_image_prompts(request), without
    )
    engines, prompts[0]["scale"] = len(draw.kiln.list_engines()), -2
    other = draw(**request)
    assert psnr(other.images[0], expected) < EQUAL_DB
    assert psnr(other.images[0], brought.with_image_prompts(request)) >= SAME_DB
    assert len(draw.kiln.list_engines()) == engines


def test_an_image_prompt_goes_with_a_batch_an_image_deep_cache_and_no_guidance(plain, brought):
    request = request_for("sd", image_prompts=webui.image_prompts("sd")[1:], guidance_scale=1)
    start = {"init_image": photo((request["width"], request["height"])), "strength": 0.8}
    result = plain.generate(**request | start | {"seed": request["seed"] - 1}, batch_size=2)
    task, arguments = (
        diffusers.AutoPipelineForImage2Image,
        {"image": start["init_image"], "strength": 0.8},
    )
    assert psnr(result.images[1], brought.with_image_prompts(request, task, **arguments)) >= SAME_DB
    shallow = plain.generate(
        **request, deep_cache_interval=2, controls=[{"name": "edges", "image": photo()}]
    )
    assert "controlled+shallow+images_1" in str(shallow.engines)


@pytest.mark.parametrize(
    ("model", "given", "field", "named"),
    [
        ("sd", [{"name": "sdxl"}], "image_prompts[0]", "another architecture"),
        ("flux", [{"name": "sd"}], "image_prompts[0]", "do not work with a flux"),
        ("sd", [{"name": "sd-plu"}], "image_prompts[0].name", "did you mean 'sd-plus'"),
        ("sd", [{"name": "sd", "scale": float("nan")}], "image_prompts[0].scale", "nan"),
        ("sd", [{"name": "sd", "image": b"text"}], "image_prompts[0].image", "image"),
        ("sd", [{"name": "sd"}] * 9, "image_prompts", "at most 8"),
    ],
)
def test_a_bad_image_prompt_is_named(plain, model, given, field, named):
    with pytest.raises(WarmkilnError, match=named) as caught:
        plain.generate(**request_for(model, image_prompts=[{"image": photo()} | e for e in given]))
    assert caught.value.field == field


def test_an_adapter_needs_its_encoder_and_a_known_kind(brought, tmp_path):
    lone = shutil.copy(brought.adapters["sd"], tmp_path)
    save_file({"image_proj.proj.0.weight": torch.ones(2, 2)}, face := tmp_path / "face.safetensors")
    settings = brought.settings("sd") | {"ip_adapters": {"lone": lone, "face": str(face)}}
    with inference_server(tmp_path, backend="eager", **settings) as address:
        errors = {each.name: each.error for each in Client(address).catalogue().failures}
    assert (
        "add its folder or hub id to image_encoders" in errors["lone"],
        "FaceID" in errors["face"],
    ) == (True, True)
    settings["image_encoders"] = [str(brought.home / "models/image_encoder")]
    with inference_server(tmp_path, backend="eager", **settings) as address:
        assert Client(address).list_models()[0].ip_adapters == ["lone"]


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_tiny_vae_equals_diffusers_however_it_is_given(brought, plain, zoo, tmp_path, backend):
    inside = shutil.copytree(
        zoo.home / "sd", tmp_path / "inside", ignore=shutil.ignore_patterns("vae")
    )
    shutil.copytree(brought.home / "tiny", inside / "vae")
    edit_json(inside / "model_index.json", vae=["diffusers", "AutoencoderTiny"])
    settings = brought.settings("sd") | {"components": "vae_decoder,vae_encoder", "max_builds": 2}
    settings["models"] |= {
        "inside": str(inside),
        "set": {"source": str(zoo.home / "sd"), "vae": "tiny"},
    }
    request, image = request_for("sd", miss_policy="wait"), photo((64, 64))
    request |= {"init_image": image, "strength": 0.6, "width": 64, "height": 64}
    pipeline = diffusers.AutoPipelineForImage2Image.from_pretrained(inside)
    expected = webui.drawn(pipeline, request, prompt=request["prompt"], image=image, strength=0.6)
    with (
        inference_server(tmp_path, backend=backend, **settings) as address,
        Client(address) as kiln,
    ):
        for fields in ({"vae": "tiny"}, {"model": "inside"}, {"model": "set"}):
            result = kiln.generate(**request | fields)
            assert_equal_and_changed(
                result, expected, plain.generate(**request | {"miss_policy": None})
            )
            assert {use.backend for use in result.engines} == {backend}
        if backend == "eager":
            full = [kiln.generate(**request | {"model": m, "vae": "sharp"}) for m in ("sd", "set")]
            assert full[0].files == full[1].files


def test_a_tiny_vae_that_is_named_for_previews_draws_them(brought, tmp_path):
    events, settings = [], brought.settings("sd") | {"preview_vae": "tiny", "backend": "eager"}
    with inference_server(tmp_path, **settings) as address, Client(address) as kiln:
        kiln.generate(**request_for("sd"), preview_every=1, on_event=events.append)
        expected = kiln.generate(**request_for("sd", vae="tiny", image_format="jpeg")).images[0]
    last = [each.preview for each in events if each.HasField("preview")][-1]
    assert psnr(Image.open(io.BytesIO(last.images[0].data)), expected) >= EQUAL_DB


@pytest.mark.parametrize("colour", COLOURS)
def test_the_demos_previews_have_its_colours(eager, colour):
    events = []
    eager.generate(f"a {colour} square", seed=4, steps=12, preview_every=12, on_event=events.append)
    (last,) = (each.preview for each in events if each.HasField("preview"))
    assert describe(Image.open(io.BytesIO(last.images[0].data))) == (colour, "square")


@pytest.mark.parametrize("model", ["sd", "flux"])
def test_a_large_vaes_previews_are_a_linear_map_of_the_latents(plain, monkeypatch, model):
    monkeypatch.setattr(previews, "_MOST_DECODING_WEIGHTS", 0)
    events = []
    plain.generate(**request_for(model, width=160), preview_every=4, on_event=events.append)
    (last,) = (each.preview for each in events if each.HasField("preview"))
    assert Image.open(io.BytesIO(last.images[0].data)).size == (128, 51)


def test_a_tiny_vae_in_a_file_of_its_own(brought, tmp_path):
    diffusers.AutoencoderTiny().save_pretrained(tmp_path / "whole")
    file = shutil.move(
        tmp_path / "whole/diffusion_pytorch_model.safetensors", tmp_path / "taesd.safetensors"
    )
    torch.save({"3.conv.0.weight": torch.ones(1)}, half := tmp_path / "taesd_decoder.pth")
    with inference_server(
        tmp_path, backend="eager", vaes={"file": str(file), "half": str(half)}
    ) as at:
        assert [(e.name, "one half" in e.error) for e in Client(at).catalogue().failures] == [
            ("half", True)
        ]
