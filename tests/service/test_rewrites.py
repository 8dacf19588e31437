"""Each rewrite equals the layer that it replaces, and the C++ kernel equals its PyTorch twin."""

import copy

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.upsampling import Upsample2D
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from warmkiln_service.rewrites.winograd_forms import FORMS, UPSAMPLING_TILE

from tests.support.kernels import Kernels
from warmkiln_service.rewrites import LAYOUTS, rewrite_layers
from warmkiln_service.rewrites.upsampler import FusedUpsampler
from warmkiln_service.rewrites.winograd import WinogradConv, in_panels, winograd_conv

cases = st.tuples(
    st.integers(1, 3),  # batch
    st.integers(1, 41),  # height
    st.integers(1, 41),  # width
    st.sampled_from([16, 48, 80, 192]),  # channels in
    st.sampled_from([32, 96]),  # channels out
    st.sampled_from(range(len(FORMS))),
)


def error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm()).item()


def example(case):
    batch, height, width, channels, out_channels, _ = case
    generator = torch.Generator().manual_seed(0)
    sizes = (batch, height, width, channels), (out_channels, channels, 3, 3), (out_channels,)
    return [torch.randn(size, generator=generator) for size in sizes]


@given(cases)
def test_the_twin_is_exactly_a_convolution(case):
    pixels, weight, bias = (tensor.double() for tensor in example(case))
    picture = F.interpolate(pixels.permute(0, 3, 1, 2), scale_factor=FORMS[case[-1]].scale)
    expected = F.conv2d(picture, weight, bias, padding=1).permute(0, 2, 3, 1)
    assert error(winograd_conv(pixels, in_panels(weight), bias, case[-1]), expected) < 1e-9


def test_the_upsampler_needs_25_multiplications_for_a_tile():
    assert len(UPSAMPLING_TILE.input) ** 2 == 25


# The compiler emulates the widths that this CPU lacks, so every machine tests them all.
@pytest.fixture(scope="module", params=[4, 8, 16], ids="{} lanes".format)
def kernels(request, tmp_path_factory):
    return Kernels(tmp_path_factory.mktemp("kernels"), f"-DWARMKILN_LANES={request.param}", "-O1")


@given(case=cases, threads=st.sampled_from([1, 2, 5]))
def test_the_kernel_equals_its_twin(kernels, case, threads):
    pixels, weight, bias = example(case)
    arguments, usual = (pixels, in_panels(weight), bias, case[-1]), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        actual = kernels.call("winograd_conv", *arguments)
    finally:
        torch.set_num_threads(usual)
    assert error(actual, winograd_conv(*arguments)) < 2e-5


def test_the_kernel_refuses_what_it_would_misread(kernels):
    pixels, weight, bias = example((1, 5, 6, 16, 32, 0))
    panels = in_panels(weight)
    assert kernels.call("winograd_conv", pixels.transpose(1, 2), panels, bias, 0) is None
    assert kernels.call("winograd_conv", pixels.repeat(1, 1, 1, 2), panels, bias, 0) is None
    assert kernels.call("winograd_conv", pixels, panels, bias, len(FORMS)) is None


class ToSize(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.up, self.size = Upsample2D(32, use_conv=True), size

    def forward(self, picture):
        return self.up(picture, self.size)


@pytest.mark.parametrize(
    ("layer", "becomes"),
    [
        (nn.Conv2d(32, 64, 3, padding=1), {WinogradConv}),
        (ToSize(None), {FusedUpsampler, WinogradConv}),
        (ToSize((10, 12)), {FusedUpsampler, WinogradConv}),
        (ToSize((9, 12)), {WinogradConv}),
        (nn.Conv2d(32, 64, 1), set()),
        (nn.Conv2d(32, 3, 3, padding=1), set()),
        (nn.Conv2d(32, 64, 3), set()),
        (nn.Conv2d(32, 64, 3, padding=1, stride=2), set()),
        (nn.Conv2d(32, 64, 3, padding=1, dilation=2), set()),
        (nn.Conv2d(32, 64, 3, padding=1, groups=2), set()),
        (nn.Conv2d(32, 64, 3, padding=1, bias=False), set()),
        (nn.Conv2d(32, 64, 3, padding=1, padding_mode="circular"), set()),
    ],
)
@torch.no_grad()
def test_a_layer_is_rewritten_only_if_it_suits_and_keeps_its_result(layer, becomes):
    original = nn.Sequential(layer)
    picture = torch.randn(2, 32, 5, 6, generator=torch.Generator().manual_seed(0))
    rewritten = copy.deepcopy(original).to("meta")
    layouts = rewrite_layers(rewritten, lambda: rewritten(picture.to("meta")))
    assert {type(each) for each in rewritten.modules()} & {WinogradConv, FusedUpsampler} == becomes
    weights = {
        name: LAYOUTS[layouts[name]](tensor) if name in layouts else tensor
        for name, tensor in original.state_dict().items()
    }
    actual = torch.func.functional_call(rewritten, weights, picture, strict=True)
    assert error(actual, original(picture)) < 2e-5
