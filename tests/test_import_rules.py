"""The source has no import cycle, and test modules share code only through tests.support."""

import ast

import networkx as nx

from tests.support.paths import ROOT


def iter_imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names)


def test_tests_import_only_from_support():
    violations = [
        (path.relative_to(ROOT).as_posix(), name)
        for path in (ROOT / "tests").rglob("*.py")
        for name in iter_imported_names(path)
        if name.startswith(("tests.", ".", "test_", "conftest")) and not name.startswith("tests.support.")
    ]
    assert violations == []


def test_source_has_no_import_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for package in ("engine", "workbench")
        for path in (ROOT / package).rglob("*.py")
    }
    graph = nx.DiGraph(
        (module, name if name in paths else name.rpartition(".")[0])
        for module, path in paths.items()
        for name in iter_imported_names(path)
    )
    assert graph.has_edge("engine.compiler.pass_manager", "engine.compiler.pipeline")
    assert [modules for modules in nx.strongly_connected_components(graph) if len(modules) > 1] == []
