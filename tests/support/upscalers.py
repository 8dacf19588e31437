"""Small upscalers of spandrel's real classes, in the files that their trainers write."""

import functools
import zlib

import numpy as np
import spandrel
import torch
from PIL import Image
from safetensors.torch import save_file
from spandrel.architectures.Compact import Compact
from spandrel.architectures.ESRGAN import ESRGAN
from spandrel.architectures.RCAN import RCAN
from spandrel.architectures.SPAN import SPAN
from spandrel.architectures.SwinIR import SwinIR

from tests.support.single_files import renamed
from tests.support.zoo import photo, seeded

_ESRGAN = functools.partial(ESRGAN, num_filters=8, num_blocks=1)
_SWIN = {"embed_dim": 12, "depths": [2], "num_heads": [2], "window_size": 8, "mlp_ratio": 2}
NETS = {
    "4x-UltraSharp": _ESRGAN,
    "RealESRGAN_x4plus": _ESRGAN,
    "RealESRGAN_x2plus": functools.partial(_ESRGAN, in_nc=12, shuffle_factor=2),
    "realesr-general-x4v3": functools.partial(Compact, num_feat=8, num_conv=16),
    "2x-grey": functools.partial(Compact, num_in_ch=1, num_out_ch=1, num_feat=8, upscale=2),
    "2x-SPAN": functools.partial(SPAN, num_in_ch=3, num_out_ch=3, feature_channels=8, upscale=2),
    "2x-RCAN": functools.partial(RCAN, scale=2, n_resgroups=1, n_resblocks=1, n_feats=16),
    "2x-SwinIR": functools.partial(SwinIR, upscale=2, upsampler="pixelshuffledirect", **_SWIN),
}
WHOLE_TILES = "2x-RCAN", "2x-SwinIR"  # a smaller picture is padded to a whole tile for them
# From the first ESRGAN's names, which spandrel keeps, to those of BasicSR's RRDBNet.
_BASICSR = {
    r"^model\.0\.": "conv_first.",
    r"^model\.1\.sub\.(\d+)\.RDB(\d)\.conv(\d)\.0": r"body.\1.rdb\2.conv\3",
    r"^model\.1\.sub\.\d+": "conv_body",
    r"^model\.3\.": "conv_up1.",
    r"^model\.6\.": "conv_up2.",
    r"^model\.8\.": "conv_hr.",
    r"^model\.10\.": "conv_last.",
}


@functools.cache
@torch.no_grad()
def net(name):
    with seeded(zlib.crc32(name.encode())):
        return NETS[name]().eval() if name in (*WHOLE_TILES, "2x-SPAN") else vivid(NETS[name]())


@torch.no_grad()
def vivid(made):
    """Fresh weights give nearly one colour, which any tiling would get right."""
    layers = [each for each in made.eval().modules() if isinstance(each, torch.nn.Conv2d)]
    for each in layers:
        torch.nn.init.kaiming_normal_(each.weight, 0.2)
    seen, last = [], layers[-1]
    with last.register_forward_hook(lambda layer, given, result: seen.append(result)):
        made(as_tensor(textured((64, 64)))[:, : 1 if layers[0].in_channels == 1 else 3])
    gain = 0.15 / seen[0].std((0, 2, 3))
    last.weight *= gain[:, None, None, None]
    last.bias.sub_(seen[0].mean((0, 2, 3))).mul_(gain).add_(0.5 * isinstance(made, ESRGAN))
    return made


def write(name, folder):
    tensors = net(name).state_dict()
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / f"{name}.pth"
    if name == "4x-UltraSharp":  # torch's format before 1.6
        torch.save(tensors, file, _use_new_zipfile_serialization=False)
    elif name.startswith("RealESRGAN"):
        torch.save({"params_ema": renamed(tensors, _BASICSR)}, file)
    elif name.startswith("realesr"):
        torch.save({"params": tensors}, file)
    else:
        copies = {key: each.contiguous().clone() for key, each in tensors.items()}
        save_file(copies, file := file.with_suffix(".safetensors"))
    return file


def written(folder, *names):
    return {name: str(write(name, folder)) for name in names or NETS}


def textured(size):
    noise = np.random.default_rng(0).integers(0, 256, (size[1] // 3, size[0] // 3, 3), np.uint8)
    return Image.blend(photo(size), Image.fromarray(noise).resize(size), 0.4)


def as_tensor(image):
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)[None] / 255


@torch.no_grad()
def by_spandrel(file, image):
    """In one piece."""
    described = spandrel.ModelLoader().load_from_file(file).eval()
    pieces = as_tensor(image).contiguous().split(described.input_channels, 1)
    larger = torch.cat([described(each) for each in pieces], 1)[0]
    return Image.fromarray((larger * 255).round().byte().permute(1, 2, 0).numpy())
