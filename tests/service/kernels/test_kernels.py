"""Each C++ kernel equals its PyTorch reference, at any type, vector width and thread count."""

import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support.graphs import error
from warmkiln_service.backends.inductor import toolchain
from warmkiln_service.backends.inductor.native import NativeKernels
from warmkiln_service.backends.inductor.toolchain import BF16, BF16_INSTRUCTIONS, TILES
from warmkiln_service.kernels import ATTENTION, GROUP_NORM, LINEAR, WINOGRAD
from warmkiln_service.kernels.winograd import in_panels
from warmkiln_service.kernels.winograd_forms import FORMS

# The compiler emulates the widths that this CPU lacks, and the kernels the bf16 instructions.
FLAGS = {
    **{f"{lanes} lanes": [f"-DWARMKILN_LANES={lanes}"] for lanes in (4, 8, 16)},
    "bf16, as this CPU builds it": toolchain.kernel_flags("bf16"),
    "bf16 at 16 lanes": [BF16, "-DWARMKILN_LANES=16"],
    "bf16 on tiles": [BF16, TILES, "-DWARMKILN_LANES=16"],
}
BF16_ERROR = 2**-7  # the most that two roundings give
threads = st.sampled_from([1, 2, 5])
convolutions = st.tuples(
    st.integers(1, 3),  # batch
    st.integers(1, 41),  # height
    st.integers(1, 41),  # width
    st.sampled_from([16, 32, 48, 80, 160, 192, 256]),  # channels in
    st.sampled_from([32, 96]),  # channels out
    st.sampled_from(range(len(FORMS))),
)


def randoms(*sizes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(size, generator=generator) if size else None for size in sizes]


@dataclass(frozen=True)
class Library:
    run: NativeKernels
    dtype: torch.dtype

    def __call__(self, kernel, *arguments):
        return self.run(kernel, *self.cast(arguments))

    def cast(self, arguments):
        return [each.to(self.dtype) if torch.is_tensor(each) else each for each in arguments]


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    def compiled(flags, folder):
        run = NativeKernels(toolchain.compile_kernels(folder, *flags, "-O1"))
        return Library(run, torch.bfloat16 if BF16 in flags else torch.float32)

    with ThreadPoolExecutor(2) as compilers:
        folders = [tmp_path_factory.mktemp("kernels") for _ in FLAGS]
        return dict(zip(FLAGS, compilers.map(compiled, FLAGS.values(), folders), strict=True))


@pytest.fixture(scope="module", params=FLAGS)
def native(request, libraries):
    return libraries[request.param]


def assert_equals_reference(native, count, kernel, *arguments):
    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        actual = native(kernel, *arguments)
    finally:
        torch.set_num_threads(usual)
    given = native.cast(arguments)
    if kernel is ATTENTION:  # PyTorch's own rounds at other places, so both are held to fp32
        given = [each.float() if torch.is_tensor(each) else each for each in given]
    tolerance = 2e-5 if native.dtype == torch.float32 else BF16_ERROR
    assert actual.dtype == native.dtype
    assert error(actual.float(), kernel(*given).float()) < tolerance


def convolution(case):
    batch, height, width, inputs, outputs, form = case
    scale = FORMS[form].scale
    result = batch, height * scale, width * scale, outputs
    return randoms((batch, height, width, inputs), (outputs, inputs, 3, 3), (outputs,), result)


@settings(max_examples=50)
@given(convolutions)
def test_the_winograd_reference_is_exactly_a_convolution(case):
    pixels, weight, bias, residual = (tensor.double() for tensor in convolution(case))
    picture = F.interpolate(pixels.permute(0, 3, 1, 2), scale_factor=FORMS[case[-1]].scale)
    expected = F.conv2d(picture, weight, bias, padding=1).permute(0, 2, 3, 1) + residual
    assert error(WINOGRAD(pixels, in_panels(weight), bias, residual, case[-1]), expected) < 1e-9


def test_an_upsampled_tile_needs_one_point_fewer():
    assert [len(form.input) for form in FORMS if form.scale == 2] == [5, 7, 3]


@settings(max_examples=50)
@given(case=convolutions, adds=st.booleans(), count=threads)
def test_winograd(native, case, adds, count):
    pixels, weight, bias, residual = convolution(case)
    assume(not FORMS[case[-1]].paired or (native.dtype == torch.bfloat16 and case[3] % 32 == 0))
    arguments = pixels, in_panels(weight), bias, residual if adds else None, case[-1]
    assert_equals_reference(native, count, WINOGRAD, *arguments)


@settings(max_examples=20)
@given(
    case=convolutions,
    widths=st.lists(st.sampled_from([32, 64, 96]), min_size=1, max_size=5),
    numbers=st.tuples(st.sampled_from([1.0, 0.2, 0.0]), st.sampled_from([1.0, 0.2, -3.0])),
)
def test_winograd_on_pieces_with_a_leaky_relu_and_a_gain(native, case, widths, numbers):
    pixels, weight, bias, residual = convolution((*case[:3], sum(widths), *case[4:]))
    assume(not FORMS[case[-1]].paired or native.dtype == torch.bfloat16)
    first, *rest = (each.contiguous() for each in pixels.split(widths, -1))
    arguments = first, in_panels(weight), bias, residual, case[-1], *numbers, *rest
    assert_equals_reference(native, 2, WINOGRAD, *arguments)


@given(
    tokens=st.integers(1, 40) | st.integers(1, 700),
    inputs=st.sampled_from([16, 48, 80, 336, 1296]),
    outputs=st.sampled_from([16, 48, 112, 320, 560]),
    kind=st.sampled_from(["one", "two", "three", "gated"]),
    extras=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    depth=st.sampled_from([32, 640, 1280]),
    count=threads,
)
def test_linear(native, tokens, inputs, outputs, kind, extras, depth, count):
    (biased, normed, adds), gated = extras, kind == "gated"
    inputs *= 4 // native.dtype.itemsize
    layers = {"two": 2, "three": 3}.get(kind, 1)
    weight = outputs * (1 + gated), inputs
    tensors = randoms(
        (1, tokens, inputs),
        *(at < layers and weight for at in range(3)),
        biased and (weight[0] * layers,),
        *[normed and (inputs,)] * 2,
        adds and (1, tokens, outputs * layers),
    )
    assert_equals_reference(native, count, LINEAR, *tensors, 1e-5, gated, depth)


@given(
    tokens=st.integers(1, 300),
    inputs=st.sampled_from([16, 336, 1296]),
    outputs=st.sampled_from([16, 112]),
    kind=st.sampled_from(["one", "three", "gated"]),
    lanes=st.sampled_from([4, 8, 16]),
)
@settings(max_examples=30)
def test_weights_in_bf16_give_the_same_bits_as_in_fp32(
    libraries, tokens, inputs, outputs, kind, lanes
):
    gated, layers = kind == "gated", 3 if kind == "three" else 1
    given, *weights = randoms((tokens, inputs), *[(outputs * (1 + gated), inputs)] * layers)

    def result(dtype):
        held = [each.bfloat16().to(dtype) for each in weights] + [None] * (3 - layers)
        return libraries[f"{lanes} lanes"].run(LINEAR, given, *held, *[None] * 4, 0.0, gated, 640)

    assert torch.equal(result(torch.bfloat16), result(torch.float32))


@given(
    sizes=st.tuples(st.integers(1, 2), st.integers(1, 300), st.integers(1, 450)),
    heads=st.integers(1, 3),
    size=st.sampled_from([1, 7, 40, 64, 160]),
    start=st.sampled_from([0, 5]),
    sharpness=st.sampled_from([1, 30]),
    count=threads,
)
def test_attention(native, sizes, heads, size, start, sharpness, count):
    (batch, queries, keys), width = sizes, heads * size
    own, shared = randoms((batch, queries, start + width), (batch, keys, start + 2 * width))
    shared[..., start + width :] += 2  # or else a mean of values is near zero, and all error
    arguments = own, shared, shared, start, start, start + width, heads, size
    assert_equals_reference(native, count, ATTENTION, *arguments, sharpness * size**-0.5)


@given(
    sides=st.tuples(st.integers(1, 3), st.integers(2, 30), st.integers(2, 30)),
    grouping=st.sampled_from([(16, 8), (32, 1), (80, 8), (320, 32)]),
    shifted=st.booleans(),
    activated=st.booleans(),
    count=threads,
)
def test_group_norm(native, sides, grouping, shifted, activated, count):
    channels, groups = grouping
    tensors = randoms((*sides, channels), *[(channels,)] * 2, shifted and (sides[0], channels))
    assert_equals_reference(native, count, GROUP_NORM, *tensors, groups, 1e-5, activated)


def test_a_large_mean_costs_group_norm_no_precision(libraries):
    native = libraries["8 lanes"]
    pixels, gain, offset = randoms((1, 64, 64, 32), (32,), (32,))
    pixels, rest = pixels + 1000, (None, 4, 1e-6, True)
    exact = GROUP_NORM(pixels.double(), gain.double(), offset.double(), *rest)
    assert error(native(GROUP_NORM, pixels, gain, offset, *rest), exact) < 2e-4


def calls(pixels):
    tokens, (taps, matrix, vector) = pixels.flatten(1, 2), randoms((32, 32, 3, 3), (32, 32), (32,))
    return [
        (WINOGRAD, pixels, in_panels(taps), vector, None, 0),
        (LINEAR, pixels, matrix, *[None] * 6, 0.0, True, 640),
        (ATTENTION, tokens, tokens, tokens, 0, 0, 0, 2, 16, 0.25),
        (GROUP_NORM, pixels, vector, vector, None, 4, 1e-5, True),
    ]


def test_no_kernel_hides_a_nan(native):
    (pixels,) = randoms((1, 5, 6, 32))
    pixels[0, 2, 3, 4] = float("nan")
    assert [bool(native(*call).isnan().any()) for call in calls(pixels)] == [True] * 4


@pytest.mark.parametrize(
    "spoil",
    [
        torch.Tensor.double,
        lambda t: t[..., :16].contiguous(),
        lambda t: torch.cat([t, t], -1)[..., ::2],
    ],
    ids=["type", "channels", "strides"],
)
def test_every_kernel_refuses_what_it_would_misread(native, spoil):
    for call in calls(randoms((1, 5, 6, 32))[0]):
        kernel, first, *rest = native.cast(call)
        with pytest.raises(ValueError, match="refused its arguments"):
            native.run(kernel, spoil(first), *rest)


@pytest.mark.parametrize("form", [at for at, each in enumerate(FORMS) if each.paired])
def test_a_form_in_bf16_has_under_three_times_the_error_of_rounding(form):
    tensors = [each.bfloat16() for each in convolution((1, 12, 12, 64, 32, form))[:3]]
    pixels, weight, bias = tensors[0], in_panels(tensors[1]), tensors[2]
    exact = WINOGRAD(pixels.float(), weight.float(), bias.float(), None, form)
    rounding = error(exact.bfloat16(), exact)
    assert 1.5 < error(WINOGRAD(pixels, weight, bias, None, form), exact) / rounding < 3


@pytest.mark.skipif(platform.machine() != "x86_64", reason="they are x86's instructions")
def test_any_machine_compiles_the_real_bf16_instructions(tmp_path):
    flags = [flag for each in BF16_INSTRUCTIONS.values() for flag in each]
    library = toolchain.compile_kernels(tmp_path, BF16, *flags, "-march=x86-64-v4", "-O1")
    code = subprocess.check_output(["objdump", "-d", library], text=True)
    assert {"ldtilecfg", "tdpbf16ps", "vcvtne2ps2bf16", "vcvtneps2bf16"} <= set(code.split())
    assert "%tmm6,%tmm4,%tmm0" in code
