"""An upgrade rebuilds the plans whose code has changed, and no others."""

import shutil
import sys
from pathlib import Path

import pytest

import warmkiln_service
from warmkiln_service.backends import BACKENDS
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.engines.keys.code_digests import PlanCode
from warmkiln_service.rewrites import REWRITES, enabled

SOURCE = Path(warmkiln_service.__file__).parent
PLANS = {
    "cpu": ("inductor", Recipe()),
    "int8": ("inductor", Recipe(quantization="int8_dynamic")),
    "int8 weights": ("inductor", Recipe(quantization="int8_weights")),
    "gpu": ("inductor", Recipe("fp16", target="gpu")),
    "blocks": ("inductor", Recipe("bf16", quantization="fp8", target="gpu", for_profile=True)),
    "script": ("inductor", Recipe("fp16", target="gpu")),
    "onnx": ("onnx", Recipe(target="onnx")),
    "torch-compile": ("torch-compile", Recipe(target="other")),
    **{name: (name, Recipe(target="onnx")) for name in ("openvino", "onnxruntime", "tensorrt")},
}


def keys(root):
    code = PlanCode(root)
    return {
        name: (
            code.of_backend(backend),
            code.of_rewrites(enabled(recipe)),
            name == "blocks" and code.of_blocks(),
            name == "script" and code.of_calls(),
        )
        for name, (backend, recipe) in PLANS.items()
    }


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    ignore = shutil.ignore_patterns("__pycache__", "demo")
    return shutil.copytree(SOURCE, tmp_path_factory.mktemp("code") / "copy", ignore=ignore)


@pytest.fixture(scope="module")
def rebuilt_by(copy):
    before = keys(SOURCE)

    def after(edits):
        try:
            for file, edit in edits.items():
                (copy / file).write_text(changed := edit((SOURCE / file).read_text()))
                assert changed != (SOURCE / file).read_text()
            return {name for name, key in keys(copy).items() if key != before[name]}
        finally:
            for file in edits:
                shutil.copy(SOURCE / file, copy / file)

    return after


def more_code(text):
    return text + "\nchanged = 1;\n"


def files_in(*folders):
    found = (each for folder in folders for each in (SOURCE / folder).rglob("*"))
    return [str(each.relative_to(SOURCE)) for each in found if each.suffix in (".py", ".cpp", ".h")]


def test_code_that_differs_only_in_its_structure_has_another_digest(tmp_path):
    texts = [
        *("f(a, g(b))", "f(g(a), b)", "f(g(a, b))", "f(a)(b)", "f(a, b)", "f(a, *b)", "f(a, b=a)"),
        *("x[1:]", "x[:1]", "x[::1]", "x = 0", "x = False", "x = None", "x = ''", "x = 0.0"),
        *("if a:\n b()\nc()", "if a:\n b()\n c()", "if a:\n b()\nelse:\n c()"),
        *("{**a, b: c}", "{b: c, **a}", "global a, b", "global b, a"),
    ]
    (file := tmp_path / "backends/own.py").parent.mkdir()
    digests = set()
    for text in texts:
        file.write_text(text)
        digests.add(PlanCode(tmp_path)._digest(["backends/own.py"]))
    assert len(digests) == len(texts)


def test_comments_docstrings_and_blank_lines_rebuild_nothing(rebuilt_by):
    def python(text):
        return "# a note\n" + text.replace('"""', '"""Reworded. ', 1).replace(
            "\n\ndef", "\n\n\ndef"
        )

    def cpp(text):
        return '/* a "note"\n */\n' + text.replace("// ", "// It's reworded. ") + "\n// more\n"

    files = files_in("backends", "rewrites", "kernels", "pipeline/components")
    assert rebuilt_by({each: python if each.endswith(".py") else cpp for each in files}) == set()


@pytest.mark.parametrize(
    ("file", "plans"),
    [
        ("rewrites/linear.py", {"cpu", "int8", "int8 weights"}),
        ("rewrites/int8.py", {"int8"}),
        ("rewrites/int8_weights.py", {"int8 weights"}),
        ("rewrites/gpu/group_norm.py", {"gpu", "script"}),
        ("rewrites/fp8.py", {"blocks"}),
        ("rewrites/tidy.py", set(PLANS)),
        ("backends/tensorrt/builder.py", {"tensorrt"}),
        (
            "backends/inductor/compiler.py",
            {"cpu", "int8", "int8 weights", "gpu", "blocks", "script"},
        ),
        ("backends/onnx/export.py", {"onnx", "openvino", "onnxruntime", "tensorrt"}),
        ("backends/blocks/forms.py", {"blocks", "script"}),
        ("backends/calls/tracing.py", {"script"}),
        ("kernels/vectors.h", {"cpu", "int8", "int8 weights"}),
        ("pipeline/components/unets.py", set(PLANS)),
        ("serving/generation/generator.py", set()),
    ],
)
def test_a_change_of_code_rebuilds_the_plans_that_use_it(rebuilt_by, file, plans):
    assert rebuilt_by({file: more_code}) == plans


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("kernels/vectors.h", "1.44269504f", "1.44269505f"),
        ("kernels/linear.cpp", '"tensors.h"', '"tensors.h//"'),
        ("rewrites/linear.py", "0.0, False, _DEPTHS", "0, False, _DEPTHS"),
        ("rewrites/linear.py", "None, None, None, 0.0", "None, None, [], 0.0"),
    ],
)
def test_the_smallest_change_is_a_miss(rebuilt_by, file, old, new):
    assert "cpu" in rebuilt_by({file: lambda text: text.replace(old, new)})


def test_every_file_of_a_compiler_is_in_some_key(rebuilt_by):
    has_no_code = {"backends/__init__.py", "rewrites/gpu/__init__.py"}
    for file in set(files_in("backends", "rewrites", "kernels")) - has_no_code:
        rebuilt = rebuilt_by({file: more_code})
        assert rebuilt, file
        assert "cpu" in rebuilt or not file.startswith("kernels/"), file


def test_each_rewrite_is_in_the_key_of_each_plan_that_has_it(rebuilt_by):
    for rewrite in REWRITES:
        module = sys.modules[rewrite.find.__module__]
        assert any(each is rewrite for each in vars(module).values())
        users = {name for name, (_, recipe) in PLANS.items() if rewrite in enabled(recipe)}
        assert users and users <= rebuilt_by({Path(module.__file__).relative_to(SOURCE): more_code})
    assert BACKENDS.keys() <= {backend for backend, _ in PLANS.values()}
