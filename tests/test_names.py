"""A class's name says which one it is, anywhere in its package."""

import ast
from collections import Counter

import pytest

from tests.support.programs import ROOT


@pytest.mark.parametrize("package", ["service", "cache", "hosting", "clients/python"])
def test_no_two_classes_of_a_package_share_a_name(package):
    modules = [ast.parse(path.read_text()) for path in (ROOT / package).rglob("*.py")]
    names = [n.name.strip("_") for m in modules for n in m.body if isinstance(n, ast.ClassDef)]
    assert len(names) > 20
    assert [name for name, count in Counter(names).items() if count > 1] == []
