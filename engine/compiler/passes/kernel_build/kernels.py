"""Building each static kernel: its tiling, tuned if asked, and the cores that it uses."""

from dataclasses import replace

from engine.compiler.passes.ub_fusion.scopes import compute_kernel_key, estimate_node_cost, has_static_shapes
from engine.compiler.rewrite.rules import pass_rule
from engine.ir.editor import Editor, Rewrite, Use
from engine.ir.graph import CONST, DATA, NET_OUTPUT, Graph, Node, Port
from engine.ir.marks import ACLNN, TILING, TUNED, UNFUSED
from engine.ir.tensor import TensorDesc
from engine.ops.device import TENSOR_MOVE
from engine.ops.registry import OPS, get_op_kind
from engine.options.compile_options import Options
from engine.options.syntax import TuningBank
from engine.target.chip import AI_CORE
from engine.target.tiling import Tiling, compute_cube_tiling, compute_default_tiling, iter_cube_tiles

_MIX_RULE = "MixVectorCores"
_COPY_RULE = "MemConflictProc"


def get_view_source(editor: Editor, port: Port) -> Port:
    """Return the tensor that owns the memory of `port`, following views."""
    while get_op_kind(editor[port.node]) == "view":
        port = editor[port.node].get_input(0)
    return port


@pass_rule(_COPY_RULE, "An output that would share its buffer with an input, a constant or another output is copied.")
def copy_aliased_outputs(editor: Editor, _: Options) -> None:
    if editor.body_key or editor.snapshot.is_dynamic:
        return
    output, output_buffers = editor.snapshot.output, set()
    for slot, port in enumerate(filter(None, output.inputs)):
        source, desc = editor[(root := get_view_source(editor, port)).node], editor.get_desc(port)
        if (root in output_buffers or source.op in (DATA, CONST)) and not source.bodies and desc.storage_bytes:
            name = output.attrs["names"][slot]
            with editor.rewrite(
                _COPY_RULE, f"Output {name} needs its own buffer, so {source.name} is copied into it."
            ) as rewrite:
                rewrite.rewire((output.id, slot), port, _add_copy(rewrite, f"{name}_{TENSOR_MOVE}", source, port, desc))
        output_buffers.add(root)


def copy_continuous_operands(editor: Editor, _: Options) -> None:
    """Copy the operands that must be contiguous but are shared, or are in a caller's or a weight's buffer."""
    for node in editor.iter_nodes_by_op(*(name for name, op in OPS.items() if op.continuous)):
        uses: list[tuple[Port, list[Use]]] = []
        if "inputs" in OPS[node.op].continuous:
            for slot, port in enumerate(node.inputs):
                if not port:
                    continue
                producer = editor[port.node]
                if producer.engine != AI_CORE or editor.count_uses(port) > 1 or producer.op in ("Concat", "Split"):
                    uses.append((port, [(node.id, slot)]))
        if "outputs" in OPS[node.op].continuous:
            ports = map(node.get_port, range(len(node.outputs)))
            uses += [(port, editor.get_uses(port)) for port in ports if reaches_output(editor, port)]
        for port, consumers in uses:
            reason = f"The tensors of {node.name} must be contiguous in memory, so {editor[port.node].name} is copied."
            with editor.rewrite(_COPY_RULE, reason) as rewrite:
                copy_port = _add_copy(
                    rewrite, f"{node.name}_{TENSOR_MOVE}_{next(editor.name_counter)}", node, port, editor.get_desc(port)
                )
                for use in consumers:
                    rewrite.rewire(use, port, copy_port)


def reaches_output(editor: Editor, port: Port) -> bool:
    consumers = (editor[consumer] for consumer, _ in editor.get_uses(port))
    return any(
        node.op == NET_OUTPUT or (get_op_kind(node) == "view" and reaches_output(editor, node.get_port()))
        for node in consumers
    )


def _add_copy(rewrite: Rewrite, name: str, origin: Node, port: Port, desc: TensorDesc) -> Port:
    return rewrite.add(
        TENSOR_MOVE, name, origin=origin, inputs=(port,), input_descs=(desc,), outputs=(desc,), engine=AI_CORE
    ).get_port()


def tile_kernels(editor: Editor, options: Options) -> None:
    """Tile each static AI Core kernel. A kernel with dynamic shapes is tiled at run time."""
    chip, tuned = options.chip, dict[str, Tiling]()
    for node in editor:
        if node.engine != AI_CORE or ACLNN in node.marks or not has_static_shapes(node):
            continue
        tiling = default = compute_default_tiling(node, chip)
        rule, reason, marks = "OpTiling", f"{node.name} is cut into {tiling}.", {}
        if tiling.unit == "cube" and (
            options.bank.tiles or options.is_tuning_step("after_builder", "after_builder_sub")
        ):
            key = compute_kernel_key(node, chip)
            if key not in tuned:
                tuned[key] = _tune_tiling(node, key, default, options)
            tiling = tuned[key]
            if tiling != default:
                origin = "The tuning bank has" if key in options.bank.tiles else "Of all tiles that fit, the best are"
                rule, marks = "OpTuning", {TUNED: key}
                reason = f"{origin} {tiling}: {tiling.cycles:,} cycles in place of {default.cycles:,}."
        if tiling.is_atomic:
            rule = "AtomicAddrCleanPass"
            reason = f"{node.name} has few results, so {tiling.block_dim} cores add into them, after a memset."
        with editor.rewrite(rule, reason) as rewrite:
            rewrite.update(node, marks={**node.marks, **marks, TILING: tiling})


def _tune_tiling(node: Node, key: str, default: Tiling, options: Options) -> Tiling:
    tiles = list(iter_cube_tiles(node, options.chip))
    if options.bank.tiles.get(key) in tiles:
        tiles = [options.bank.tiles[key]]
    elif not options.is_tuning_step("after_builder", "after_builder_sub"):
        tiles = []
    return min(
        [default, *(compute_cube_tiling(node, options.chip, candidate) for candidate in tiles)],
        key=lambda tiling: tiling.cycles,
    )


def collect_tuning_results(graph: Graph, bank: TuningBank) -> TuningBank:
    """Return `bank` extended with the tuning results that are recorded in `graph`."""
    tuned = {node.marks[TUNED]: node.marks[TILING].tile for node in graph.iter_all_nodes() if TUNED in node.marks}
    unfused = (key for node in graph.iter_all_nodes() for key in node.marks.get(UNFUSED, ()))
    return TuningBank(
        {**bank.tiles, **{key: (rows, columns) for key, (rows, _, columns) in tuned.items()}},
        bank.unfused.union(unfused),
    )


@pass_rule(_MIX_RULE, "A long vector kernel also uses the separate vector cores, through an attached stream.")
def assign_extra_vector_cores(editor: Editor, options: Options) -> None:
    chip = options.chip
    if not chip.extra_vector_cores or editor.body_key or editor.snapshot.is_dynamic:
        return
    for node in editor:
        tiling = node.marks.get(TILING)
        if (
            not tiling
            or tiling.unit != "vector"
            or tiling.is_atomic
            or tiling.cycles < 4 * chip.event_us * chip.megahertz
        ):
            continue
        wider = compute_default_tiling(node, chip, chip.extra_vector_cores)
        mixed_node = replace(node, marks={TILING: wider})
        gain_us = (
            estimate_node_cost(editor, node, chip).total_us
            - estimate_node_cost(editor, mixed_node, chip).total_us
            - 4 * chip.event_us
        )
        if gain_us <= 0:
            continue
        if blocker := next(filter(options.is_enabled, ("virtual_type", "enable_single_stream")), None):
            editor.refuse(
                _MIX_RULE, [node.id], f"{node.name} could use the separate vector cores, but {blocker} forbids it."
            )
            continue
        reason = f"{wider.extra_cores} more vector cores save {node.name} {gain_us:.1f} µs, after two notifies."
        with editor.rewrite(_MIX_RULE, reason) as rewrite:
            rewrite.set_mark(node, TILING, wider)
