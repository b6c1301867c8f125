"""The rules that keep `make check` free of the lab, and test modules free of each other."""

import re

import pytest

from checkout import CHECKOUT
from rig import Lab


def test_a_lab_does_not_start_outside_its_folder(tmp_path):
    with pytest.raises(AssertionError, match="move it to tests/lab"), Lab(tmp_path):
        pass


def test_a_test_is_marked_with_its_folder(request):
    assert [mark.name for mark in request.node.iter_markers()] == ["unit"]


def test_no_module_imports_from_a_test_module():
    importing = re.compile(r"^\s*(from|import) ([\w.]+\.)?test_", re.MULTILINE)
    modules = list(CHECKOUT.glob("tests/**/*.py"))
    assert modules
    assert [module for module in modules if importing.search(module.read_text())] == []
