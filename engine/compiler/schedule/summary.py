"""GE's CompiledGraphSummary and StreamAllocationSummary."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from engine.compiler.schedule.memory.sizes import ALIGNMENT
from engine.compiler.schedule.plan import Plan
from engine.ir.graph import CALL, Graph
from engine.ir.tensor import get_dtype_name
from engine.ops.collectives import is_collective
from engine.ops.control import BODY
from engine.ops.registry import get_attr


@dataclass(frozen=True)
class LogicalStreamInfo:
    logical_stream_id: int
    usr_stream_label: str
    is_assigned_by_stream_pass: bool
    attached_stream_ids: list[int]
    physical_stream_num: int
    hccl_followed_stream_num: int
    all_nodes: list[str]

    def __str__(self) -> str:
        """Format the record as GE's ToStringInfo does."""
        fields = {
            "logic_stream_id": self.logical_stream_id,
            "user_stream_label": self.usr_stream_label,
            "is_assigned_by_user_stream_pass": str(self.is_assigned_by_stream_pass).lower(),
            "attached_stream_ids": "".join(f"{stream} " for stream in self.attached_stream_ids),
            "physical_model_stream_num": self.physical_stream_num,
            "hccl_followed_stream_num": self.hccl_followed_stream_num,
        }
        return ", ".join(f"{key}: {value}" for key, value in fields.items()) + ".\n"


@dataclass(frozen=True)
class CompiledGraphSummary:
    """Feature memory excludes the zero-copy inputs and outputs. GE reports a size of 0 as 512.

    A dynamic model allocates its feature memory as it runs, so its feature memory sizes are None.
    """

    is_static: bool
    const_memory_size: int
    feature_memory_size: int | None
    refreshable_feature_memory_size: int | None
    fixed_feature_memory_size: int | None
    all_feature_memory_type_size: list[dict[str, Any]]
    feature_memory_base_refreshable: bool
    stream_num: int
    event_num: int
    output_shapes: list[list[int]]
    output_dtypes: list[str]
    io_indexes_with_same_addr: list[list[int]]
    external_weight_paths: list[dict[str, Any]]
    stream_allocation_summary: dict[str, list[LogicalStreamInfo]]


def iter_submodels(graph: Graph, plan: Plan) -> Iterator[tuple[Graph, Plan]]:
    """Yield the root graph and the static parts of a dynamic graph, each with its plan."""
    yield graph, plan
    body_plans = {key: body for subplan in plan.iter_plans() for key, body in subplan.bodies.items()}
    for node in graph.iter_all_nodes():
        if node.op == CALL:
            yield node.subgraphs[BODY], body_plans[node.id, BODY]


def _describe_logical_streams(plan: Plan, logical_ids: dict[int, int]) -> list[LogicalStreamInfo]:
    """Describe the streams of `plan`, excluding its bodies. `logical_ids` maps split-off streams to their origins."""
    node_names = defaultdict[int, list[str]](list)
    physical_streams = defaultdict[int, set[int]](set)
    attached_streams = defaultdict[int, set[int]](set)
    # GE reports the smallest follow stream count that a collective on the stream requests.
    follow_stream_counts = defaultdict[int, list[int]](list)
    for node in plan.kernels:
        main_stream = plan.streams[node.id]
        if is_collective(node) and get_attr(node, "used_stream_num"):
            follow_stream_counts[main_stream].append(get_attr(node, "used_stream_num"))
        streams = [main_stream]
        if node.id in plan.attached_streams:
            streams.append(plan.attached_streams[node.id])
            attached_streams[logical_ids.get(main_stream, main_stream)].add(plan.attached_streams[node.id])
        for stream in streams:
            logical_id = logical_ids.get(stream, stream)
            node_names[logical_id].append(node.name)
            physical_streams[logical_id].add(stream)
    return [
        LogicalStreamInfo(
            logical_stream_id=logical_id,
            usr_stream_label=plan.user_labels.get(logical_id, ""),
            is_assigned_by_stream_pass=logical_id in plan.custom_streams,
            attached_stream_ids=sorted(attached_streams[logical_id]),
            physical_stream_num=len(physical_streams[logical_id]),
            hccl_followed_stream_num=sum(
                min(follow_stream_counts[stream], default=0) for stream in physical_streams[logical_id]
            ),
            all_nodes=node_names[logical_id],
        )
        for logical_id in sorted(node_names)
    ]


def _find_aliased_io_indices(plan: Plan) -> list[list[int]]:
    """Return `[input_index, output_index]` for each output at the address of exactly one input, by offset."""
    input_addresses = [(operand.space, operand.offset) for operand in plan.inputs.values()]
    matches = []
    for output_index, operand in enumerate(plan.outputs.values()):
        address = (operand.space, operand.offset)
        if input_addresses.count(address) == 1:
            matches.append((operand.offset, input_addresses.index(address), output_index))
    return [[input_index, output_index] for _, input_index, output_index in sorted(matches)]


def build_graph_summary(graph: Graph, plan: Plan, *, is_refreshable: bool) -> CompiledGraphSummary:
    output_descs = [graph.get_desc(port) for port in graph.output.inputs if port]
    feature_bytes = plan.sizes["feature"] or ALIGNMENT
    refreshable_bytes = max(plan.sizes["feature"] - plan.fixed_bytes, 0) or ALIGNMENT
    fixed_memory = []
    if plan.fixed_bytes:
        fixed_memory.append({"type": "MEMORY_TYPE_DEFAULT", "size": plan.fixed_bytes, "is_fixed": True})
    return CompiledGraphSummary(
        is_static=not plan.is_dynamic,
        const_memory_size=plan.const_bytes,
        feature_memory_size=None if plan.is_dynamic else feature_bytes,
        refreshable_feature_memory_size=None if plan.is_dynamic else refreshable_bytes,
        fixed_feature_memory_size=None if plan.is_dynamic else plan.fixed_bytes,
        all_feature_memory_type_size=fixed_memory,
        feature_memory_base_refreshable=is_refreshable,
        stream_num=plan.stream_count,
        event_num=plan.sync_count if plan.signal == "event" else 0,
        output_shapes=[list(desc.origin_shape) for desc in output_descs],
        output_dtypes=[get_dtype_name(desc.dtype) for desc in output_descs],
        io_indexes_with_same_addr=_find_aliased_io_indices(plan),
        external_weight_paths=[
            {"path": weight.path, "size": weight.size_bytes, "offset": weight.offset, "id": weight.sha256}
            for weight in plan.external_weights
        ],
        stream_allocation_summary={
            subgraph.name: _describe_logical_streams(subplan, plan.all_split_origins)
            for subgraph, subplan in iter_submodels(graph, plan)
        },
    )
