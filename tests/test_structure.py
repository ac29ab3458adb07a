"""Rules of the source's layout that keep it easy to read."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import crossent

SOURCE = Path(crossent.__file__).parent
MODULES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in SOURCE.rglob("*.py")
}


def imported_by(tree):
    """The modules of crossent that are named in any import, even inside a function."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            names = {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            yield from names & MODULES.keys()


def test_no_modules_import_each_other():
    graph = {name: set(imported_by(tree)) for name, tree in MODULES.items()}
    assert "crossent.frameworks.torch.compiled" in graph["crossent.frameworks.dispatch"]
    graphlib.TopologicalSorter(graph).prepare()  # This raises, and names a circle if there is one.


def test_no_two_classes_share_a_name():
    nodes = (node for tree in MODULES.values() for node in ast.walk(tree))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert counts["Engine"] == 1
    assert [name for name, count in counts.items() if count > 1] == []
