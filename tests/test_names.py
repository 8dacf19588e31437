"""A class's name says which one it is, anywhere in its package."""

import ast
from collections import Counter

import pytest

from tests.support.programs import ROOT


@pytest.mark.parametrize("package", ["service", "cache hosting", "clients/python"])
def test_no_two_classes_of_a_package_share_a_name(package):
    paths = [path for folder in package.split() for path in (ROOT / folder).rglob("*.py")]
    modules = [ast.parse(path.read_text()) for path in paths]
    names = [n.name.strip("_") for m in modules for n in m.body if isinstance(n, ast.ClassDef)]
    assert len(names) > 20
    assert [name for name, count in Counter(names).items() if count > 1] == []


def test_each_folder_of_the_services_tests_has_the_name_of_one_in_its_source():
    tests = ROOT / "tests/service"
    folders = {each.parent.relative_to(tests) for each in tests.rglob("test_*.py")}
    assert len(folders) > 20
    assert [
        each for each in folders if not (ROOT / "service/warmkiln_service" / each).is_dir()
    ] == []
