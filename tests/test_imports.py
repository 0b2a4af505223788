"""The source imports in one direction. Imports inside functions and under TYPE_CHECKING count too."""

import ast
from pathlib import Path

import pytest

from snn.kernels.cycles import find_cycle

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "kernels": set(),
    "snn": {"kernels"},
    "training": {"snn"},
    "nlb": {"snn", "training"},
    "recipes": {"kernels", "snn", "training", "nlb"},
}


def imports(file):
    """The dotted name of everything that a file imports from this project."""
    names = set()
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return {name for name in names if name.split(".")[0] == "snn"}


def folder_of(name):
    return next((folder for folder in MAY_IMPORT if f"{name}.".startswith(f"snn.{folder}.")), "snn")


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_those_below_it(folder):
    # The other folders are also linked into snn/, so a file counts only where it really is.
    files = [file for file in (ROOT / folder).rglob("*.py") if file.resolve().is_relative_to((ROOT / folder).resolve())]
    allowed = {folder, *MAY_IMPORT[folder]}
    assert files
    assert [(file.name, name) for file in files for name in imports(file) if folder_of(name) not in allowed] == []


def test_the_modules_of_snn_graph_have_no_import_cycle():
    files = {file.stem: file for file in (ROOT / "snn" / "graph").glob("*.py")}
    edges = []
    for module, file in files.items():
        for name in imports(file):
            if name.startswith("snn.graph."):
                target = name.split(".")[2]
                edges.append((module, target if target in files else "__init__"))
    assert edges
    assert find_cycle(edges) == []
