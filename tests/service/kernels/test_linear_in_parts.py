"""The int8 kernels on each instruction set, and Strassen's products in int16 and in fp32."""

import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.graphs import error
from tests.support.marks import slow_but
from warmkiln_service.backends.inductor import toolchain
from warmkiln_service.backends.inductor.native import NativeKernels
from warmkiln_service.backends.inductor.toolchain import BF16, INT8, INT8_TILES, VNNI
from warmkiln_service.kernels import INT8_LINEAR, ROUNDED_GATE, ROUNDED_TOKENS, STRASSEN
from warmkiln_service.kernels.int8.rounding import Activation, Norm, apart, with_scales
from warmkiln_service.models.quantized.int8 import rounded_weight

# Where this CPU lacks an instruction, plain C++ stands in for it.
FLAGS = {
    "as this CPU builds it": [*toolchain.int8_flags(), toolchain.STRASSEN],
    "AVX2": [INT8, "-DWARMKILN_LANES=8"],
    "AVX-512": [INT8, "-DWARMKILN_LANES=16", toolchain.STRASSEN],
    "VNNI at 256 bits": [INT8, VNNI, "-DWARMKILN_LANES=8"],
    "VNNI at 512 bits": [INT8, VNNI, "-DWARMKILN_LANES=16"],
    "AMX": [INT8, INT8_TILES, "-DWARMKILN_LANES=16"],
    "4 lanes": [INT8, "-DWARMKILN_LANES=4"],
    "bf16": [*toolchain.int8_flags(), *toolchain.kernel_flags("bf16")],
}
IN_FP32 = [name for name, flags in FLAGS.items() if BF16 not in flags]
WITH_STRASSEN = [name for name, flags in FLAGS.items() if toolchain.STRASSEN in flags]
HALVED = [(130, 1024, 1040), (257, 2048, 2064)]  # tokens, inputs and outputs: once, and twice
PLAIN = None, None, Norm.NONE, 0.0
threads = st.sampled_from([1, 2, 5])


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    def compiled(flags, folder):
        only = "strassen.cpp", "product.cpp", "rounding.cpp"
        return NativeKernels(toolchain.compile_kernels(folder, *flags, "-O1", only=only))

    with ThreadPoolExecutor(2) as compilers:
        folders = [tmp_path_factory.mktemp("kernels") for _ in FLAGS]
        return dict(zip(FLAGS, compilers.map(compiled, FLAGS.values(), folders), strict=True))


def on_threads(count, run):
    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return run()
    finally:
        torch.set_num_threads(usual)


def noise(*size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def codes(*size, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-128, 128, size, generator=generator, dtype=torch.int8)


def sums(native, tokens, weight):
    rounded = with_scales(tokens, torch.ones(len(tokens), 1))
    return native(INT8_LINEAR, rounded, weight, torch.ones(len(weight), 1), None, None, None, False)


@pytest.mark.parametrize("name", IN_FP32)
@settings(max_examples=25)
@given(
    tokens=st.integers(1, 40) | st.integers(1, 420),
    inputs=st.sampled_from([16, 48, 64, 336, 3104]),
    outputs=st.sampled_from([16, 48, 112, 208]),
    seed=st.integers(0, 99),
    count=threads,
)
def test_sums_equal_integer_arithmetic(libraries, name, tokens, inputs, outputs, seed, count):
    left, right = codes(tokens, inputs, seed=seed), codes(outputs, inputs, seed=seed + 100)
    expected = left.long() @ right.long().T
    assert expected.abs().max() < 2**24  # so fp32 holds each as it is
    assert torch.equal(
        on_threads(count, partial(sums, libraries[name], left, right)).long(), expected
    )


@pytest.mark.parametrize("name", ["AVX2", "AVX-512"])
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), HALVED)
@pytest.mark.parametrize("are_extreme", [False, True])
def test_strassens_sums_are_exact_too(libraries, name, tokens, inputs, outputs, are_extreme):
    left, right = codes(tokens, inputs, seed=1), codes(outputs, inputs, seed=2)
    if are_extreme:
        left, right = (torch.where(each < 0, -128, 127).to(torch.int8) for each in (left, right))
    expected = left.double() @ right.double().T
    assert torch.equal(sums(libraries[name], left, right).double(), expected)


@pytest.mark.parametrize("name", IN_FP32)
def test_the_largest_sums_neither_saturate_nor_overflow(libraries, name):
    levels = torch.tensor([-128, -127, 0, 127] * 4, dtype=torch.int8)
    matrix = levels[:, None].repeat(1, 2**16)
    expected = levels.long()[:, None] * levels.long() * 2**16
    assert torch.equal(sums(libraries[name], matrix, matrix).long(), expected)
    wider = torch.cat([matrix, matrix[:, :16]], 1)
    with pytest.raises(ValueError, match="refused its arguments"):
        sums(libraries[name], wider, wider)


def assert_rounds_as_its_reference(native, name, kernel, *arguments):
    (found, scales), (expected, steps) = map(
        apart, (native(kernel, *arguments), kernel(*arguments))
    )
    assert torch.allclose(scales, steps, rtol=1e-5), name
    # A value that lies at a tie may go either way.
    assert (found.int() - expected).abs().max() <= 1
    assert (found != expected).sum() <= 2 + found.numel() // 1000


@pytest.mark.parametrize("name", ["as this CPU builds it", "AVX-512", "4 lanes", "bf16"])
@settings(max_examples=40)
@given(
    sides=st.tuples(st.integers(1, 3), st.integers(1, 9)),
    group=st.sampled_from([4, 16, 64, 256, 1024]),
    groups=st.sampled_from([4, 12]),
    norm=st.sampled_from(Norm),
    activation=st.sampled_from(Activation),
    extras=st.tuples(st.booleans(), st.booleans()),
)
def test_tokens_are_rounded_with_their_norm_or_gate(
    libraries, name, sides, group, groups, norm, activation, extras
):
    check = partial(assert_rounds_as_its_reference, libraries[name], name)
    dtype, width = torch.float32 if name in IN_FP32 else torch.bfloat16, group * groups
    tokens = (noise(*sides, width) + 0.5).to(dtype)
    rows = noise(sides[0], 1, width, seed=1), noise(width, seed=2)
    gain, offset = (row if has else None for row, has in zip(rows, extras, strict=True))
    check(ROUNDED_TOKENS, tokens, gain, offset, norm, 1e-6, group)
    both = noise(*sides, 2 * width + 5, seed=3).to(dtype)
    leading, values = tokens if extras[0] else None, both if extras[1] else None
    check(ROUNDED_GATE, leading, both, values, width + 5, 3, width, activation, group)


def layer(native, tokens, weight, bias=None, gate=None, residual=None):
    rounded = native(ROUNDED_TOKENS, tokens, *PLAIN, 256)
    is_narrow = tokens.dtype == torch.bfloat16
    return native(INT8_LINEAR, rounded, *rounded_weight(weight), bias, gate, residual, is_narrow)


@pytest.mark.parametrize("name", FLAGS)
def test_a_layer_equals_comfy_kitchens(libraries, name):
    from comfy_kitchen.backends.eager import quantization as theirs

    dtype = torch.float32 if name in IN_FP32 else torch.bfloat16
    tokens, bias, residual = (
        each.to(dtype) for each in (noise(2, 37, 512), noise(48), noise(2, 37, 48, seed=1))
    )
    weight, gate = noise(48, 512, seed=2), noise(48, seed=3)
    held = theirs.quantize_int8_convrot_weight(weight, 256)
    assert (rounded_weight(weight)[0] != held[0]).sum() <= 2
    expected = theirs.int8_linear(
        *(tokens.float(), *held, bias, torch.float32),
        convrot=True,
        residual=residual.float(),
        residual_scale=gate,
    )
    exact = residual + gate * (tokens.float() @ weight.T + bias)
    found = layer(libraries[name], tokens, weight, bias, gate, residual).float()
    assert error(expected, exact) > 5e-3
    assert error(found, expected) < (2e-4 if name in IN_FP32 else 2**-8)


@pytest.mark.parametrize("name", IN_FP32)
def test_zeros_outliers_and_nans_stay_in_their_own_tokens(libraries, name):
    usual, weight, bias = noise(20, 256), noise(32, 256, seed=1), noise(32, seed=2)
    tokens = usual.clone()
    tokens[0], tokens[1, 7], tokens[2, 9], tokens[3, 200] = 0, 1e30, torch.nan, torch.inf
    found = layer(libraries[name], tokens, weight, bias)
    assert torch.equal(found[0], bias)
    assert error(found[1].double(), 1e30 * weight[:, 7].double()) < 0.02
    assert not found[2:4].isfinite().any()
    assert torch.equal(found[4:], layer(libraries[name], usual, weight, bias)[4:])


@pytest.mark.parametrize("name", WITH_STRASSEN)
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 16, 16), (199, 784, 208), *HALVED])
def test_strassen_in_fp32_is_right_for_each_token(libraries, name, tokens, inputs, outputs):
    """Their sizes are far apart, and they are added to each other on the way."""
    run = partial(libraries[name], STRASSEN)
    given = noise(tokens, inputs) * torch.logspace(-20, 20, tokens)[:, None]
    weight = noise(outputs, inputs, seed=1).bfloat16()
    expected, found = given.double() @ weight.double().T, run(given, weight, None, None, None)
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-5
    assert torch.equal(found, run(given, weight.float(), None, None, None))


@pytest.mark.parametrize("name", WITH_STRASSEN)
def test_strassen_in_fp32_keeps_a_nan_from_other_images(libraries, name):
    tokens, weight = noise(2, 65, 1024), noise(1024, 1024, seed=1)
    tokens[0, 3, 5], tokens[0, 4, 5], tokens[0, 5] = torch.nan, torch.inf, 0
    given = tokens, weight, noise(1024), noise(2, 1, 1024, seed=2), noise(2, 65, 1024, seed=3)
    found, expected = libraries[name](STRASSEN, *given), STRASSEN(*given)
    assert torch.equal(found.isfinite(), expected.isfinite())
    assert error(found[1], expected[1]) < 1e-5
    assert torch.allclose(found[0, 5], expected[0, 5], atol=1e-6)


def test_each_kernel_refuses_what_it_would_misread(libraries):
    native, tokens = libraries["as this CPU builds it"], noise(6, 64)
    rounded, (weight, scales) = ROUNDED_TOKENS(tokens, *PLAIN, 64), rounded_weight(noise(32, 64))
    calls = [
        (ROUNDED_TOKENS, tokens, *PLAIN, 32),
        (ROUNDED_TOKENS, tokens, *PLAIN, 256),
        (ROUNDED_TOKENS, tokens, noise(4, 64), None, Norm.RMS, 1e-6, 64),
        (ROUNDED_GATE, None, tokens, None, 16, 0, 64, Activation.SILU, 64),
        (ROUNDED_GATE, None, tokens, noise(5, 64), 0, 0, 64, Activation.SILU, 64),
        (INT8_LINEAR, rounded[:, 16:].contiguous(), weight, scales, None, None, None, False),
        (INT8_LINEAR, rounded, weight.float(), scales, None, None, None, False),
        (INT8_LINEAR, rounded, weight, scales[1:], None, None, None, False),
        (INT8_LINEAR, rounded, weight, scales, None, None, None, True),
        (STRASSEN, tokens, noise(32, 48), None, None, None),
        (STRASSEN, tokens, noise(32, 64), None, None, noise(5, 32)),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="refused its arguments"):
            native(*call)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="they are x86's instructions")
@pytest.mark.parametrize(
    ("extension", "wanted"),
    slow_but(
        [
            ("amx_int8", "tdpbssd %tmm6,%tmm4,%tmm0"),
            ("avx512_vnni", "vpdpbusd %zmm"),
            ("avx_vnni", "{vex} vpdpbusd %ymm"),
            ("none", "vpmaddwd %zmm"),
        ],
        "amx_int8",
    ),
)
def test_any_machine_compiles_the_real_instructions(tmp_path, extension, wanted):
    level, flags = toolchain.INT8_INSTRUCTIONS.get(extension, ("x86-64-v4", ()))
    given = INT8, *flags, f"-march={level}", "-O1"
    library = toolchain.compile_kernels(tmp_path, *given, only=["product.cpp"])
    code = subprocess.check_output(["objdump", "-d", library], text=True)
    assert wanted in " ".join(code.split())


@pytest.mark.parametrize(
    ("level", "present", "flags"),
    [
        ("x86-64-v3", [], []),
        ("x86-64-v3", ["avx_vnni"], [VNNI, "-mavxvnni"]),
        ("x86-64-v3", ["avx512_vnni", "amx_int8"], []),  # torch is told to keep to AVX2
        ("x86-64-v4", ["avx_vnni", "avx512_vnni"], [VNNI, "-mavx512vnni"]),
        ("x86-64-v4", ["avx512_vnni", "amx_int8"], [INT8_TILES, "-mamx-tile", "-mamx-int8"]),
    ],
)
def test_a_cpu_gets_its_best_instruction(monkeypatch, level, present, flags):
    monkeypatch.setattr(toolchain, "target", lambda: level)
    monkeypatch.setattr(toolchain, "extensions", lambda: present)
    assert toolchain.int8_flags() == [INT8, *flags]
