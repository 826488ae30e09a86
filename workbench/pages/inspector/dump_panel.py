"""The inspector's section with the values that the selected node had in the last run."""

from dash import html

from engine.analysis.history.successors import NodeSuccessors, TensorSuccessors
from engine.compiler.pipeline import FINAL_STAGE_INDEX, STAGE_NAMES
from engine.ir.graph import DATA, FUSED, Node, Port
from workbench.jobs.job_store import parse_job_source
from workbench.pages.components import Content, render_download_link, render_route_button, render_section
from workbench.pages.inspector.tensor_statistics import render_tensor_statistics
from workbench.presenters.graph.view_context import RESULT_MODE, GraphViewContext

_MAX_OUTPUTS = 3


def render_dump_section(context: GraphViewContext, node: Node) -> Content:
    run = context.job.run
    if not run:
        return None
    node_ids = {node.id}
    if node.op == FUSED:
        node_ids.update(member.id for member in node.members)
    children: list[Content] = [
        html.P(f"In this node: {overflow.text}.", className="problem")
        for overflow in run.overflows
        if overflow.node.id in node_ids
    ]
    if node.weight or not context.job.tensor_statistics:
        return render_section("Dump", *children)

    final_nodes = context.history[FINAL_STAGE_INDEX].all_nodes
    equivalent_ports = _find_equivalent_ports(context, node)
    for port in equivalent_ports or _find_kernel_ports(context, node):
        port_text = f"output {port.output} of {final_nodes[port.node].name}"
        if not equivalent_ports:
            children.append(
                html.P(
                    "The device does not compute this node's output as a separate tensor. "
                    f"This is {port_text} in the final graph, which includes its work."
                )
            )
        elif port.node != node.id:
            children.append(html.P(f"Its value is in {port_text}."))
        error = run.accuracy.by_port.get(port)
        error_entries = [] if error is None else [("relative error", f"{error:.2g}")]
        children += render_tensor_statistics(context.job.tensor_statistics[port], *error_entries)
        children.append(_render_tensor_links(context, port))
    return render_section("Dump" if equivalent_ports else "Dump of its kernel", *children)


def _render_tensor_links(context: GraphViewContext, port: Port) -> Content:
    query = {
        **parse_job_source(context.query),
        "stage": STAGE_NAMES[FINAL_STAGE_INDEX],
        "mode": RESULT_MODE,
        "node": str(port.node),
        "output": str(port.output),
    }
    links = [
        render_route_button("View its values", page="dumps", tensor="", node=str(port.node), output=port.output or ""),
        render_download_link("Download as .npy", "tensor.npy", query, "link"),
    ]
    return html.Div(links, className="links")


def _find_equivalent_ports(context: GraphViewContext, node: Node) -> list[Port]:
    """Return, for each output of `node`, the first dumped tensor that holds the same value."""
    history = context.history
    stage_index = context.stage_index if node.id in history[context.stage_index].all_nodes else context.base_stage_index
    successors = context.job.get_or_compute("tensor_successors", lambda: TensorSuccessors(history))
    ports = []
    for output_index in range(min(len(node.outputs), _MAX_OUTPUTS)):
        for port in successors.find_tensors(node.get_port(output_index), stage_index):
            if port in context.job.tensor_statistics:
                ports.append(port)
                break
    return ports


def _find_kernel_ports(context: GraphViewContext, node: Node) -> list[Port]:
    """Return the dumped outputs of the final nodes that do the work of `node`."""
    if node.op == DATA:
        return []
    if context.stage_index > FINAL_STAGE_INDEX:  # a node of the execute graph belongs to one node of the compute graph
        compute_node = context.find_dumped_node(node)
        final_nodes = [compute_node] if compute_node else []
    else:
        successors = context.job.get_or_compute("node_successors", lambda: NodeSuccessors(context.history))
        final_nodes = successors.find_nodes(node.id).nodes
    ports = (final_node.get_port(index) for final_node in final_nodes for index in range(len(final_node.outputs)))
    return [port for port in ports if port in context.job.tensor_statistics][:_MAX_OUTPUTS]
