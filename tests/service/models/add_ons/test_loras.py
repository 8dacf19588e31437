"""LoRAs as trainers save them and as people ask for them, against PEFT's own layers."""

import functools
import gc
import json
import re
import shutil
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import loras
from tests.support.cases import lora, request_for
from tests.support.pictures import EQUAL_DB, diffusers_pipeline, oracle, outcomes, psnr
from tests.support.servers import inference_server
from tests.support.single_files import original_unet_name
from tests.support.zoo import seeded
from warmkiln import Client, FailedPreconditionError, InvalidArgumentError, NotFoundError
from warmkiln_service.engines import setup
from warmkiln_service.models.add_ons.lora import merging
from warmkiln_service.models.weights import Weights
from warmkiln_service.rpc.requests.loras import take_tags
from warmkiln_service.serving.loras import merged_sets

PROMPT = "a red circle"
EVERYWHERE = loras.ATTENTION + loras.CONVOLUTIONS


def draw(kiln, model="sd", **options):
    return kiln.generate(**request_for(model, **options))


def drawn_by(pipeline):
    return oracle(PROMPT, 7, pipeline, steps=4, guidance_scale=4, width=64, height=64)


@pytest.fixture
def train(zoo):
    def run(model="sd", targets=EVERYWHERE, **settings):
        pipeline = diffusers_pipeline(zoo.home / model)
        plain = drawn_by(pipeline)
        with seeded():
            parts = loras.train(pipeline, targets, **settings)
        expected = drawn_by(pipeline)
        assert psnr(plain, expected) < EQUAL_DB
        return parts, expected

    return run


def in_original_names(parts):
    unet = {original_unet_name(key): each for key, each in parts["unet"].items()}
    return loras.in_kohya_style(parts | {"unet": unet})


def in_old_diffusers_style(parts):
    def renamed(key):
        key = re.sub(r"(to_\w+?)(\.0)?\.lora_", r"processor.\1_lora.", key)
        key = re.sub(r"\.lora_(?=[AB])", ".lora_linear_layer.", key)
        return key.replace(".A.", ".down.").replace(".B.", ".up.")

    return {renamed(key): each for key, each in loras.in_peft_style(parts).items()}


@pytest.mark.parametrize(
    ("model", "style", "settings"),
    [
        ("sd", loras.in_peft_style, {}),
        ("sd", loras.in_kohya_style, {}),
        ("sd", in_original_names, {}),
        ("sd", in_old_diffusers_style, {"targets": loras.ATTENTION}),
        ("sd", lambda parts: loras.in_kohya_style(parts, alpha=2), {"lora_alpha": 2}),
        ("sd", loras.in_peft_style, {"use_dora": True}),
        ("sd", loras.in_kohya_style, {"use_dora": True}),
        ("sdxl", loras.in_kohya_style, {}),
    ],
)
def test_each_style_equals_peft(keeper, train, offer, model, style, settings):
    parts, expected = train(model, **settings)
    name = offer(style(parts))
    result = draw(keeper, model, loras=[name])
    assert not result.warnings
    assert psnr(result.images[0], expected) > 55
    assert result.engines[0].loras == [name]
    assert draw(keeper, model, **lora(name, 0)).files[0] != result.files[0]
    assert psnr(draw(keeper, model, **lora(name, 0)).images[0], draw(keeper, model).images[0]) > 99


def test_alpha_is_read_from_pefts_settings(keeper, train, offer):
    parts, expected = train(lora_alpha=2, use_rslora=True)
    settings = json.dumps({"lora_alpha": 1})
    tensors = loras.in_peft_style(parts)
    assert psnr(draw(keeper, loras=[offer(tensors)]).images[0], expected) > 55  # 2 / sqrt(4)
    quarter = draw(keeper, **lora(offer(tensors), 0.25)).images[0]
    offer(tensors, "alpha-inside.safetensors", lora_adapter_metadata=settings)
    assert psnr(draw(keeper, loras=["alpha-inside"]).images[0], quarter) > 55
    offer(tensors, "adapter/adapter_model.safetensors")
    (offer.folder / "adapter/adapter_config.json").write_text(settings, "utf-8-sig")
    assert psnr(draw(keeper, loras=["adapter"]).images[0], quarter) > 55


def test_a_flux_lora_with_its_makers_joined_layers_equals_diffusers(keeper, zoo, offer):
    layer = "lora_unet_double_blocks_0_img_attn_qkv"
    with seeded():
        down, up = torch.randn(4, 32) / 4, torch.randn(96, 4)
    tensors = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(2.0)}
    name = offer({f"{layer}.{piece}": each for piece, each in tensors.items()})
    pipeline = diffusers_pipeline(zoo.home / "flux")
    plain, attention = drawn_by(pipeline), pipeline.transformer.transformer_blocks[0].attn
    for each, rows in zip(
        (attention.to_q, attention.to_k, attention.to_v), up.chunk(3), strict=True
    ):
        each.weight.data += rows @ down / 2
    assert psnr(plain, drawn_by(pipeline)) < EQUAL_DB
    assert psnr(draw(keeper, "flux", loras=[name]).images[0], drawn_by(pipeline)) > 55


@pytest.mark.parametrize(
    ("tag", "scale", "for_text"),
    [("", 1, 1), (":0.5", 0.5, 0.5), (":1:0.5", 0.5, 1), (":-.5", -0.5, -0.5), (":0:1", 1, 0)],
)
def test_a_tag_is_the_field_and_leaves_the_prompt(keeper, tag, scale, for_text):
    field = {"name": "ink", "scale": scale, "text_encoder_scale": for_text}
    image = draw(keeper, prompt=f"a red <lora:ink{tag}> circle").images[0]
    assert psnr(image, draw(keeper, loras=[field]).images[0]) > 99
    for other in ({"scale": scale + 1}, {"text_encoder_scale": for_text + 1}):
        assert psnr(image, draw(keeper, loras=[field | other]).images[0]) < 50


@given(
    st.text(st.characters(exclude_characters="<>:"), min_size=1).filter(str.strip),
    st.lists(st.floats(-100, 100), max_size=2),
)
def test_any_tag_parses_back(name, scales):
    prompt, (requested,) = take_tags(f"a <lora:{':'.join([name, *map(repr, scales)])}>, b")
    assert (prompt, requested.name) == ("a , b", name.strip())
    assert [requested.text_encoder_scale, requested.scale] == [
        (scales or [1])[at] for at in (0, -1)
    ]


@given(st.lists(st.sampled_from(["<lora:", "<", ">", ":", "x", "1", "nan", "-", ".", " ", "\n"])))
def test_no_broken_tag_is_drawn_as_text(pieces):
    try:
        assert "<lora:" not in take_tags("".join(pieces))[0]
    except InvalidArgumentError as error:
        assert error.field == "prompt"


def test_one_that_fits_in_part_is_refused_unless_the_operator_allows_it(
    keeper, zoo, train, offer, tmp_path
):
    parts, expected = train()
    strays = {f"unet.nowhere.lora_{side}.weight": torch.ones(4, 4) for side in "AB"}
    name, problem = offer(loras.in_peft_style(parts) | strays), r"69 of the 70 layers.*unet.nowhere"
    with pytest.raises(FailedPreconditionError, match=f"{problem}.*partial_loras"):
        draw(keeper, loras=[name])
    settings = {"models": {"sd": str(zoo.home / "sd")}, "lora_dir": zoo.home / "loras"}
    with inference_server(tmp_path, backend="eager", partial_loras=True, **settings) as address:
        result = draw(Client(address), loras=[name])
    assert psnr(result.images[0], expected) > 55
    assert [bool(re.search(problem, each)) for each in result.warnings] == [True]


@pytest.mark.parametrize(
    ("model", "name"), [("sd", "xl-ink"), ("sd", "flux-ink"), ("sdxl", "ink"), ("flux", "ink")]
)
def test_one_for_another_family_says_so_and_changes_nothing(keeper, model, name):
    before = draw(keeper, model).files
    with pytest.raises(FailedPreconditionError, match="is for another architecture") as caught:
        draw(keeper, model, loras=[name])
    assert caught.value.field == "loras[0]"
    assert draw(keeper, model).files == before


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "is truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/"), "Git LFS pointer"),
        (lambda path: path.write_text("<!DOCTYPE html><title>Log in"), "is a web page"),
        (lambda path: loras.save({"a.hada_w1_a": torch.ones(1)}, path), "holds no LoRA weights"),
        (lambda path: loras.save({"conv_in.weight": torch.ones(1)}, path), "holds no LoRA"),
    ],
)
def test_a_bad_file_says_what_it_is_and_works_once_mended(keeper, zoo, offer, spoil, message):
    good, file = (
        zoo.home / "loras/ink.safetensors",
        offer.folder / f"My Style é {offer.folder.name}.safetensors",
    )
    spoil(shutil.copy(good, file))
    with pytest.raises(FailedPreconditionError, match=message) as caught:
        draw(keeper, loras=[file.stem])
    assert str(zoo.home) not in str(caught.value)
    shutil.copy(good, file)
    assert psnr(*(draw(keeper, loras=[name]).images[0] for name in (file.stem, "ink"))) > 99


@pytest.mark.parametrize("name", ["../sd/unet/diffusion_pytorch_model", "/ink", "ink\0", "inc", ""])
def test_a_name_is_never_a_path(keeper, name):
    with pytest.raises(NotFoundError, match="unknown LoRA"):
        draw(keeper, loras=[name])


def test_limits_and_families_without_loras_are_named(keeper):
    with pytest.raises(InvalidArgumentError, match="send at most 8"):
        draw(keeper, prompt="<lora:ink>" * 5, loras=["oil"] * 4)
    with pytest.raises(InvalidArgumentError, match="scale is nan"):
        draw(keeper, **lora("ink", float("nan")))
    with pytest.raises(FailedPreconditionError, match="do not work with a kandinsky"):
        draw(keeper, "kandinsky", loras=["ink"])


def test_no_lora_or_scale_compiles_and_the_base_is_never_changed(zoo, keeper, compiler, tmp_path):
    settings = zoo.settings() | {"models": {"sd": str(zoo.home / "sd")}}
    with inference_server(tmp_path, **settings) as address, Client(address) as kiln:
        plain = draw(kiln, miss_policy="wait")
        for options in (lora("ink"), lora("ink", 0.5), lora("oil")):
            first, again = (draw(kiln, miss_policy="fail", **options) for _ in range(2))
            assert outcomes(first.engines + again.engines) == ["REBOUND", *["LOADED"] * 3]
            assert first.files == again.files == draw(keeper, **options).files
        assert draw(kiln).files == plain.files
    assert compiler.builds == ["denoiser", "vae_decoder"]


def test_merged_sets_are_kept_by_contents_and_within_their_limit(zoo, tmp_path, monkeypatch):
    merged, merge = [], merged_sets.merge

    def watched(base, patches):
        merged.append(weakref.ref(made := merge(base, patches)))
        return made

    def merges(name, scale=1.0):
        before = len(merged)
        draw(kiln, loras=[{"name": name, "scale": scale, "text_encoder_scale": 0}], steps=1)
        return len(merged) - before

    monkeypatch.setattr(merged_sets, "merge", watched)
    files = {name: zoo.home / f"loras/{name}.safetensors" for name in ("ink", "oil")}
    files["copy"] = shutil.copy(files["ink"], tmp_path / "copy.safetensors")
    settings = {"models": {"sd": str(zoo.home / "sd")}, "lora_cache_size": "600KB"}
    named = {name: str(file) for name, file in files.items()}
    with inference_server(tmp_path, backend="eager", loras=named, **settings) as address:
        kiln = Client(address)
        assert [merges("ink"), merges("copy"), merges("oil"), merges("ink")] == [1, 0, 1, 0]
        shutil.copy(files["oil"], files["copy"])
        kiln.reload()
        assert psnr(*(draw(kiln, loras=[name]).images[0] for name in ("copy", "oil"))) > 99
        assert [merges("ink", scale / 10) for scale in range(1, 10)] == [1] * 9
        gc.collect()
        assert 0 < sum(each().added_size("fp32") for each in merged if each()) <= 600_000


@pytest.fixture
def merges_on_sdxl(zoo, compiler, tmp_path, monkeypatch):
    """Gives the tensors merged by each request, where each part counts as large as SDXL's."""
    merged, merge, size_of = [], merging._merged, Weights.size_of
    # Of each part: the parameters of the layers that such a LoRA changes, and of the others.
    parameters = {"UNet2DConditionModel": (2.2e9, 0.37e9), "AutoencoderKL": (0, 84e6)}
    parameters |= {"CLIPTextModelWithProjection": (630e6, 65e6), "CLIPTextModel": (85e6, 38e6)}
    changed = tuple(f".{each}.weight" for each in (*loras.ATTENTION, *loras.TEXT))

    @functools.cache
    def scale(meta_module, is_changed):
        is_changed &= parameters[type(meta_module).__name__][0] > 0
        alike = (p for n, p in meta_module.named_parameters() if n.endswith(changed) == is_changed)
        return parameters[type(meta_module).__name__][not is_changed] / sum(
            p.numel() for p in alike
        )

    def enlarged(weights, name, precision):
        return int(
            size_of(weights, name, precision) * scale(weights.meta_module, name.endswith(changed))
        )

    monkeypatch.setattr(Weights, "size_of", enlarged)
    monkeypatch.setattr(merging, "_merged", lambda *a, **k: merged.append(1) or merge(*a, **k))
    file = zoo.home / "loras/xl-ink.safetensors"

    def run(free, scales, **settings):
        monkeypatch.setattr(setup, "free_memory", lambda device: {"cpu": free})
        settings |= {"models": {"xl": str(zoo.home / "sdxl")}, "loras": {"xl": str(file)}}
        counts = []
        with inference_server(tmp_path, **settings) as address, Client(address) as kiln:
            for each in scales:
                merged.clear()
                kiln.generate(**request_for("xl", steps=1, **lora("xl", each)), miss_policy="wait")
                counts.append(len(merged))
        return counts

    return run


@pytest.mark.parametrize("settings", [{}, {"lora_cache_size": "1GB"}])
def test_the_same_lora_twice_is_merged_once_at_sdxls_sizes(merges_on_sdxl, settings):
    first, again = merges_on_sdxl(80e9, [1, 1], **settings)
    assert (first > 0, again) == (True, 0)


def test_the_room_for_merged_sets_follows_the_memory_that_is_free(merges_on_sdxl):
    assert [each > 0 for each in merges_on_sdxl(140e9, [1, 0.5, 1])] == [True, True, False]
    assert [each > 0 for each in merges_on_sdxl(48e9, [1, 0.5, 1])] == [True, True, True]
