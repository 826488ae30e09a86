"""The geometry of a window that slides over an image, shared by convolution and pooling."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from engine.ir.tensor import UNKNOWN, Array, Shape

WINDOW_ATTRIBUTES = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")


class Overlap(NamedTuple):
    """On one axis, the windows whose element `kernel_index` is inside the image, and the elements that they read."""

    kernel_index: int
    output_slice: slice
    input_slice: slice


@dataclass(frozen=True)
class Window:
    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape
    output: Shape

    @staticmethod
    def from_attributes(
        image: Shape,
        kernel: Shape,
        *,
        strides: Shape | None = None,
        dilations: Shape | None = None,
        pads: Shape | None = None,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        is_pool: bool = False,
        **_: object,
    ) -> Window:
        rank = len(image)
        strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
        pads = pads if pads and auto_pad == "NOTSET" else (0,) * 2 * rank
        if not rank or not rank == len(kernel) == len(strides) == len(dilations) == len(pads) / 2:
            raise ValueError(f"its kernel, strides, dilations and pads do not all describe {rank} spatial axes")
        if min(*strides, *dilations) < 1 or min(pads) < 0:
            raise ValueError("strides and dilations must be positive, and pads must not be negative")
        axes = []
        for axis, (size, stride) in enumerate(zip(image, strides, strict=True)):
            before, after = pads[axis], pads[rank + axis]
            span = (kernel[axis] - 1) * dilations[axis] + 1
            if UNKNOWN in (size, kernel[axis]):
                count = UNKNOWN
            elif auto_pad.startswith("SAME"):
                count = -(-size // stride)
                before, after = split_padding(max(0, (count - 1) * stride + span - size), auto_pad)
            else:
                slack = size + before + after - span
                # A pool's window may exceed the padded image. onnxruntime then rounds the quotient toward zero.
                rounds_up = ceil_mode or (is_pool and slack < 0)
                count = (-(-slack // stride) if rounds_up else slack // stride) + 1
                if ceil_mode and (count - 1) * stride >= size + before:
                    count -= 1  # a window may not start in the padding at the far end
                if count < (0 if is_pool else 1):
                    raise ValueError(f"a window of {span} does not fit in {size + before + after} elements")
            axes.append((before, after, count))
        return Window(kernel, strides, dilations, *zip(*axes, strict=True))

    def find_overlaps(self, axis: int, size: int) -> list[Overlap]:
        """Return the overlaps on spatial `axis` of an image of `size`. The cost does not grow with the padding."""
        stride, dilation, count = self.strides[axis], self.dilations[axis], self.output[axis]
        overlaps = []
        for kernel_index in self._iter_kernel_indices(axis, size):
            offset = kernel_index * dilation - self.before[axis]
            if outputs := find_indices_inside(offset, stride, count, size):
                inputs = slice(offset + outputs[0] * stride, offset + outputs[-1] * stride + 1, stride)
                overlaps.append(Overlap(kernel_index, slice(outputs.start, outputs.stop), inputs))
        return overlaps

    def _iter_kernel_indices(self, axis: int, size: int) -> Iterator[int]:
        """Yield, in ascending order, a superset of the kernel indices that some window has inside the image."""
        if self.kernel[axis] <= self.output[axis]:
            yield from range(self.kernel[axis])
            return
        stop = 0
        for output_index in reversed(range(self.output[axis])):
            offset = output_index * self.strides[axis] - self.before[axis]
            indices = find_indices_inside(offset, self.dilations[axis], self.kernel[axis], size)
            yield from range(max(indices.start, stop), indices.stop)
            stop = max(stop, indices.stop)

    def count_elements(self, axis: int, size: int, include_pads: bool) -> Array:
        """Return the size of each window on `axis`, without the part that ceil_mode lets extend past the pads."""
        starts = np.arange(self.output[axis]) * self.strides[axis]
        low = 0 if include_pads else self.before[axis]
        high = self.before[axis] + size + (self.after[axis] if include_pads else 0)
        first, stop = (
            np.clip(-((starts - bound) // self.dilations[axis]), 0, self.kernel[axis]) for bound in (low, high)
        )
        return np.asarray(stop - first)


def find_indices_inside(offset: int, step: int, count: int, size: int) -> range:
    """Return the indices below `count` for which `0 <= offset + index * step < size`."""
    return range(max(0, -(offset // step)), min(count, -((offset - size) // step)))


def split_padding(amount: int, auto_pad: str) -> tuple[int, int]:
    half = amount // 2
    return (half, amount - half) if auto_pad == "SAME_UPPER" else (amount - half, half)
