"""LoHa and LoKr, beside PEFT's own."""

import peft
import pytest
import torch

from tests.support import webui
from tests.support.cases import request_for
from tests.support.pictures import EQUAL_DB, diffusers_pipeline, psnr
from tests.support.servers import inference_server
from tests.support.zoo import seeded
from warmkiln import Client, FailedPreconditionError

LAYERS = {"target_modules": ["to_q", "to_v", "conv1", "proj_in"], "init_weights": False}
CONFIGS = {
    "loha": peft.LoHaConfig(r=4, alpha=2, **LAYERS),
    "loha-tucker": peft.LoHaConfig(r=2, alpha=2, use_effective_conv2d=True, **LAYERS),
    "lokr": peft.LoKrConfig(r=2, alpha=1, **LAYERS),
    "lokr-both-tucker": peft.LoKrConfig(
        r=1, alpha=1, decompose_both=True, use_effective_conv2d=True, **LAYERS
    ),
    "lokr-whole": peft.LoKrConfig(r=1000, alpha=1000, **LAYERS),
}


def trained(zoo, kind):
    """The pipeline that has it, and its tensors as kohya saves them."""
    pipeline, tensors = diffusers_pipeline(zoo.home / "sd"), {}
    peft.inject_adapter_in_model(config := CONFIGS[kind], pipeline.unet)
    with seeded():
        for name, each in pipeline.unet.named_parameters():
            if name.endswith(".default"):
                path, piece, _ = name.rsplit(".", 2)
                layer = f"lora_unet_{path.replace('.', '_')}"
                tensors[f"{layer}.{piece}"] = each.data.normal_(std=0.3).clone()
                tensors[f"{layer}.alpha"] = torch.tensor(float(config.alpha))
    return pipeline, tensors


@pytest.mark.parametrize("kind", CONFIGS)
def test_it_equals_peft(keeper, zoo, offer, kind):
    (pipeline, tensors), request = trained(zoo, kind), request_for("sd")
    expected = webui.drawn(pipeline, request, prompt=request["prompt"])
    assert psnr(expected, keeper.generate(**request).images[0]) < EQUAL_DB
    result = keeper.generate(
        **request | {"prompt": f"{request['prompt']} <lyco:{offer(tensors)}:1>"}
    )
    assert (psnr(result.images[0], expected) >= EQUAL_DB + 10, result.warnings) == (True, [])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["loha", "lokr"])
def test_it_runs_on_the_plain_engine(zoo, offer, tmp_path_factory, kind):
    (pipeline, tensors), request = trained(zoo, kind), request_for("sd")
    settings = zoo.settings() | {"components": "denoiser", "backend": "inductor"}
    with inference_server(tmp_path_factory.getbasetemp() / "lycoris", **settings) as address:
        Client(address).compile(requests=[request])
        result = Client(address).generate(**request, loras=[offer(tensors)], miss_policy="fail")
    assert psnr(result.images[0], webui.drawn(pipeline, request, prompt=request["prompt"])) > 50


def test_a_lokr_with_dora_equals_its_formula(keeper, zoo, offer):
    pipeline, request = diffusers_pipeline(zoo.home / "sd"), request_for("sd")
    weight = pipeline.unet.conv_in.weight.data
    with seeded():
        first, second = torch.randn(2, 2), torch.randn(len(weight) // 2, 2, 3, 3)
        lengths = torch.rand(len(weight), 1, 1, 1)
    weight += torch.kron(first[:, :, None, None], second)
    weight *= lengths / torch.linalg.vector_norm(weight, dim=(1, 2, 3), keepdim=True)
    pieces = {
        "lokr_w1": first,
        "lokr_w2": second,
        "dora_scale": lengths,
        "alpha": torch.tensor(9e9),
    }
    name = offer({f"lora_unet_conv_in.{piece}": each for piece, each in pieces.items()})
    result = keeper.generate(**request, loras=[name])
    assert psnr(result.images[0], webui.drawn(pipeline, request, prompt=request["prompt"])) > 50


@pytest.mark.parametrize(
    ("pieces", "named"),
    [
        ({"lokr_w1": (2, 2), "lokr_w2": (3, 3)}, "has another size"),
        ({"hada_w1_a": (32, 2), "hada_w1_b": (3, 36), "hada_w2": (32, 36)}, "has another size"),
        ({"lokr_w1": (2, 2), "lokr_w2_a": (3, 3)}, "holds no LoRA weights"),
    ],
)
def test_one_that_cannot_be_right_is_named(keeper, offer, pieces, named):
    name = offer({f"lora_unet_conv_in.{piece}": torch.ones(size) for piece, size in pieces.items()})
    with pytest.raises(FailedPreconditionError, match=named):
        keeper.generate(**request_for("sd"), loras=[name])
