"""Generate docs/ops.md from the op registry and the op stores: `python -m engine.op_table > docs/ops.md`."""

from collections.abc import Iterator

from engine.ops.control import CONTROL_FLOW
from engine.ops.onnx_reference import FUNCTIONS
from engine.ops.registry import OPS, Op
from engine.target.chip import CHIP_NAMES, load_chip
from engine.target.op_store import get_op_store

_INTRODUCTION = """# Ops

`python -m engine.op_table` generates this page. [The compiler's page](compiler.md#ops) has the limits.

*AI Core* lists the chips that have a kernel there; on the others the op runs on the AI CPU. A view needs no kernel.

| Op | GE type | Runs as | AI Core |
|---|---|---|---|"""


def _describe_implementation(op: Op) -> str:
    if op.name in FUNCTIONS:
        return "its ONNX function, inlined"
    if op.source == "onnx.reference":
        return "`onnx.reference`"
    return "a view" if op.kind == "view" else "a built-in kernel"


def _format_row(op: Op) -> str:
    chips = [name for name in CHIP_NAMES if get_op_store(load_chip(name)).entries.keys() & op.ge_names]
    chip_list = "all" if len(chips) == len(CHIP_NAMES) else ", ".join(name.removeprefix("Ascend") for name in chips)
    ge_type_list = ", ".join(name for name in op.ge_names if name != op.name)
    return f"| {op.name} | {ge_type_list} | {_describe_implementation(op)} | {chip_list} |"


def iter_lines() -> Iterator[str]:
    yield _INTRODUCTION
    rows = {name: _format_row(op) for name, op in OPS.items() if op.source not in ("user", "compiler")}
    rows |= {name: f"| {name} | | control flow | |" for name in ("If", "Loop", "Scan") if name in CONTROL_FLOW}
    yield from (rows[name] for name in sorted(rows, key=lambda name: ("::" in name, name.lower())))


if __name__ == "__main__":
    print(*iter_lines(), sep="\n")
