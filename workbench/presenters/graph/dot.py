"""Export of a scene as Graphviz DOT source, with open layers as clusters."""

from collections import defaultdict
from typing import Any

import graphviz

from workbench.presenters.graph.colors import build_color_schemes, select_scheme_name
from workbench.presenters.graph.scene import build_scene
from workbench.presenters.graph.view_context import GraphViewContext

_STATUS_PREFIXES = {"added": "+ ", "removed": "- ", "changed": "~ ", "": ""}
_STATUS_COLORS = {"added": "#1a7f37", "removed": "#cf222e", "changed": "#9a6700", "": "#57606a"}


def build_dot_source(context: GraphViewContext) -> str:
    scheme_name = select_scheme_name(context)
    scene = build_scene(context, scheme_name, *build_color_schemes(context, scheme_name))
    items_by_parent: defaultdict[str | None, list[tuple[int, dict[str, Any]]]] = defaultdict(list)
    for index, item in enumerate(scene["items"]):
        items_by_parent[item.get("parent")].append((index, item))

    def add_items(graph: graphviz.Digraph, parent_key: str | None) -> None:
        for index, item in items_by_parent[parent_key]:
            if item["kind"] == "open":
                with graph.subgraph(name=f"cluster_{index}") as cluster:
                    cluster.attr(label=_escape_label(item["title"]), style="rounded", labeljust="l")
                    add_items(cluster, item["key"])
            else:
                _add_node(graph, index, item)

    graph = graphviz.Digraph(node_attr={"shape": "box", "style": "rounded"})
    add_items(graph, None)
    for edge in scene["edges"]:
        _add_edge(graph, edge, scene["items"][edge["from"]])
    return str(graph.source)


def _add_node(graph: graphviz.Digraph, index: int, item: dict[str, Any]) -> None:
    status = item.get("status", "")
    header_lines = [_STATUS_PREFIXES[status] + item.get("title", ""), item.get("name"), item.get("badge")]
    row_lines = [text for _, text, _ in item.get("rows", ())]
    graph.node(f"n{index}", _escape_label(*filter(None, header_lines), *row_lines), color=_STATUS_COLORS[status])


def _add_edge(graph: graphviz.Digraph, edge: dict[str, Any], source_item: dict[str, Any]) -> None:
    status = edge.get("status", "")
    if "control" in edge:
        label = ""
        style = "dotted"
    else:
        label = source_item.get("label", source_item.get("wasLabel", ""))
        style = "dashed" if status == "removed" else "solid"
    graph.edge(f"n{edge['from']}", f"n{edge['to']}", _escape_label(label), style=style, color=_STATUS_COLORS[status])


def _escape_label(*lines: str) -> Any:
    """Join `lines`, escaping the backslashes, entities and angle brackets that Graphviz would interpret."""
    return graphviz.nohtml(r"\n".join(graphviz.escape(line.replace("&", "&amp;")) for line in lines))
