"""Second-round fusions, which depend on the inserted Cast and TransData nodes or on the selected engines."""

import numpy as np

from engine.compiler.rewrite.patterns import Match, Pat, Refusal, rule
from engine.compiler.rewrite.rules import pass_rule
from engine.ir.editor import Editor
from engine.ir.tensor import BFLOAT16, FLOAT16, FLOAT32, INT8, Array, get_dtype_name
from engine.ir.weight import Weight
from engine.ops.device import CAST, TRANS_DATA
from engine.ops.numerics import saturate_float
from engine.options.compile_options import Options
from engine.options.flags import KEEP_ORIGIN_DTYPE
from engine.target.chip import AI_CORE, AI_CPU

_CLIP_RULE = "InsertClipByValue"


@rule(
    "CastReluCastFusionPass",
    "A Relu between two Casts runs in the outer dtype.",
    Pat(CAST, "outer_cast", Pat("Relu", "relu", Pat(CAST, "inner_cast", "x"))),
    round="second",
    priority=4100,
)
def fuse_cast_relu_cast(match: Match) -> None:
    x, outer_cast, relu = match.desc("x"), match["outer_cast"], match["relu"]
    if x.dtype != outer_cast.outputs[0].dtype or x.dtype not in (FLOAT16, BFLOAT16, INT8):
        raise Refusal(f"{outer_cast.name} does not return to the same 8- or 16-bit dtype")
    if relu.outputs[0].dtype not in (FLOAT32, FLOAT16 if x.dtype == INT8 else FLOAT32):
        raise Refusal(f"converting through {get_dtype_name(relu.outputs[0].dtype)} may change the values")
    if any(node.engine != AI_CORE for node in match.nodes) or x.layout != outer_cast.outputs[0].layout:
        raise Refusal("they do not all run on the AI Core in one format")
    reason = f"{relu.name} gives the same result in {get_dtype_name(x.dtype)}, so both Casts around it are removed."
    with match.editor.rewrite(match.rule, reason) as rewrite:
        new_node = rewrite.add(
            "Relu",
            relu.name,
            origin=relu,
            inputs=(match.ports["x"],),
            input_descs=(x,),
            outputs=outer_cast.outputs,
            engine=AI_CORE,
        )
        rewrite.replace(match.nodes, {outer_cast.get_port(): new_node.get_port()}, replacement_id=new_node.id)


@rule(
    "TransDataCastSwitch",
    "A TransData of 8-bit values is swapped with the adjacent Cast.",
    Pat(CAST, "second", Pat(TRANS_DATA, "first", "x")),
    Pat(TRANS_DATA, "second", Pat(CAST, "first", "x")),
    section="",
    round="",
)
def switch_trans_data_and_cast(match: Match) -> None:
    """Run the TransData in the wider dtype: an 8-bit block has 32 channels, which doubles the padding."""
    first, second, x = match["first"], match["second"], match.desc("x")
    y = second.outputs[0]
    is_entry = first.op == TRANS_DATA
    plain, heavy = (x, y) if is_entry else (y, x)
    if (
        plain.dtype.itemsize > 1
        or plain.is_blocked
        or heavy.dtype.itemsize == 1
        or match.editor.get_weight(match.ports["x"])
    ):
        return
    middle = heavy.with_origin_layout()
    cast = second if is_entry else first
    reason = f"The TransData beside {cast.name} pads less in {get_dtype_name(heavy.dtype)}."
    with match.editor.rewrite(match.rule, reason) as rewrite:
        new_node, port = first, match.ports["x"]
        for old_node, input_desc, output_desc in ((second, x, middle), (first, middle, y)):
            new_node = rewrite.add(
                old_node.op,
                old_node.name,
                origin=old_node,
                inputs=(port,),
                input_descs=(input_desc,),
                outputs=(output_desc,),
                attrs=old_node.attrs,
                engine=AI_CORE,
            )
            port = new_node.get_port()
        rewrite.replace(match.nodes, {second.get_port(): port}, replacement_id=new_node.id)


def _clamp_infinities(value: Array) -> Array:
    return saturate_float(value, FLOAT32) if np.isinf(value).any() else value


@pass_rule(
    _CLIP_RULE,
    "Infinities become the largest float32 before an AI Core that cannot take them.",
    round="second",
    priority=4000,
)
def clip_infinities(editor: Editor, options: Options) -> None:
    if "clips_infinities" not in options.chip.features:
        return
    for source in editor:
        weight = source.weight
        if source.engine != AI_CPU and not weight:
            continue
        for port in (source.get_port(index) for index, desc in enumerate(source.outputs) if desc.dtype == FLOAT32):
            uses = [use for use in editor.get_uses(port) if editor[use[0]].engine == AI_CORE]
            if not uses or (
                weight and (weight.missing_file or (weight.is_cheap and not np.isinf(weight.load()).any()))
            ):
                continue
            if options.precision_mode == KEEP_ORIGIN_DTYPE:
                editor.refuse(
                    _CLIP_RULE, [source.id], f"Not clamped: in origin precision the infinities of {source.name} stay."
                )
                continue
            reason = f"The AI Core of {options.chip.name} cannot take an infinity, which {source.name} may hold."
            with editor.rewrite(_CLIP_RULE, reason) as rewrite:
                desc = editor.get_desc(port)
                limit = float(np.finfo(FLOAT32).max)
                if weight:
                    clamped = Weight(
                        FLOAT32, weight.shape, _clamp_infinities, weight, supports_row_access=True
                    ).deduplicate("finite")
                    clamped_port = rewrite.add_constant(source.name, clamped, desc, origin=source)
                else:
                    name = f"{source.name}_ClipByValue"
                    clamped_port = rewrite.add(
                        "Clip",
                        name,
                        origin=source,
                        attrs={"min": -limit, "max": limit},
                        inputs=(port,),
                        input_descs=(desc,),
                        outputs=(desc,),
                        engine=AI_CORE,
                    ).get_port()
                for use in uses:
                    rewrite.rewire(use, port, clamped_port)
                if weight and not editor.is_used(source):
                    rewrite.remove(source, replacement_id=clamped_port.node)
