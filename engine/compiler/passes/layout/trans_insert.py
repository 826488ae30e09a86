"""Inserting Cast and TransData nodes on each edge whose producer and consumer differ in dtype or format."""

from typing import Any

from engine.compiler.passes.layout.heavy_formats import explain_plain_format
from engine.ir.editor import Editor
from engine.ir.graph import CONST, DATA, NET_OUTPUT, Node
from engine.ir.tensor import FRACTAL_NZ, NC1HWC0, NCHW, ND, TensorDesc, get_dtype_name
from engine.ops.device import CAST, REFORMAT, TRANS_DATA
from engine.options.compile_options import Options
from engine.target.chip import AI_CORE, AI_CPU, GE_LOCAL
from engine.target.op_store import OpStore, get_op_store
from engine.target.storage_formats import get_default_c0


def insert_trans_nodes(editor: Editor, options: Options) -> None:
    store = get_op_store(options.chip)
    castable = {types.input_dtype for row in store.entries[CAST].rows for types in row.types}
    for consumer in editor:
        for slot, (port, target_desc) in enumerate(zip(consumer.inputs, consumer.input_descs, strict=False)):
            if port is None or target_desc is None or (original := editor.get_desc(port)) == target_desc:
                continue
            producer, source = editor[port.node], original
            for step in _plan_conversions(source, target_desc):
                attrs: dict[str, Any]
                if step.dtype != source.dtype:
                    op, attrs, cause = CAST, {"to": step.dtype}, _explain_cast(producer, consumer, source, target_desc)
                    engine = AI_CORE if {source.dtype, step.dtype} <= castable else AI_CPU
                elif source.is_blocked or step.is_blocked:
                    op, engine = TRANS_DATA, AI_CORE
                    cause = _explain_trans_data(store, producer, consumer, original, target_desc)
                    attrs = {"src_format": source.storage_format, "dst_format": step.storage_format}
                else:
                    ranks = len(source.storage_shape), len(step.storage_shape)
                    attrs = {"kind": {(3, 4): "UnsqueezeV2", (4, 3): "SqueezeV2"}.get(ranks, REFORMAT)}
                    op, engine = REFORMAT, GE_LOCAL
                    cause = "TransData converts each heavy format from only one plain format"
                kind = attrs.get("kind", op)
                with editor.rewrite("TransNodeInsertion", f"{kind} inserted because {cause}.") as rewrite:
                    new_node = rewrite.add(
                        op,
                        f"trans_{kind}_{next(editor.name_counter)}",
                        origin=producer if consumer.op == NET_OUTPUT else consumer,
                        inputs=(port,),
                        input_descs=(source,),
                        outputs=(step,),
                        attrs=attrs,
                        engine=engine,
                    )
                    rewrite.rewire((consumer.id, slot), port, new_node.get_port())
                port, source = new_node.get_port(), step


def _get_intermediate_descs(heavy: TensorDesc) -> list[TensorDesc]:
    """Return the plain description that TransData converts `heavy` from, unless it is the origin format."""
    if heavy.storage_format == NC1HWC0 and len(heavy.origin_shape) == 3:
        return [heavy.with_layout(NCHW, (1, *heavy.origin_shape))]
    if heavy.storage_format == FRACTAL_NZ and heavy.origin_format != ND:
        return [heavy.with_layout(ND, heavy.origin_shape)]
    return []


def _plan_conversions(source: TensorDesc, target_desc: TensorDesc) -> list[TensorDesc]:
    """Return the result of each conversion. TransData works on the narrower dtype, unless that would change C0."""
    layouts = [source]
    if source.layout != target_desc.layout:
        target = source.with_layout(*target_desc.layout)
        if source.is_blocked:
            layouts += [*_get_intermediate_descs(source), source.with_origin_layout()]
        if target_desc.is_blocked:
            layouts += [*_get_intermediate_descs(target), target]
    if source.dtype == target_desc.dtype:
        return layouts[1:]
    castable = [
        position
        for position, desc in enumerate(layouts)
        if len(layouts) == 1
        or desc.layout == source.with_origin_layout().layout
        or (
            desc.is_blocked
            and get_default_c0(target_desc.dtype) == desc.storage_shape[-1] == get_default_c0(source.dtype)
        )
    ]
    narrowing = source.dtype.itemsize - target_desc.dtype.itemsize
    cast_index = castable[0] if narrowing > 0 or (not narrowing and target_desc.is_blocked) else castable[-1]
    return [*layouts[1 : cast_index + 1], *(desc.with_dtype(target_desc.dtype) for desc in layouts[cast_index:])]


def _explain_cast(producer: Node, consumer: Node, source: TensorDesc, target_desc: TensorDesc) -> str:
    verb = {DATA: "arrives as", CONST: "is stored as"}.get(producer.op, "writes")
    if consumer.op == NET_OUTPUT:
        requirement = "its graph's output must be"
    else:
        requirement = (
            f"{consumer.name}, on the AI CPU, takes" if consumer.engine == AI_CPU else f"{consumer.name} takes"
        )
    return (
        f"{producer.name} {verb} {get_dtype_name(source.dtype)} and {requirement} {get_dtype_name(target_desc.dtype)}"
    )


def _explain_trans_data(
    store: OpStore, producer: Node, consumer: Node, source: TensorDesc, target_desc: TensorDesc
) -> str:
    if not target_desc.is_blocked:
        return (
            f"{producer.name} writes {source.storage_format} and "
            f"{explain_plain_format(store, consumer, source.storage_format)}"
        )
    if not source.is_blocked:
        return (
            f"{consumer.name} reads {target_desc.storage_format} and "
            f"{explain_plain_format(store, producer, target_desc.storage_format)}"
        )
    written_format, read_format = (
        f"{desc.storage_format} with C0 = {desc.storage_shape[-1]}" for desc in (source, target_desc)
    )
    return (
        f"{producer.name} writes {written_format} and {consumer.name} reads {read_format}; the "
        "conversion goes through a plain format"
    )
