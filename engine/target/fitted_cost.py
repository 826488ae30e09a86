"""Kernel times fitted to measurements: an overhead, plus the longer of cube time and memory time.

The logarithm of each of the three terms is a weighted sum of constants, one for each feature of the kernel. Features
range from general to specific, so an op type that was never measured still has the features of its class.
The feature names are the keys of calibration files, and must not change.
"""

import json
import math
import operator
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from engine.errors import OptionError, format_list

FORMAT_VERSION = 1
_CLASS_PATTERNS = {
    "attention": "Attention",
    "conv": "Conv[23]D|Deconv",
    "matmul": "Mat[Mm]ul|FullyConnection|Gemm",
    "pool": "Pool|Resize|Upsample",
    "reduce": "Reduce|Norm|Softmax|Loss|Arg(Max|Min)|Entropy|DynamicQuant",
    "irregular": "Gather|Scatter|Index|TopK|Sort|NonZero|Embedding|Iou|NMS|Cumsum|Unique",
    "move": "Trans(Data|pose)|Slice|Concat|Split|Pad|Tile|Broadcast|Expand|Strided|Tril|Triu|Pack",
}
_CUBE_CLASSES = ("attention", "conv", "matmul")
_MAX_CONSTANT = 20
# The initial values of every fit.
OVERHEAD_US = 2.0
PRODUCTS_PER_US = 1e8
BYTES_PER_US = 1e6

Constants = Mapping[str, Sequence[float]]  # by feature name, its coefficient in the logarithm of each term


class ProfiledTensor(NamedTuple):
    shape: tuple[int, ...]
    element_bytes: float  # of an element, in bytes


class ProfiledKernel(NamedTuple):
    """A kernel as a profile describes it."""

    chip: str
    op_type: str
    inputs: tuple[ProfiledTensor, ...]
    outputs: tuple[ProfiledTensor, ...]
    storage_format: str  # of the first input


@lru_cache(maxsize=1024)
def classify_op_type(op_type: str) -> str:
    return next((name for name, pattern in _CLASS_PATTERNS.items() if re.search(pattern, op_type)), "elementwise")


def _count_image_positions(shape: tuple[int, ...]) -> int:
    spatial_sizes = shape[2:-1] if len(shape) > 4 else shape[2:]  # the last axis of a blocked format is C0
    return shape[0] * math.prod(spatial_sizes)


def _estimate_product_count(kernel: ProfiledKernel) -> float:
    """Estimate the cube's multiplications from the shapes alone, because profiles have no attributes."""
    op_class = classify_op_type(kernel.op_type)
    shapes = [tensor.shape for tensor in kernel.inputs if len(tensor.shape) > 1][:2]
    if op_class not in _CUBE_CLASSES or len(shapes) < 2 or not kernel.outputs:
        return 0.0
    shapes.append(max((tensor.shape for tensor in kernel.outputs), key=math.prod))
    left_size, right_size, output_size = (float(math.prod(shape)) for shape in shapes)
    if op_class == "attention":  # the sequence is the longest axis other than the last
        return 2 * left_size * max(shapes[1][:-1])
    if op_class == "conv":  # the filter is applied at each position of the smaller image
        image_shapes = [shape for shape in shapes if len(shape) > 4] or [shapes[0], shapes[2]]
        position_count = min(map(_count_image_positions, image_shapes))
        lowest_rank_shape = min(shapes, key=len)
        ranks_differ = len(lowest_rank_shape) < max(map(len, shapes))
        return position_count * (math.prod(lowest_rank_shape) if ranks_differ else right_size)
    matrix_rank = 4 if "FRACTAL" in kernel.storage_format else 2
    batch_size = min(math.prod(shape[:-matrix_rank]) for shape in shapes)
    return math.sqrt(left_size * right_size * output_size / (batch_size or 1))


def compute_base_terms(kernel: ProfiledKernel) -> tuple[float, float, float]:
    """Return the overhead, the cube time and the memory time in microseconds, before the fitted factors."""
    input_sizes = [math.prod(tensor.shape) * tensor.element_bytes for tensor in kernel.inputs]
    output_bytes = sum(math.prod(tensor.shape) * tensor.element_bytes for tensor in kernel.outputs)
    if re.search("Gather|Slice", kernel.op_type):
        input_sizes = [min(size, output_bytes) for size in input_sizes]
    cube_us = _estimate_product_count(kernel) / PRODUCTS_PER_US
    return OVERHEAD_US, cube_us, (sum(input_sizes) + output_bytes) / BYTES_PER_US


def _compute_shape_features(kernel: ProfiledKernel, op_class: str) -> dict[str, float]:
    first_input = kernel.inputs[0] if kernel.inputs else ProfiledTensor((), 4)
    first_output = kernel.outputs[0] if kernel.outputs else first_input
    input_sizes = [math.prod(tensor.shape) for tensor in kernel.inputs]
    features = {f"width {first_input.element_bytes:g}": 1.0}
    if op_class == "elementwise":
        features["broadcast"] = float(len({size for size in input_sizes if size > 1}) > 1)
        features["scalar operand"] = float(1 in input_sizes[1:])
    else:
        row_length = first_input.shape[-1] if first_input.shape else 1
        row_bytes = row_length * first_input.element_bytes
        features["unaligned"] = float(row_bytes % 32 != 0)
        features["short rows"] = max(math.log(256 / max(row_bytes, 1)), 0) / 3
        features["long rows"] = max(math.log(max(row_length, 1) / 1024), 0) / 3
    size_ratio = max(math.prod(first_output.shape), 1) / max(max(input_sizes, default=1), 1)
    features["growth"] = math.tanh(math.log(size_ratio) / 2)
    if op_class == "move":
        features[f"rank {len(first_input.shape)} to {len(first_output.shape)}"] = 1.0
        features[kernel.storage_format] = 1.0
    log_size = math.log(max(compute_base_terms(kernel)[2], 0.01) / 10)  # 0 at 10 MB
    features["small"] = min(log_size, 0) / 4
    features["large"] = min(max(log_size, 0), 4) / 3
    return {name: value for name, value in features.items() if value}


def compute_kernel_features(kernel: ProfiledKernel) -> dict[str, float]:
    """Return the value of each feature of `kernel`. The part of a name before the colon is its category."""
    op_class = classify_op_type(kernel.op_type)
    base_type = re.sub(r"(V\d|D)+$", "", kernel.op_type)
    family = re.sub(r"(?<=\d{3}[A-Z]).*", "", kernel.chip)
    features = {
        "all:": 1.0,
        f"family:{family}": 1.0,
        f"class:{op_class}": 1.0,
        f"type:{base_type}": 1.0,
        f"kin:{family} {base_type}": 1.0,
        f"chip:{kernel.chip}": 1.0,
        f"own:{kernel.chip} {kernel.op_type}": 1.0,
        f"kin:{family} {op_class}": 1.0,
    }
    shape_features = _compute_shape_features(kernel, op_class)
    for scope in (op_class, base_type, f"{family} {base_type}"):
        for name, value in shape_features.items():
            features[f"fact:{scope} {name}"] = value
    return features


def compute_factors(kernel: ProfiledKernel, constants: Constants) -> list[float]:
    """Return the multiplier of each of the three base terms."""
    fitted = [(value, constants[name]) for name, value in compute_kernel_features(kernel).items() if name in constants]
    return [math.exp(min(sum(value * coefficients[term] for value, coefficients in fitted), 50)) for term in range(3)]


def predict_time_us(kernel: ProfiledKernel, constants: Constants) -> float:
    factors = compute_factors(kernel, constants)
    overhead_us, cube_us, memory_us = map(operator.mul, compute_base_terms(kernel), factors, strict=True)
    return float(overhead_us + max(cube_us, memory_us))


def format_calibration(constants: Constants, metadata: Mapping[str, object]) -> str:
    """Serialize a calibration file, with one line for each feature."""
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(values)}" for name, values in sorted(constants.items()))
    header = json.dumps({"stagescope_calibration": FORMAT_VERSION, **metadata}).removesuffix("}")
    return f'{header}, "constants": {{\n{lines}\n}}}}\n'


@lru_cache(maxsize=8)
def parse_calibration(text: str, path: str, chip_name: str) -> Constants:
    """Parse a calibration file, which must have been fitted to `chip_name`.

    Its schema is `{"stagescope_calibration": version, "chips": {name: statistics}, "constants": {feature: [overhead,
    cube, memory]}}`. Other keys are informational.
    """
    invalid_message = f"{path} is not a calibration of version {FORMAT_VERSION}, as `stagescope calibrate` writes them."
    try:
        document = json.loads(text)
        constants = {
            name: (float(overhead), float(cube), float(memory))
            for name, (overhead, cube, memory) in document["constants"].items()
        }
        is_in_range = all(abs(value) < _MAX_CONSTANT for values in constants.values() for value in values)
        if document["stagescope_calibration"] != FORMAT_VERSION or not is_in_range:
            raise OptionError(invalid_message)
        if chip_name not in document["chips"]:
            raise OptionError(f"{path} was fitted to {format_list(list(document['chips']))}, and not to {chip_name}.")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise OptionError(invalid_message) from error
    return constants
