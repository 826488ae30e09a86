"""Storing int8 weights in less memory: compressed, or without the zeros of 2:4 sparsity."""

from engine.compiler.rewrite.patterns import Match, Pat, Refusal, rule
from engine.ir.graph import Node
from engine.ir.tensor import FRACTAL_Z, Array, TensorDesc
from engine.ir.weight import Weight
from engine.ops.int8 import COMPRESSED, COMPRESSED_OPS, INT8_CONV, INT8_MATMUL, SPARSE
from engine.ops.packing import compress_weight, encode_sparse_weight, is_2_4_sparse
from engine.target.chip import AI_CORE
from engine.target.op_store import get_op_store
from engine.target.storage_formats import to_blocked_desc

_ALIGNMENT_BYTES, _MAX_COMPRESSED_RATIO = 512, 0.8


def _load_packable_weight(match: Match) -> Array:
    cube, chip = match["cube"], match.options.chip
    if COMPRESSED_OPS[cube.op] not in get_op_store(chip).entries:
        raise Refusal(f"{chip.name} has no {COMPRESSED_OPS[cube.op]}")
    weight = match.require_constant(cube, 1, "weight")
    if (
        cube.engine != AI_CORE
        or cube.attrs.get("group", 1) > 1
        or len(weight.shape) != (4 if cube.op == INT8_CONV else 2)
    ):
        raise Refusal(f"{cube.name} is not a plain 2-D op with one group on the AI Core")
    return weight.load()


def _replace_weight(
    match: Match, cube: Node, algorithm: str, parts: list[tuple[Array, TensorDesc]], reason: str
) -> None:
    with match.editor.rewrite(match.rule, reason) as rewrite:
        data, index = (
            rewrite.add_constant(f"{cube.name}_{role}", Weight.from_array(value), desc, origin=cube)
            for role, (value, desc) in zip(("packed", "index"), parts, strict=True)
        )
        inputs = (cube.get_input(0), data, *(*cube.inputs[2:], None, None)[:2], index)
        attrs = {**cube.attrs, "alg": algorithm, "weight_shape": cube.get_input_desc(1).origin_shape}
        input_descs = tuple(port and match.editor.get_desc(port) for port in inputs)
        rewrite.update(cube, op=COMPRESSED_OPS[cube.op], inputs=inputs, input_descs=input_descs, attrs=attrs)


def _get_plain_desc(value: Array) -> TensorDesc:
    return TensorDesc.from_origin(value.dtype, value.shape)


@rule(
    "ConvWeightSparsityPass",
    "A filter with two zeros in every four input channels is stored, and multiplied, without them.",
    Pat(INT8_CONV, "cube"),
    round="second",
    priority=5250,
    required_flag="sparsity",
)
def pack_sparse_weights(match: Match) -> None:
    if "sparsity" not in match.options.chip.features:
        raise Refusal(f"the cube of {match.options.chip.name} cannot skip zeros")
    if not is_2_4_sparse(weight := _load_packable_weight(match)):
        raise Refusal(f"the filter of {match['cube'].name} has more than two values in some four input channels")
    parts = [
        (part, to_blocked_desc(_get_plain_desc(part), FRACTAL_Z, c0))
        for part, c0 in zip(encode_sparse_weight(weight), (32, 8), strict=True)
    ]
    _replace_weight(
        match,
        match["cube"],
        SPARSE,
        parts,
        f"Half of the filter of {match['cube'].name} is zeros, which the cube can skip.",
    )


@rule(
    "ConvWeightCompressFusionPass",
    "An int8 weight is stored compressed, and unpacked as it is read.",
    Pat((INT8_CONV, INT8_MATMUL), "cube"),
    round="second",
    priority=5260,
    required_flag="enable_compress_weight",
)
def compress_weights(match: Match) -> None:
    weight, cube = _load_packable_weight(match), match["cube"]
    if (size_bytes := cube.get_input_desc(1).storage_bytes) % _ALIGNMENT_BYTES or not size_bytes:
        raise Refusal(f"its weight has {size_bytes:,} bytes, which is not a multiple of {_ALIGNMENT_BYTES}")
    parts = compress_weight(weight)
    if (ratio := sum(part.nbytes for part in parts) / size_bytes) > _MAX_COMPRESSED_RATIO:
        raise Refusal(
            f"the weight of {cube.name} would still take {ratio:.0%} of its size, and "
            f"{_MAX_COMPRESSED_RATIO:.0%} is the limit"
        )
    reason = f"The weight of {cube.name} compresses to {ratio:.0%} of its {size_bytes:,} bytes."
    _replace_weight(match, cube, COMPRESSED, [(part, _get_plain_desc(part)) for part in parts], reason)
