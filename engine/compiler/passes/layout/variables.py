"""Inputs that stay on the device from run to run, and the form in which they are stored there."""

from engine.compiler.rewrite.rules import pass_rule
from engine.errors import OptionError, format_list
from engine.ir.editor import Editor
from engine.ir.graph import Node
from engine.ir.marks import VARIABLE
from engine.ir.tensor import FLOAT16, TensorDesc
from engine.ops.device import CAST, TRANS_DATA
from engine.options.compile_options import Options

_RULE = "VariableOpPass"


def mark_variables(editor: Editor, options: Options) -> None:
    graph = editor.snapshot
    inputs, names = {node.name: node for node in graph.inputs}, graph.output.attrs["names"]
    if options.variables and (graph.is_dynamic or options.gears):
        raise OptionError("variables needs a model with static shapes, and no gears.")
    for name, update in options.variables.items():
        if name not in inputs or (update and update not in names):
            side, missing, known = ("input", name, list(inputs)) if name not in inputs else ("output", update, names)
            raise OptionError(f"variables names {missing}, but the model's {side}s are {format_list(known, 12)}.")
        current = inputs[name].outputs[0]
        updated = graph.get_desc(graph.output.get_input(names.index(update))) if update else current
        if (updated.dtype, updated.origin_shape) != (current.dtype, current.origin_shape):
            raise OptionError(f"The variable {name} is {current}, so it cannot take {update}, which is {updated}.")
        reason = f"{name} stays on the device between runs"
        reason += f", and each run assigns {update} to it." if update else "."
        with editor.rewrite("Variable", reason) as rewrite:
            rewrite.set_mark(inputs[name], VARIABLE, update)


def _get_storage_key(desc: TensorDesc) -> object:
    return desc.dtype, desc.layout


@pass_rule(_RULE, "A variable is stored as all its readers convert it, if its writer only converts that back.")
def store_variables_converted(editor: Editor, _: Options) -> None:
    for variable in [node for node in editor.snapshot.inputs if VARIABLE in node.marks]:
        while _absorb_conversion(editor, editor[variable.id]):
            pass


def _absorb_conversion(editor: Editor, variable: Node) -> bool:
    consumers = editor.get_consumers(variable)
    output = editor[editor.snapshot.output.id]
    update = variable.marks[VARIABLE]
    if not (conversions := [node for node in consumers if node.op in (CAST, TRANS_DATA)]):
        return False
    conversion = conversions[0]
    stored = conversion.outputs[0]
    slot = output.attrs["names"].index(update) if update else None
    inverse = None if slot is None else editor[output.get_input(slot).node]
    blocker = ""
    if len(consumers) > 1:
        blocker = f"{format_list([node.name for node in consumers], 3)} read it in different dtypes or formats"
    elif conversion.op == CAST and (stored.origin_dtype != variable.outputs[0].origin_dtype or stored.dtype != FLOAT16):
        blocker = f"{conversion.name} does more than round it for a kernel"
    elif inverse and (
        inverse.op != conversion.op
        or _get_storage_key(inverse.get_input_desc(0)) != _get_storage_key(stored)
        or editor.count_uses(inverse.get_port()) > 1
    ):
        blocker = f"{inverse.name}, which gives its next value, is not the inverse of {conversion.name}"
    if blocker:
        editor.refuse(_RULE, [variable.id], f"{variable.name} stays {variable.outputs[0]}: {blocker}.")
        return False
    removed_names = format_list([node.name for node in (conversion, inverse) if node])
    with editor.rewrite(
        _RULE, f"{variable.name} is stored as {stored}, which saves {removed_names} on every run."
    ) as rewrite:
        rewrite.update(variable, outputs=(stored,))
        rewrite.replace([conversion], {conversion.get_port(): variable.get_port()}, replacement_id=variable.id)
        if inverse and slot is not None:
            inverse = editor[inverse.id]
            rewrite.replace(
                [inverse], {inverse.get_port(): inverse.get_input(0)}, replacement_id=inverse.get_input(0).node
            )
            rewrite.update(
                output,
                input_descs=(*output.input_descs[:slot], inverse.get_input_desc(0), *output.input_descs[slot + 1 :]),
            )
    return True
