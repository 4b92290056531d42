"""The limits that keep the package easy to find one's way in. `make lint` checks the imports."""

import ast
from collections import Counter
from pathlib import Path

import lesion

TREES = {path: ast.parse(path.read_bytes()) for path in Path(lesion.__file__).parent.rglob("*.py")}


def test_no_folder_has_more_than_15_modules():
    counts = Counter(path.parent for path in TREES if path.name != "__init__.py")
    assert {folder.name: n for folder, n in counts.items() if n > 15} == {}


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    assert [name for name, n in names.items() if n > 1] == []


def test_no_function_is_longer_than_60_lines():
    functions = (n for tree in TREES.values() for n in ast.walk(tree) if isinstance(n, ast.FunctionDef))
    assert [node.name for node in functions if node.end_lineno - node.lineno >= 60] == []
