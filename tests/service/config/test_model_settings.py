"""What an operator sets for one model applies to it alone."""

import pytest

from tests.service.config.test_settings import read
from tests.support.cases import request_for
from tests.support.checkpoints import add_safety_checker, fine_tune
from tests.support.pictures import EQUAL_DB, diffusers_pipeline, oracle, outcomes, psnr
from tests.support.servers import inference_server
from warmkiln import Client, WarmkilnError

CONFIG = """version = 1
lora_dir = "."

[models."sd-1.5"]
source = "./photo"
variant = "fp16"
vae = "sharp"
components = ["denoiser", "text_encoder"]
precision = { default = "bf16", text_encoder = "fp32" }
defaults = { steps = 30, negative_prompt = "flou, café" }

[vaes]
sharp = "owner/vae"

[loras]
ink = "ink.safetensors"
"""


def test_a_file_and_flags_say_the_same(tmp_path):
    (config := tmp_path / "warmkiln.toml").write_text(CONFIG, "utf-8-sig", newline="\r\n")
    changes = "variant=fp16", "vae=sharp", "components=denoiser,text_encoder", "precision=bf16"
    changes += "precision.text_encoder=fp32", "defaults.steps=30"
    changes += ("defaults.negative_prompt=flou, café",)
    flags = [f"--model-setting=sd-1.5.{change}" for change in changes]
    flags += f"--model=sd-1.5={tmp_path}/./photo", "--vae=sharp=owner/vae"
    flags += f"--lora=ink={tmp_path}/ink.safetensors", f"--lora-dir={tmp_path}"
    from_file = read(f"--config={config}")
    assert from_file.model_dump() == read(*flags).model_dump()
    changed = read(f"--config={config}", "--model-setting=sd-1.5.defaults.steps=5").models["sd-1.5"]
    assert (changed.defaults.steps, changed.defaults.negative_prompt) == (5, "flou, café")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("dmeo.variant=fp16", "NAME is one of demo"),
        ("demo.varient=fp16", "did you mean 'variant'"),
        ("demo.defaults.step=3", "did you mean 'steps'"),
        ("demo.defaults.steps=0", "demo.defaults.steps"),
        ("demo.precision=fp8", "demo.precision"),
        ("demo.variant=../x", "demo.variant"),
    ],
)
def test_a_bad_one_is_named(change, message):
    with pytest.raises(WarmkilnError, match=message):
        read(f"--model-setting={change}")


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"components": ["unet"]}, "models.m.components has 'unet'"),
        ({"precision": {"text": "bf16"}}, "models.m.precision has 'text'"),
        ({"backend": "inducter"}, "did you mean 'inductor'"),
        ({"defaults": {"width": 100}}, "multiples of 8"),
        ({"defaults": {"scheduler": "eular"}}, "did you mean 'euler'"),
        ({"revision": "v2"}, "only a hub id has a revision"),
    ],
)
def test_one_that_could_never_work_stops_the_start(tmp_path, own, message):
    models = {"m": {"source": "demo", **own}}
    with pytest.raises(WarmkilnError, match=message), inference_server(tmp_path, models=models):
        pass


def test_components_backend_and_precision_are_each_models_own(compiler, tmp_path):
    chosen = {"components": ["text_encoder", "denoiser"], "precision": {"denoiser": "bf16"}}
    models = {
        "usual": "demo",
        "chosen": {"source": "demo", **chosen},
        "plain": {"source": "demo", "backend": "eager"},
    }
    with inference_server(tmp_path, models=models) as address, Client(address) as kiln:
        ran = {m: kiln.generate("a", model=m, steps=1, miss_policy="wait").engines for m in models}
    assert {m: [(u.component, u.backend, u.precision) for u in ran[m]] for m in models} == {
        "usual": [("denoiser", "fake", "fp32"), ("vae_decoder", "fake", "fp32")],
        "chosen": [("text_encoder", "fake", "fp32"), ("denoiser", "fake", "bf16")],
        "plain": [("denoiser", "eager", "fp32"), ("vae_decoder", "eager", "fp32")],
    }


def test_a_default_vae_and_request_defaults_apply_until_a_request_sets_its_own(zoo, tmp_path):
    defaults = {"width": 48, "height": 80, "steps": 3, "guidance_scale": 2.5, "clip_skip": 1}
    defaults["negative_prompt"] = "a blue square"
    models = {"sd": {"source": str(zoo.home / "sd"), "vae": "sharp", "defaults": defaults}}
    vaes = {"sharp": str(zoo.home / "sharp"), "own": str(zoo.home / "sd")}
    given = {"model": "sd", "prompt": "a red circle", "seed": 1}
    with inference_server(tmp_path, backend="eager", models=models, vaes=vaes) as address:
        kiln = Client(address)
        assert (
            psnr(kiln.generate(**given).images[0], zoo.draw(**given, **defaults, vae="sharp")) > 55
        )
        own = request_for("sd", negative_prompt="green", clip_skip=2)
        assert psnr(kiln.generate(**own, vae="own").images[0], zoo.draw(**own)) > 55


@pytest.mark.parametrize(
    ("server", "own", "verdict"), [(True, False, None), (False, None, None), (False, True, True)]
)
def test_the_operator_can_turn_the_safety_checker_off(demo_copy, tmp_path, server, own, verdict):
    add_safety_checker(demo_copy, -2.0)
    models = {"m": {"source": str(demo_copy), "safety_checker": own}}
    with inference_server(
        tmp_path, backend="eager", safety_checker=server, models=models
    ) as address:
        kiln = Client(address)
        result = kiln.generate("a red circle", steps=2, hires=1.25)
        assert kiln.list_models()[0].has_safety_checker == bool(verdict)
    assert (result.blocked, result.images[0].getbbox() is None) == ([verdict], bool(verdict))


def test_an_overwritten_checkpoint_has_a_new_hash_and_new_images(demo_copy, compiler, tmp_path):
    def served():
        with inference_server(tmp_path, models={"m": str(demo_copy)}) as address:
            return Client(address).generate("a red circle", seed=1, steps=4, miss_policy="wait")

    before, _, after = served(), fine_tune(demo_copy), served()
    assert (after.model_hash != before.model_hash, outcomes(after.engines)) == (
        True,
        ["REBOUND"] * 2,
    )
    assert psnr(after.images[0], before.images[0]) < EQUAL_DB
    expected = oracle("a red circle", 1, diffusers_pipeline(demo_copy), steps=4, guidance_scale=7.5)
    assert psnr(after.images[0], expected) > 55
