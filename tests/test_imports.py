"""`make lint` checks the layers. Within one, no files may import each other in a circle."""

import ast
import graphlib
from pathlib import Path

import matmill

SOURCE = Path(matmill.__file__).parent


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                is_module = f"{node.module}.{alias.name}" in MODULES
                yield f"{node.module}.{alias.name}" if is_module else node.module


MODULES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}


def test_there_is_no_circle():
    graph = {name: MODULES.keys() & set(imported(path)) for name, path in MODULES.items()}
    assert "matmill.api.matmul" in graph["matmill"]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)
