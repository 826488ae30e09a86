"""Tensor descriptors: the logical (origin) and device (storage) dtype, shape and format."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]

# GE's encodings of an unknown dimension and an unknown rank.
UNKNOWN = -1
UNKNOWN_RANK: Shape = (-2,)

UNDEFINED: DType = np.dtype("V0")
BOOL: DType = np.dtype(np.bool_)
UINT8: DType = np.dtype(np.uint8)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)

# The values of GE's DataType enum.
DTYPE_CODES = {
    "float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int16": 6, "uint16": 7, "uint32": 8, "int64": 9,
    "uint64": 10, "float64": 11, "bool": 12, "bfloat16": 27,
}  # fmt: skip
OTHER_DTYPE_CODE = 28

ND = "ND"
NCHW = "NCHW"
NC1HWC0 = "NC1HWC0"
FRACTAL_Z = "FRACTAL_Z"
FRACTAL_NZ = "FRACTAL_NZ"
NCDHW = "NCDHW"
NDC1HWC0 = "NDC1HWC0"
FRACTAL_Z_3D = "FRACTAL_Z_3D"
C1HWNCOC0 = "C1HWNCoC0"
IMAGE_FORMATS = {4: NCHW, 5: NCDHW}  # by rank
FILTER_FORMATS = (FRACTAL_Z, FRACTAL_Z_3D, C1HWNCOC0)
HEAVY_FORMATS = (NC1HWC0, FRACTAL_NZ, NDC1HWC0, *FILTER_FORMATS)


def is_number(dtype: DType) -> bool:
    """Return whether `dtype` is boolean, integer or floating-point, and not a string, complex or sequence type."""
    return dtype.kind in "biuf" or dtype.type.__module__ == "ml_dtypes"


def is_integer(dtype: DType) -> bool:
    return "int" in get_dtype_name(dtype)


def is_float(dtype: DType) -> bool:
    return "float" in get_dtype_name(dtype)


def is_float8(dtype: DType) -> bool:
    return get_dtype_name(dtype).startswith("float8")


@cache
def get_bit_width(dtype: DType) -> int:
    """Return the bits per element in files and on the device, which pack the sub-byte types that numpy pads."""
    if dtype.type.__module__ != "ml_dtypes":
        return 8 * dtype.itemsize
    if is_integer(dtype):
        return ml_dtypes.iinfo(dtype).bits
    return ml_dtypes.finfo(dtype).bits


def count_bytes(dtype: DType, shape: Shape) -> int:
    return -(-math.prod(shape) * get_bit_width(dtype) // 8)


def is_static(shape: Shape) -> bool:
    return not shape or min(shape) >= 0


def count_elements(dims: Iterable[int]) -> int:
    """Return the product of `dims`, or UNKNOWN if any is unknown."""
    shape = tuple(dims)
    return math.prod(shape) if is_static(shape) else UNKNOWN


def format_shape(shape: Shape) -> str:
    if shape == UNKNOWN_RANK:
        return "unknown shape"
    return "[" + ",".join("?" if size < 0 else str(size) for size in shape) + "]"


_DTYPE_NAMES: dict[DType, str] = {UNDEFINED: "unknown type"}


def get_dtype_name(dtype: DType) -> str:
    """Return `dtype.name`, cached: numpy recomputes it in Python on each access, and most reasons include it."""
    if dtype not in _DTYPE_NAMES:
        _DTYPE_NAMES[dtype] = dtype.name
    return _DTYPE_NAMES[dtype]


@dataclass(frozen=True, slots=True)
class TensorDesc:
    dtype: DType
    origin_dtype: DType
    origin_shape: Shape
    origin_format: str
    storage_shape: Shape
    storage_format: str
    groups: int = 1  # of a FRACTAL_Z filter

    @staticmethod
    def from_origin(dtype: DType, shape: Shape, origin_format: str = ND) -> TensorDesc:
        """Create a descriptor whose storage is the same as its origin."""
        return TensorDesc(dtype, dtype, shape, origin_format, shape, origin_format)

    @property
    def is_blocked(self) -> bool:
        """Whether the storage format is one of `HEAVY_FORMATS`."""
        return self.storage_format in HEAVY_FORMATS

    @property
    def is_known(self) -> bool:
        return self.dtype != UNDEFINED and is_static(self.origin_shape)

    @property
    def storage_bytes(self) -> int:
        return count_bytes(self.dtype, self.storage_shape)

    @property
    def layout(self) -> tuple[str, Shape, int]:
        return self.storage_format, self.storage_shape, self.groups

    def with_dtype(self, dtype: DType) -> TensorDesc:
        return TensorDesc(
            dtype,
            self.origin_dtype,
            self.origin_shape,
            self.origin_format,
            self.storage_shape,
            self.storage_format,
            self.groups,
        )

    def with_layout(self, storage_format: str, storage_shape: Shape, groups: int = 1) -> TensorDesc:
        return TensorDesc(
            self.dtype,
            self.origin_dtype,
            self.origin_shape,
            self.origin_format,
            storage_shape,
            storage_format,
            groups,
        )

    def with_origin_layout(self) -> TensorDesc:
        return self.with_layout(self.origin_format, self.origin_shape)

    def __str__(self) -> str:
        return f"{get_dtype_name(self.dtype)} {self.storage_format} {format_shape(self.storage_shape)}"


UNKNOWN_TENSOR = TensorDesc.from_origin(UNDEFINED, UNKNOWN_RANK)
