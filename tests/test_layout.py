"""Imports follow the layers of docs/code.md and have no cycle, and the public names are typed and lazy."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

import cdonbd_lib
from cdonbd_lib._utils.storage import PACKAGE_DIRECTORY

LAYERS = ["_utils", "model", "datasets", "imaging", "methods", "evaluation", "report", "paper", "app", "cli"]
MODULE_PATHS = {
    ".".join(path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE_DIRECTORY.rglob("*.py")
    if path.parent != PACKAGE_DIRECTORY or path.stem != "__init__"
}
STUB = ast.parse((PACKAGE_DIRECTORY / "__init__.pyi").read_text("utf-8"))
EXPORTS = {alias.name: node.module for node in STUB.body if isinstance(node, ast.ImportFrom) for alias in node.names}


def list_imported_modules(source):
    """Return the library modules that `source` imports at run time or for types, also through public names."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would hide its layer"
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    names = {name.removeprefix("cdonbd_lib.") for name in names if name.startswith("cdonbd_lib.")}
    return {name if name in MODULE_PATHS else EXPORTS.get(name) or name.rpartition(".")[0] for name in names}


def get_layer_index(module):
    return LAYERS.index(module.partition(".")[0])


def test_every_form_of_import_is_detected():
    source = "from cdonbd_lib import evaluate, report\nimport cdonbd_lib.model.cdon\nfrom cdonbd_lib.cli import main"
    assert list_imported_modules(source) == {"app.evaluate", "report", "model.cdon", "cli"}


def test_modules_import_only_from_their_own_or_lower_layers():
    violations = [
        (module, imported)
        for module, path in MODULE_PATHS.items()
        for imported in list_imported_modules(path.read_text("utf-8"))
        if get_layer_index(imported) > get_layer_index(module)
    ]
    assert violations == []


def test_import_graph_is_acyclic():
    graph = {module: list_imported_modules(path.read_text("utf-8")) for module, path in MODULE_PATHS.items()}
    assert set(TopologicalSorter(graph).static_order()) == set(MODULE_PATHS)


@pytest.mark.parametrize("number", [number for number in range(1, 15) if number != 11])
def test_paper_notebooks_do_not_import_the_application(cells, number):
    assert max(map(get_layer_index, list_imported_modules("\n".join(cells(number))))) < LAYERS.index("app")


def test_every_public_name_resolves():
    assert sorted(EXPORTS) == cdonbd_lib.__all__
    assert all(getattr(cdonbd_lib, name) for name in EXPORTS)


@pytest.mark.parametrize(("module", "dependency"), [("cli", "numpy"), ("model.cdonbd", "torch")])
def test_slow_dependencies_are_imported_lazily(module, dependency):
    check = f"import sys, cdonbd_lib.{module}; print({dependency!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "False"
