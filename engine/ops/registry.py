"""The op registry. An op has an ONNX name, a GE type, a shape rule, a kernel and a work count.

A kernel takes the inputs by position and the attributes by keyword, so one signature serves the
opsets where `axes` is an attribute and those where it is an input. Its inputs have origin layout, and floats have
at least 32 bits; the emulator handles rounding and storage formats. The shape rule is called in
the same way, with shapes in place of arrays, except for the inputs listed in `by_value`.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

from engine.ir.graph import FUSED, Node
from engine.ir.tensor import UNKNOWN_RANK, DType, Shape, TensorDesc

# "move" only rearranges elements, and "view" reinterprets the same bytes without a copy.
Kind = Literal["cube", "pool", "norm", "reduce", "elementwise", "move", "view", "other"]
UNSUPPORTED = "unsupported"  # the attribute that says why an opaque node cannot run
GE_PREFIX = "ge:"  # prefix of an op type read from a CANN file; such a node has GE attributes
Kernel = TypeVar("Kernel", bound=Callable[..., Any])


class MatrixWork(NamedTuple):
    """`batch` products of an [m, k] and a [k, n] matrix."""

    batch: int
    m: int
    k: int
    n: int


class GeTypeChoice(NamedTuple):
    """The GE types of an op that has several. `select_index` returns the index in `names` for a node."""

    names: tuple[str, ...]
    select_index: Callable[[Node], int]
    unknown_rank_name: str = ""  # if `select_index` reads the output's rank, the type to use while that is unknown


@dataclass
class SourceNodeSpec:
    """A node as its source file defines it. An op's adapter normalizes it in place to the kernel's form."""

    opset: int
    inputs: list[str]
    output_count: int
    attrs: dict[str, Any]
    node_id: int = 0  # unique within a model


@dataclass(frozen=True)
class Op:
    """The definition of an op. The optional fields are the keyword arguments of `@op`."""

    name: str
    kernel: Callable[..., Any]
    kind: Kind
    shape: Callable[..., Shape | list[Shape]]
    ge: str | GeTypeChoice = ""  # GE's name, where it is not ONNX's
    ge_attrs: Mapping[str, str] = field(default_factory=dict)
    dtype: Callable[..., DType | list[DType]] | None = None  # by default, that of input `typed`
    typed: int = 0  # the input whose dtype selects the kernel
    typed_by_output: bool = False  # then that input is an integer, and the dtype of the result selects it
    by_value: tuple[int, ...] = ()  # inputs whose values decide the output shape
    accepts_unknown_values: bool = False  # the shape rule then gets None for a `by_value` input that is not constant
    exact_inputs: tuple[int, ...] = ()  # inputs besides `by_value` that keep their dtype in every precision mode
    exact_results: tuple[int, ...] = ()  # outputs that keep their dtype in every precision mode
    reads_data: bool = True  # false where the input's shape alone gives the result
    describe: Callable[..., tuple[TensorDesc, ...]] | None = None  # in place of `shape` and `dtype`
    dtype_attrs: tuple[str, ...] = ()  # attributes that name a dtype by ONNX's number
    other_attrs: tuple[str, ...] | None = None  # attributes that the kernel's `**` parameter accepts; None for all
    in_place: bool = False  # its result may overwrite its first input
    continuous: tuple[str, ...] = ()  # "inputs" or "outputs" that must be contiguous in memory
    fixed_address: bool = False  # its tensors cannot move once it is loaded
    is_random: bool = False
    is_collective: bool = False  # other ranks take part in it
    tiled_by: int | None = None  # an input whose value its tiling needs
    folds: bool = True  # whether it may be computed at compile time
    # Who provides the kernel. A source model cannot use a "compiler" op.
    source: Literal["own", "onnx.reference", "user", "compiler"] = "own"
    shape_from_data: bool = False  # sizes that inference leaves unknown are determined by running the kernel
    formats: Literal["nchw", "keeps", "breaks"] = "keeps"  # its role in origin format inference
    passes: float | Callable[[Node], float] = 1  # vector instructions per element
    matrix_work: Callable[[Node], MatrixWork] | None = None
    adapter: Callable[[SourceNodeSpec], None] | None = None  # normalizes differences between opsets
    unsupported: Callable[[Node], str | None] | None = None  # names a variant that the kernel lacks

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.kernel)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        parameters = self.signature.parameters.values()
        return {
            param.name: param.default
            for param in parameters
            if param.kind is param.KEYWORD_ONLY and param.default is not param.empty
        }

    @property
    def ge_names(self) -> tuple[str, ...]:
        return self.ge.names if isinstance(self.ge, GeTypeChoice) else (self.ge or self.name,)

    def accepts_attribute(self, attribute: str) -> bool:
        """Return whether the kernel accepts `attribute`."""
        parameters = self.signature.parameters
        if attribute in parameters:
            return True
        has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return has_var_keyword and (self.other_attrs is None or attribute in self.other_attrs)

    def normalize_node(self, spec: SourceNodeSpec, parse_dtype: Callable[[Any], DType]) -> None:
        """Normalize `spec` in place: convert its dtype attributes with `parse_dtype`, then apply the adapter."""
        for name in self.dtype_attrs:
            if type_code := spec.attrs.pop(name, 0):
                spec.attrs[name] = parse_dtype(type_code)
        if self.adapter:
            self.adapter(spec)

    def is_parameter(self, slot: int) -> bool:
        """Return whether input `slot` is a parameter, such as axes or indices, and not a data operand."""
        return slot in self.by_value or slot in self.exact_inputs


OPS: dict[str, Op] = {}


def op(name: str, kind: Kind, shape: Callable[..., Shape | list[Shape]], **fields: Any) -> Callable[[Kernel], Kernel]:
    """Return a decorator that registers a kernel as the op `name`. `fields` are the other fields of `Op`."""

    def register_kernel(kernel: Kernel) -> Kernel:
        assert name not in OPS, f"{name} is declared twice"
        OPS[name] = Op(name, kernel, kind, shape, **fields)
        return kernel

    return register_kernel


def register_alias(name: str, original: str, **fields: Any) -> None:
    """Register `name` as a copy of the op `original`, with `fields` overridden."""
    OPS[name] = replace(OPS[original], **{"name": name, "ge": OPS[original].ge or original, **fields})


def get_ge_type(node: Node) -> str:
    """Return the GE type of `node`. A fused kernel has the type of its first member, as in msprof."""
    if node.op == FUSED:
        return get_ge_type(node.members[0])
    definition = OPS.get(node.op)
    if definition is None or not definition.ge:
        return node.op.removeprefix(GE_PREFIX)
    if isinstance(definition.ge, str):
        return definition.ge
    if needs_rank_for_type(node):
        return definition.ge.unknown_rank_name
    return definition.ge.names[definition.ge.select_index(node)]


def needs_rank_for_type(node: Node) -> bool:
    """Whether the GE type of `node` depends on the rank of its output, and that rank is unknown."""
    choice = OPS[node.op].ge if node.op in OPS else ""
    if isinstance(choice, str) or not choice.unknown_rank_name:
        return False
    return not node.outputs or node.outputs[0].origin_shape == UNKNOWN_RANK


def format_ge_types(node: Node) -> str:
    """Return the GE types of the members of a fused kernel, joined as in `Conv2D+Relu`."""
    return "+".join(map(get_ge_type, node.members))


def get_ge_attrs(node: Node) -> dict[str, Any]:
    """Return the attributes of `node` under their GE names."""
    ge_names = OPS[node.op].ge_attrs if node.op in OPS else {}
    return {ge_names.get(key, key): value for key, value in node.attrs.items()}


def get_op_kind(node: Node) -> Kind | None:
    if node.op == FUSED:
        return get_op_kind(node.members[0])
    return OPS[node.op].kind if node.op in OPS else None


def get_attr(node: Node, name: str) -> Any:
    """Return the attribute `name` of `node`, or the kernel's default for it."""
    return node.attrs[name] if name in node.attrs else OPS[node.op].defaults[name]
