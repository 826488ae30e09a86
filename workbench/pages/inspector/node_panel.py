"""The inspector's sections on the node itself: its header, weight, subgraphs, tensors and attributes."""

from collections.abc import Mapping, Sequence

from dash import html

from engine.analysis.accuracy.statistics import compute_statistics
from engine.compiler.schedule.memory.sizes import format_bytes
from engine.errors import StagescopeError, format_count
from engine.ir.diff import format_attribute_value
from engine.ir.graph import CONST, FUSED, NET_OUTPUT, Node, NodeId
from engine.ir.tensor import UNDEFINED, TensorDesc, format_shape, get_dtype_name
from engine.ops.registry import get_ge_attrs
from engine.target.chip import ENGINE_LABELS
from workbench.pages.components import (
    Content,
    render_command_button,
    render_definition_list,
    render_download_link,
    render_route_button,
    render_section,
)
from workbench.pages.inspector.lists import render_node_chips, render_node_links, render_omitted_count
from workbench.pages.inspector.tensor_statistics import render_tensor_elements, render_tensor_statistics
from workbench.presenters.graph.view_context import GraphViewContext

_MAX_TENSORS = 12
_MAX_CONNECTED_NODES = 4
_MAX_ATTRIBUTE_LENGTH = 400


def render_node_header(context: GraphViewContext, node: Node, page: str) -> Content:
    title: list[Content] = [html.H2(context.comparison.get_display_type(node))]
    actions = []
    if page == "stages":
        if status := _find_diff_status(context, node):
            title.append(html.Span(status, className=f"tag {status}"))
        actions = [
            render_command_button("Zoom to it", "zoom-selection", "link"),
            render_command_button("Isolate", "isolate", "link"),
        ]
    elif "history" in context.artifact.contents:
        actions = [
            render_route_button(
                "Show in the graph", page="stages", stage=context.artifact.final_stage.name, reveal=True
            )
        ]
    if node.engine:
        title.append(html.Span(ENGINE_LABELS[node.engine], className="tag"))

    children = [html.Div(title, className="title"), html.P(node.name, className="name")]
    if node.id != context.get_int_parameter("node"):
        children.append(html.P("It corresponds to the selected node at this stage."))
    return html.Header([*children, html.Div(actions, className="links")])


def _find_diff_status(context: GraphViewContext, node: Node) -> str | None:
    ids_by_status = context.comparison.diff.ids_by_status
    return next((status for status, node_ids in ids_by_status.items() if node.id in node_ids), None)


def render_unsupported_section(context: GraphViewContext, node: Node) -> Content:
    messages = [
        html.P(f"{feature} cannot run. {advice}", className="problem")
        for feature, nodes, advice in context.artifact.unsupported_ops
        if any(other.id == node.id for other in nodes)
    ]
    return render_section("Not supported", *messages)


def render_weight_section(context: GraphViewContext, node: Node) -> Content:
    if not node.weight:
        return None
    try:
        value = node.weight.load()
    except StagescopeError as error:
        return render_section("Weight", html.P(str(error), className="problem"))
    if value.dtype.kind in "Oc":  # strings and complex numbers have no statistics
        return render_section("Weight", render_tensor_elements(value))
    size_text = f"{format_count(value.size, 'value')}, {format_bytes(node.outputs[0].storage_bytes)}"
    return render_section(
        "Weight",
        *render_tensor_statistics(compute_statistics(value), ("size", size_text)),
        render_tensor_elements(value),
        render_download_link("Download as .npy", "tensor.npy", context.query, "link"),
    )


def render_subgraph_section(context: GraphViewContext, node: Node) -> Content:
    """Render links to the subgraphs of `node` or, if it has none, to the node that contains it."""
    if not node.subgraphs:
        ancestors = context.get_owner_path(node.id)
        if not ancestors:
            return None
        parent, _ = ancestors[-1]
        return render_section("Part of", render_node_chips(context, [parent]))
    links = []
    for name in node.subgraphs:
        label = "Open it as a graph" if node.op == FUSED else f"Open {name} as a graph"
        links.append(
            render_route_button(
                label, page="stages", stage=context.full_comparison.after.name, inside=f"{node.id}:{name}", around=""
            )
        )
    members = render_node_chips(context, node.members) if node.op == FUSED else None
    return render_section("Contains", members, html.Div(links, className="links"))


def render_edge_sections(context: GraphViewContext, node: Node) -> list[Content]:
    """Render the inputs, the control inputs and the outputs of `node`."""
    comparison = context.comparison
    stage = comparison.after if comparison.after.all_nodes.get(node.id) is node else comparison.before
    nodes = stage.all_nodes
    sections = [_render_input_section(node, nodes)]
    if node.control_inputs:
        control_inputs = [nodes[node_id] for node_id in node.control_inputs]
        sections.append(render_section("Control inputs", render_node_chips(context, control_inputs)))
    return [*sections, _render_output_section(node, nodes)]


def _render_input_section(node: Node, nodes: Mapping[NodeId, Node]) -> Content:
    children = []
    for index, port in enumerate(node.inputs[:_MAX_TENSORS]):
        if not port:
            continue
        producer = nodes[port.node]
        required_desc = node.input_descs[index] if index < len(node.input_descs) else None
        name = node.attrs["names"][index] if node.op == NET_OUTPUT else index
        children.append(_render_tensor(f"{name} ←", [producer], producer.outputs[port.output], required_desc))
    return render_section("Inputs", *children, *render_omitted_count(len(node.inputs), _MAX_TENSORS))


def _render_output_section(node: Node, nodes: Mapping[NodeId, Node]) -> Content:
    successors = [other for other in nodes.values() if node.id in other.get_predecessors()]
    children = []
    for index, desc in enumerate(node.outputs[:_MAX_TENSORS]):
        consumers = [successor for successor in successors if node.get_port(index) in successor.inputs]
        children.append(_render_tensor(f"{index} →", consumers, desc))
    return render_section("Outputs", *children)


def _render_tensor(
    label: str, connected_nodes: Sequence[Node], desc: TensorDesc, required_desc: TensorDesc | None = None
) -> Content:
    """Render one input or output. `required_desc`, which the kernel needs, is shown if it differs from `desc`."""
    links = render_node_links(connected_nodes, _MAX_CONNECTED_NODES, reveal=True)
    children = [html.Div([html.Span(label), *links], className="ends")]
    if desc.dtype != UNDEFINED:
        entries = [
            ("origin", f"{get_dtype_name(desc.origin_dtype)} {desc.origin_format} {format_shape(desc.origin_shape)}"),
            ("storage", str(desc)),
        ]
        if required_desc and str(required_desc) != str(desc):
            entries.append(("kernel needs", str(required_desc)))
        children.append(render_definition_list(entries))
    return html.Div(children, className="tensor")


def render_attribute_sections(context: GraphViewContext, node: Node) -> list[Content]:
    attributes = dict(get_ge_attrs(node) if context.comparison.ge_names else node.attrs)
    if node.op == CONST:
        attributes.pop("value", None)  # the Weight section shows it
    return [_render_attributes("Attributes", attributes), _render_attributes("Compiler attributes", node.marks)]


def _render_attributes(title: str, attributes: Mapping[str, object]) -> Content:
    entries = [(name, format_attribute_value(value)[:_MAX_ATTRIBUTE_LENGTH]) for name, value in attributes.items()]
    return render_section(title, render_definition_list(entries)) if entries else None
