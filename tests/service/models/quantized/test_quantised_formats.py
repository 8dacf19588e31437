"""Each quantised layout reads as its own library reads it, or is refused by name."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from tests.support import bnb_files, comfy_files, quantised_files
from tests.support.comfy_files import as_tensor
from tests.support.zoo import seeded
from warmkiln import FailedPreconditionError
from warmkiln_service.models.architecture import layers_digest
from warmkiln_service.models.formats import tensor_files
from warmkiln_service.models.mapped import Stored, map_safetensors
from warmkiln_service.models.module_copies import filled
from warmkiln_service.models.quantized.descriptors import HEADER_KEY, MAX_BYTES, MAX_HEADER_BYTES
from warmkiln_service.models.quantized.packed_layers import FP8_SCALES, SCALES
from warmkiln_service.models.quantized.packed_tensors import in_gguf_type, joined, pieces
from warmkiln_service.models.quantized.packing import packed
from warmkiln_service.models.weights import Weights

FORMS = *comfy_files.FORMS, *bnb_files.FORMS
INT8 = {"format": "int8_tensorwise"}
CONVROT = INT8 | {"convrot": True, "convrot_groupsize": 256}
DENOISER, ENCODER = "model.diffusion_model.", "text_encoders.qwen3_4b.transformer."


def quantised(form, shape=(160, 512), name="a.weight", **settings):
    """Its rows and its columns differ in size, so that a scale in the wrong place shows."""
    with seeded():
        weight = torch.randn(shape) * (0.2 + torch.rand(shape[0], 1)) * (0.2 + torch.rand(shape[1]))
    writer = comfy_files if form in comfy_files.FORMS else bnb_files
    stored, meant = writer.quantised({name: weight}, form, **settings)
    assert len(stored) > 1
    return stored, meant[name]


def read(stored, layers=None):
    header = {HEADER_KEY: json.dumps({"format_version": "1.0", "layers": layers})} if layers else {}
    return joined({name: Stored.of(each) for name, each in stored.items()}, "the file", header)


def through_a_file(tensors, file):
    save_file(tensors, file)
    return joined(map_safetensors(file, tensor_files.check(file)), file)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def without(tensors, ending):
    return {name: each for name, each in tensors.items() if not name.endswith(ending)}


def packed_block(layer, source, method=None):
    """The layer's weights, in a module where it is `blocks.0.a`."""
    module = nn.ModuleDict({"blocks": nn.ModuleList([nn.ModuleDict({"a": layer})])})
    sources = {"blocks.0.a.weight": source}
    return packed(Weights(module.requires_grad_(False), sources), sources, method)


@pytest.mark.parametrize("form", FORMS)
def test_a_weight_reads_as_it_is_meant_and_any_of_its_rows_can_be_saved(form, tmp_path):
    stored, meant = quantised(form)
    ((name, whole),) = through_a_file(stored, tmp_path / "published").items()
    assert (name, whole.shape, whole.dtype) == ("a.weight", meant.shape, torch.float32)
    assert_same(whole.read(), meant)
    rows = torch.tensor([159, 3, 130, 31, 32])
    cut = {n: each.read().index_select(0, rows) for n, each in pieces("b.weight", whole)}
    ((name, again),) = through_a_file(cut, tmp_path / "converted").items()
    assert (name, again.packed.kind) == ("b.weight", whole.packed.kind)
    assert_same(again.read(), meant[rows])


@pytest.mark.parametrize(
    ("form", "shape"),
    [("nvfp4", (48, 80)), ("mxfp8", (32, 96)), ("nf4-double", (520, 40)), ("bnb-fp4", (6, 96))],
)
def test_scales_that_do_not_fill_their_tiles_or_that_span_rows(form, shape):
    stored, meant = quantised(form, shape)
    assert_same(read(stored)["a.weight"].read(), meant)


@pytest.mark.parametrize("form", ["nf4", "nf4-double"])
def test_bitsandbytes_reads_the_files_of_these_tests_as_they_are_meant(form):
    functional = pytest.importorskip("bitsandbytes").functional
    stored, meant = quantised(form)
    values = stored.pop("a.weight")
    state = functional.QuantState.from_dict(stored, "cpu")
    assert_same(functional.dequantize_4bit(values, state), meant)


@pytest.mark.parametrize("form", FORMS)
def test_a_linear_layer_and_an_embedding_run_packed(form):
    stored, meant = quantised(form)
    source, tokens, ids = (
        read(stored)["a.weight"],
        torch.eye(512)[None],
        torch.tensor([[7, 0, 159]]),
    )
    for layer, given, expected in (
        (nn.Linear(512, 160, bias=False), tokens, F.linear(tokens, meant)),
        (nn.Embedding(160, 512), ids, meant[ids]),
    ):
        weights = packed_block(layer, source)
        tensors = {name: weights.stored(name, "fp32") for name in weights.sources}
        assert_same(filled(weights.meta_module, tensors).blocks[0].a(given), expected)
        size = sum(each.nbytes for each in tensors.values())
        assert size < 1.25 * sum(each.nbytes for each in stored.values())


def test_a_large_layer_is_widened_in_parts():
    stored, meant = quantised("nvfp4", (2320, 512))
    weights = packed_block(nn.Linear(512, 2320, bias=False), read(stored)["a.weight"])
    tensors = {name: weights.stored(name, "bf16") for name in weights.sources}
    result = filled(weights.meta_module, tensors).blocks[0].a(torch.eye(512, dtype=torch.bfloat16))
    torch.testing.assert_close(result, meant.T.bfloat16())


def test_the_group_size_changes_the_weight_and_the_plan():
    stored, meant = quantised("int8-convrot")
    digests = set()
    for descriptor in (CONVROT, INT8, CONVROT | {"convrot_groupsize": 64}):
        source = read(stored | {"a.comfy_quant": as_tensor(descriptor)})["a.weight"]
        assert ((source.read() - meant).norm() > meant.norm() / 2) == (descriptor != CONVROT)
        digests.add(layers_digest(packed_block(nn.Linear(512, 160, False), source).meta_module))
    assert len(digests) == 3


@pytest.mark.parametrize(
    "descriptor",
    [
        INT8 | {"params": {"convrot": True, "convrot_groupsize": 256}},
        CONVROT | {"per_row": True, "orig_dtype": "torch.bfloat16", "orig_shape": [160, 512]},
        without(CONVROT, "format"),
    ],
)
def test_other_spellings_of_convrot(descriptor):
    stored, meant = quantised("int8-convrot")
    assert_same(read(stored | {"a.comfy_quant": as_tensor(descriptor)})["a.weight"].read(), meant)


@pytest.mark.parametrize("form", ["int8-convrot", "w4a4", "w4a8", "w6a8"])
def test_a_padded_descriptor_with_no_sizes_has_comfyuis_defaults(form):
    stored, meant = quantised(form)
    descriptor = as_tensor(without(comfy_files.FORMS[form].descriptor, "size"))
    stored["a.comfy_quant"] = F.pad(descriptor, (0, 9))
    assert_same(read(stored)["a.weight"].read(), meant)


@pytest.mark.parametrize(
    ("in_header", "in_file"),
    [("", ""), ("", DENOISER), (DENOISER, ""), ("", ENCODER), (ENCODER, ""), (ENCODER, ENCODER)],
)
def test_a_header_may_name_its_layers_with_or_without_their_part(in_header, in_file):
    stored, meant = quantised("int8-convrot", name=f"{in_file}a.weight")
    layers = {f"{in_header}a": CONVROT, "cut_out": CONVROT}
    (found,) = read(without(stored, "comfy_quant"), layers).values()
    assert_same(found.read(), meant)


def test_a_bare_name_in_a_header_is_the_denoisers():
    own, meant = quantised("nvfp4", name=f"{DENOISER}a.weight")
    other, plain = quantised("int8", name=f"{ENCODER}a.weight")
    found = read(without(own | other, "comfy_quant"), {"a": "nvfp4"})
    assert_same([each.read() for each in found.values()], [meant, plain])


@pytest.mark.parametrize("form", ["comfy-fp8", "int8-convrot", "mxfp8"])
@pytest.mark.parametrize("is_marked", [False, True])
def test_a_layer_marked_for_full_precision_is_not_multiplied_in_fp8(form, is_marked, tmp_path):
    stored, meant = quantised(form, full_precision_matrix_mult=is_marked)
    saved = {name: each.read() for name, each in pieces("a.weight", read(stored)["a.weight"])}
    source = through_a_file(saved, tmp_path / "converted")["a.weight"]
    weights = packed_block(nn.Linear(512, 160, bias=False), source, "fp8")
    (packing,) = weights.packings.values()
    assert (packing.full_precision, packing.scales == FP8_SCALES) == (is_marked, not is_marked)
    tensors = {name: weights.stored(name, "fp32") for name in weights.sources}
    widened = filled(weights.meta_module, tensors).blocks[0].a.widened()
    assert (widened - meant).norm() < (1e-5 if is_marked else 0.04) * meant.norm()


@pytest.mark.parametrize(("length", "scales"), [(0, FP8_SCALES), (2, SCALES)])
def test_the_older_marker_asks_for_full_precision_by_its_length(length, scales):
    stored = {f"{DENOISER}scaled_fp8": torch.zeros(length, dtype=torch.float8_e4m3fn)}
    for start in (DENOISER, ENCODER):
        stored[f"{start}a.weight"] = torch.ones(16, 16, dtype=torch.float8_e4m3fn)
        stored |= {f"{start}a.scale_{each}": torch.ones(()) for each in ("weight", "input")}
    made = (packed_block(nn.Linear(16, 16, False), each, "fp8") for each in read(stored).values())
    assert [each.packings["blocks.0.a"].scales for each in made] == [scales, FP8_SCALES]


def test_the_conversions_of_the_last_release_keep_their_names():
    with seeded():
        blocks = torch.from_numpy(quantised_files.in_gguf(torch.randn(2, 256), "Q4_K"))
    stored = {"a.weight.Q4_K": blocks, "b.weight": torch.ones(2, 4, dtype=torch.float8_e5m2)}
    stored["b.weight_scale"] = torch.tensor([[2.0], [3.0]])
    found = read(stored)
    assert_same(found["a.weight"].read(), in_gguf_type("Q4_K", Stored.of(blocks)).read())
    assert found["b.weight"].read().tolist() == [[2] * 4, [3] * 4]
    assert {n for name, each in found.items() for n, _ in pieces(name, each)} == stored.keys()


def test_a_vector_in_ggufs_blocks_is_saved_wide():
    blocks = torch.from_numpy(quantised_files.in_gguf(torch.ones(64), "Q8_0"))
    ((name, piece),) = pieces("norm.weight", in_gguf_type("Q8_0", Stored.of(blocks)))
    assert (name, piece.read().shape) == ("norm.weight", (64,))


def described(descriptor):
    return {"a.comfy_quant": as_tensor(descriptor)}


def beside(*endings):
    return {f"a.{each}": torch.ones(2) for each in endings}


def nf4_state(**changes):
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": [160, 512]}
    return {"a.weight.quant_state.bitsandbytes__nf4": as_tensor(state | changes)}


def refusal_of(stored, metadata=None):
    def unread():
        raise AssertionError("more than a descriptor was read")

    found = {name: Stored.of(each) for name, each in stored.items() if each is not None}
    found |= {n: replace(t, read=unread) for n, t in found.items() if "quant" not in n}
    with pytest.raises(FailedPreconditionError, match=r"^the file .*: use this model's") as caught:
        joined(found, "the file", metadata)
    return str(caught.value)


GROUPED = {"format": "asym_w4a8_int8", "convrot_groupsize": 256}
BAD_LAYERS = [
    ("int8", beside("qweight", "wscales"), "Nunchaku's SVDQuant"),
    ("int8", beside("qweight", "qzeros", "scales"), "GPTQ or AWQ"),
    ("int8", beside("weight._data", "weight._scale"), "quanto"),
    ("int8", beside("_weight_qdata"), "torchao"),
    ("int8", beside("SCB"), "bitsandbytes' int8"),
    ("nvfp4", beside("pre_quant_scale"), "AWQ"),
    ("int8", beside("scale") | {"a.weight_scale": None, "a.comfy_quant": None}, "SDNQ"),
    ("int8", {"a.weight_scale": None}, "int8 [160, 512] with no 'weight_scale'"),
    ("int8", {"a.weight_scale": None, "a.comfy_quant": None}, "with no 'weight_scale'"),
    ("int8", {"a.weight_scale": torch.ones(1, 160)}, "'weight_scale' of float32 [1, 160]"),
    ("comfy-fp8", {"a.weight_scale": torch.ones(2, 4)}, "'weight_scale' of float32 [2, 4]"),
    ("int8-by-row", {"a.comfy_quant": None}, "whether it has ConvRot"),
    ("int8", described(CONVROT | {"convrot_groupsize": 0}), "'convrot_groupsize' of 0"),
    ("int8", described(INT8 | {"convrot_groupsize": 256}), "and no 'convrot'"),
    ("int8", described(CONVROT | {"convrot_groupsize": 128}), "128, not a power of 4"),
    ("int8", described(CONVROT | {"convrot_groupsize": 1024}), "do not fill its rows"),
    ("int8", described(CONVROT | {"convrot": "false"}), "'convrot' that is not of type bool"),
    ("int8", described(CONVROT | {"params": {"convrot": False}}), "two values for 'convrot'"),
    ("int8", described(INT8 | {"zero_point": 3}), "the setting 'zero_point'"),
    ("int8", described(INT8 | {"group_size": 64}), "'group_size' of 64"),
    ("int8", described({"format": "svdquant_w4a4"}), "the format 'svdquant_w4a4'"),
    ("int8", described({"format": "nvfp4"}), "though its descriptor says 'nvfp4'"),
    ("int8", described([]), "not a JSON object"),
    ("int8", described({"format": "x" * MAX_BYTES}), f"at most {MAX_BYTES} bytes"),
    ("int8", {"a.weight": torch.ones(160, 512)}, "is float32 [160, 512], though"),
    ("int8", {"a.weight": torch.ones(160, 512), "a.comfy_quant": None}, "'a.weight_scale'"),
    ("int8", {"b.comfy_quant": as_tensor(INT8)}, "'b.comfy_quant', which belongs to no weight"),
    ("comfy-fp8", described(CONVROT | {"format": "float8_e4m3fn"}), "e4m3fn with ConvRot"),
    ("nvfp4", {"a.comfy_quant": None}, "NVFP4 with no descriptor"),
    ("nvfp4", {"a.weight_scale_2": None}, "no 'weight_scale_2'"),
    ("nvfp4", {"a.weight_scale": torch.ones(160, 32).byte()}, "[256, 32] belongs"),
    ("nvfp4", described({"format": "nvfp4", "orig_shape": [150, 512]}), "padded"),
    ("w4a4", described({"format": "convrot_w4a4", "convrot": False}), "without ConvRot"),
    ("w4a8", described(GROUPED | {"group_size": 0}), "'group_size' of 0"),
    ("w4a8", described({"format": "w6a8_int8"}), "do not have 6 bits"),
    ("w4a8", described(GROUPED | {"group_size": 32}), "do not have 4 bits"),
    ("w4a8", beside("weight_correction"), "'weight_correction'"),
    ("nf4", nf4_state(shape=[160, 256]), "its 'shape' is another"),
    ("nf4", nf4_state(blocksize=128), "'weight.absmax' of float32 [1280]"),
    ("nf4", nf4_state(blocksize=0), "'blocksize'"),
    ("nf4", nf4_state(nested_offset=1.0), "the setting 'nested_offset'"),
    ("nf4", dict.fromkeys(nf4_state()), "uint8 [40960, 1], quantised in a way that no descriptor"),
    ("int8", {"b.weight.nvfp4": torch.ones(2, 8).byte()}, "its blocks or scales do not fit"),
]


@pytest.mark.parametrize(
    ("form", "changes", "expected"), BAD_LAYERS, ids=[e[2] for e in BAD_LAYERS]
)
def test_a_layer_that_cannot_be_used_is_refused_unread(form, changes, expected):
    assert expected in refusal_of(quantised(form)[0] | changes)


BAD_HEADERS = {
    "not a JSON object": "{",
    f"at most {MAX_HEADER_BYTES} bytes": " " * (MAX_HEADER_BYTES + 1),
    "version '2.0'": json.dumps({"format_version": "2.0", "layers": {}}),
    "the setting 'rotation'": json.dumps({"rotation": 1, "layers": {}}),
    "does not list its layers": json.dumps({"layers": ["a"]}),
    "the format 'int3'": json.dumps({"layers": {f"{ENCODER}a": "int3"}}),
    "'b', a layer that the file lacks": json.dumps({"layers": {"b": CONVROT}}),
    "'a', a layer of more than one part": json.dumps({"layers": {"a": CONVROT}}),
}


@pytest.mark.parametrize("expected", BAD_HEADERS)
def test_a_header_that_cannot_be_used_is_refused(expected):
    stored = quantised("int8", name=f"{ENCODER}a.weight")[0]
    stored |= quantised("int8", name="text_encoders.t5xxl.transformer.a.weight")[0]
    header = {HEADER_KEY: BAD_HEADERS[expected]}
    assert expected in refusal_of(without(stored, "comfy_quant"), header)
