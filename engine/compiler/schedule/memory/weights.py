"""Weight memory assignment, for weights that are embedded in the model or stored in external files."""

import hashlib
import json
import re
from collections.abc import Hashable, Iterable, Iterator
from pathlib import PurePosixPath

import numpy as np

from engine.compiler.schedule.memory.sizes import ALIGNMENT, GRANULE_BYTES, format_bytes, round_up
from engine.compiler.schedule.plan import Buffer, ExternalWeight, Plan
from engine.ir.editor import Editor
from engine.ir.graph import Graph, Node, NodeId
from engine.ir.tensor import get_bit_width
from engine.ops.numerics import pack_bits
from engine.options.compile_options import Options
from engine.target.storage_formats import pack

_GUARD_BYTES = 1024  # after each external weight in device memory
_WEIGHT_DIRECTORY = PurePosixPath("weight")
_EMBEDDED, _SEPARATE_FILES = "0", "1"  # values of `external_weight`; "2" writes one combined file


def _serialize_constant(constant: Node) -> bytes:
    """Return the value of `constant` as the device stores it."""
    stored = pack(np.asarray(constant.attrs["value"].load()), constant.outputs[0])
    return (pack_bits(stored) if get_bit_width(stored.dtype) < 8 else stored).tobytes()


def assign_weight_memory(editor: Editor, options: Options, plan: Plan) -> None:
    """Assign an offset to each weight. Equal weights share one buffer, and small weights are always embedded."""
    mode = options.external_weight
    external_nodes: dict[NodeId, Node] = {}
    buffers: dict[Hashable, Buffer] = {}
    end = ALIGNMENT
    for node in editor.snapshot.iter_all_nodes():
        weight = node.weight
        if not weight:
            continue
        if mode != _EMBEDDED and not (weight.is_small or weight.missing_file):
            external_nodes[node.id] = node
            continue
        desc = node.outputs[0]
        key = (weight if not weight.is_small or weight.is_clamped else weight.get_equality_key(), desc.layout)
        if key not in buffers:
            buffers[key] = Buffer(node.get_port(), "weight", round_up(end, ALIGNMENT), desc.storage_bytes)
            end = buffers[key].offset + desc.storage_bytes
        plan.buffers[node.get_port()] = buffers[key]
    plan.const_bytes = round_up(end + GRANULE_BYTES, ALIGNMENT) if buffers else ALIGNMENT
    plan.sizes["weight"] = _assign_external_weights(editor.snapshot.name, external_nodes.values(), mode, plan)
    if plan.external_weights:
        size_text = format_bytes(plan.sizes["weight"] - plan.const_bytes)
        weight_count = len(plan.external_weights)
        reason = f"{weight_count:,} weights are stored in external files, and use {size_text} of session memory."
        root_node_ids = [node.id for node in editor.snapshot if node.id in external_nodes]
        editor.decide("ExternalWeight", root_node_ids or [editor.snapshot.output.id], reason)


def _assign_external_weights(graph_name: str, constants: Iterable[Node], mode: str, plan: Plan) -> int:
    """Assign offsets after the embedded weights, and return the end offset of weight memory."""
    file_prefix = re.sub(r"[^\w-]+", "_", graph_name.removesuffix(".onnx"))[:80]
    digests: dict[Hashable, str] = {}
    buffers: dict[Hashable, Buffer] = {}
    end = plan.const_bytes
    file_offset = 0
    for node in constants:
        desc = node.outputs[0]
        if (node.weight, desc) not in digests:
            digests[node.weight, desc] = hashlib.sha256(_serialize_constant(node)).hexdigest()
        digest = digests[node.weight, desc]
        key = (digest, desc.dtype, desc.layout)
        if key not in buffers:
            size_bytes = desc.storage_bytes
            buffers[key] = Buffer(node.get_port(), "weight", end, size_bytes)
            file_name = f"weight_{digest}" if mode == _SEPARATE_FILES else f"{file_prefix}_weight_combined"
            path = (_WEIGHT_DIRECTORY / file_name).as_posix()
            plan.external_weights.append(ExternalWeight(node.get_port(), path, size_bytes, file_offset, digest))
            end += round_up(size_bytes, ALIGNMENT) + _GUARD_BYTES
            if mode != _SEPARATE_FILES:
                file_offset += round_up(size_bytes, ALIGNMENT)
        plan.buffers[node.get_port()] = buffers[key]
    return end


def iter_weight_files(graph: Graph, plan: Plan, model_name: str) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Yield `(path, chunks)` for each external weight file and their index. Paths are relative to the saved model."""
    nodes = {node.id: node for node in graph.iter_all_nodes()}
    weights_by_path: dict[str, list[ExternalWeight]] = {}
    for weight in plan.external_weights:
        weights_by_path.setdefault(weight.path, []).append(weight)

    def iter_chunks(weights: list[ExternalWeight]) -> Iterator[bytes]:
        for weight in weights:
            padding_bytes = -weight.size_bytes % ALIGNMENT if len(weights) > 1 else 0
            yield _serialize_constant(nodes[weight.tensor.node]) + bytes(padding_bytes)

    index = {}
    for path, weights in weights_by_path.items():
        yield path, iter_chunks(weights)
        for weight in weights:
            index[weight.sha256] = {
                "file": PurePosixPath(path).name,
                "offset": weight.offset,
                "size": weight.size_bytes,
            }
    if index:
        index_json = json.dumps({"version": 1, "weights": index}, indent=1)
        yield str(_WEIGHT_DIRECTORY / f"{model_name}_meta.json"), iter([index_json.encode()])
