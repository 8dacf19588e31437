"""ComfyUI's files for Wan, with no configs, against diffusers with the published ones."""

import copy
from contextlib import contextmanager

import pytest
import torch
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.support import comfy_tree, quantised_files, wan_files
from tests.support.marks import slow_but
from tests.support.pictures import EQUAL_DB
from tests.support.servers import inference_server
from tests.support.video_zoo import frames_in, generate, request_for, worst_psnr
from warmkiln import Client, FailedPreconditionError
from warmkiln_service.pipeline.loading.files.experts import expert_files

TEXT, EXPERTS = "wan2.1_t2v_14B_fp16", "wan2.2_t2v_high_noise_14B_fp16"
# The model of the zoo that each is like, and its flavor.
LIKE = {
    TEXT: ("wan", "2.1"),
    "wan2.1_i2v_480p_14B_fp16": ("wan-first", "2.1"),
    "wan2.1_flf2v_720p_14B_fp16": ("wan-both", "2.1"),
    EXPERTS: ("wan-experts", "2.2"),
    "wan2.2_i2v_high_noise_14B_fp16": ("wan-experts-first", "2.2"),
    "wan2.2_ti2v_5B_fp16": ("wan-5b", "5b"),
}


@contextmanager
def serving(home, backend="eager", **settings):
    with inference_server(home / "data", backend=backend, **settings) as at, Client(at) as kiln:
        yield kiln


def assert_is(kiln, video_zoo, name, like, pipeline, **options):
    request = request_for(like, steps=4)
    response = generate(kiln, **request | {"model": name}, **options)
    expected, _ = video_zoo.film(**request, pipeline=pipeline)
    assert worst_psnr(frames_in(response.videos[0]), expected) >= EQUAL_DB + 10
    assert not response.warnings
    return response


@pytest.mark.parametrize("name", slow_but(LIKE, "wan2.2_i2v_high_noise_14B_fp16"))
def test_each_model_is_made_from_its_files_alone(video_zoo, tmp_path, name):
    like, flavor = LIKE[name]
    with serving(tmp_path, **wan_files.write_tree(tmp_path, name)) as kiln:
        assert_is(kiln, video_zoo, name, like, wan_files.pipeline(name))
        assert [each.flavor for each in kiln.list_models()] == [flavor]


@pytest.mark.slow
def test_either_experts_name_opens_the_pair_and_settings_name_any_files(video_zoo, tmp_path):
    settings = wan_files.write_tree(tmp_path, EXPERTS)
    root = settings["model_dir"]
    low = EXPERTS.replace("high", "low")
    for old, new in ((EXPERTS, "first"), (low, "second")):
        (tmp_path / f"{new}.safetensors").hardlink_to(root / f"diffusion_models/{old}.safetensors")
    named = {
        "source": str(tmp_path / "first.safetensors"),
        "transformer_2": str(tmp_path / "second.safetensors"),
        "vae": str(root / "vae/wan_2.1_vae.safetensors"),
        "flavor": "2.2",
    }
    with serving(tmp_path, models={"named": named}, **settings) as kiln:
        for name in (low, "named"):
            assert_is(kiln, video_zoo, name, "wan-experts", wan_files.pipeline(EXPERTS))


@pytest.mark.slow
@pytest.mark.usefixtures("forked_builds")
@pytest.mark.parametrize(
    ("form", "backend"),
    [("scaled", "inductor"), ("fp8", "eager"), ("Q8_0", "eager"), ("bf16", "inductor")],
)
def test_quantised_files_stay_packed(video_zoo, tmp_path, form, backend):
    settings = wan_files.write_tree(tmp_path, TEXT)
    meant = {}
    for path in ("diffusion_models/" + TEXT, "text_encoders/umt5_xxl_fp16"):
        file = settings["model_dir"] / f"{path}.safetensors"
        tensors = {n: each.clone() for n, each in load_file(file).items() if n != "spiece_model"}
        file.unlink()
        if form == "bf16":
            comfy_tree.save({n: t.bfloat16() for n, t in tensors.items()}, file.with_suffix(""))
            meant[path] = {n: each.bfloat16().float() for n, each in tensors.items()}
        else:
            file = file.with_suffix(".gguf") if form == "Q8_0" else file
            kind = "t5encoder" if "umt5" in path else "wan"
            meant[path] = quantised_files.write(tensors, form, file, kind)
    transformer, encoder = meant.values()
    pipeline = wan_files.pipeline(TEXT)
    exact, _ = video_zoo.film(**request_for("wan"), pipeline=pipeline)
    pipeline.transformer.load_state_dict(convert_wan_transformer_to_diffusers(transformer))
    pipeline.text_encoder = copy.deepcopy(pipeline.text_encoder)
    pipeline.text_encoder.load_state_dict(encoder, strict=False)
    assert (exact != video_zoo.film(**request_for("wan"), pipeline=pipeline)[0]).any()
    with serving(tmp_path, backend, **settings) as kiln:
        response = assert_is(kiln, video_zoo, TEXT, "wan", pipeline, miss_policy="wait")
        held = {each.part: each.size_bytes for each in kiln.server_info().residents}
    assert [each.backend for each in response.engines] == [backend]
    for part in ("transformer", "text_encoder"):
        in_fp32 = sum(each.nbytes for each in getattr(pipeline, part).state_dict().values())
        assert held[part] < 0.8 * in_fp32 + 2**20 * (part == "transformer")  # its rotary tables


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "removed", "message"),
    [
        (EXPERTS, "*/*low_noise*", "low_noise_14B_fp16.safetensors is not beside it"),
        ("wan2.1_i2v_480p_14B_fp16", "clip_vision/*", "clip_vision_h: put that in clip_vision/"),
        (TEXT, "text_encoders/*", "a umT5 that is 64 wide, such as umt5_xxl"),
        ("wan2.2_ti2v_5B_fp16", "vae/wan2.2*", "such as wan2.2_vae"),
    ],
)
def test_a_missing_file_is_named(tmp_path, name, removed, message):
    settings = wan_files.write_tree(tmp_path, name)
    next(settings["model_dir"].glob(removed)).unlink()
    with (
        serving(tmp_path, **settings) as kiln,
        pytest.raises(FailedPreconditionError, match=message),
    ):
        generate(kiln, model=name)


@pytest.mark.slow
def test_a_file_that_could_be_either_version_or_takes_more_is_refused(tmp_path):
    settings = wan_files.write_tree(tmp_path, TEXT)
    folder = settings["model_dir"] / "diffusion_models"
    tensors = load_file((folder / f"{TEXT}.safetensors").rename(folder / "mine.safetensors"))
    wider = {"patch_embedding.weight": torch.ones(128, 48, 1, 2, 2)}
    comfy_tree.save(tensors | wider, folder / "wan2.1_fun_control")
    with serving(tmp_path, **settings) as kiln:
        with pytest.raises(FailedPreconditionError, match=r"set the model's `flavor` to .2\.1"):
            generate(kiln, model="mine")
        with pytest.raises(FailedPreconditionError, match="a Wan that takes a control video"):
            generate(kiln, model="wan2.1_fun_control")


@given(
    start=st.sampled_from(["", "wan2.2_t2v_", "Slow-Highway ", "Wan2.2-I2V-A14B-"]),
    spell=st.sampled_from([str.lower, str.upper, str.title]),
    end=st.sampled_from(["_noise_14B", "Noise-Q4_K_M", " noise", "_fp8", ""]),
)
def test_experts_are_paired_by_their_names(tmp_path_factory, start, spell, end):
    folder = tmp_path_factory.mktemp("experts")
    pair = tuple(folder / f"{start}{spell(level)}{end}.gguf" for level in ("high", "low"))
    for each in pair:
        each.touch()
    assert expert_files(pair[0], None) == expert_files(pair[1], None) == expert_files(*pair) == pair
    with pytest.raises(FailedPreconditionError, match="high-noise expert as the source"):
        expert_files(*pair[::-1])
