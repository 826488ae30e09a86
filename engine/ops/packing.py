"""Compressed and 2:4 sparse encodings of an int8 weight. Each consists of a data tensor and an index tensor."""

import itertools
import zlib

import numpy as np

from engine.ir.tensor import INT8, INT32, UINT8, Array, Shape

_BLOCK_BYTES = 32 * 1024


def compress_weight(weight: Array) -> tuple[Array, Array]:
    """Return independently compressed blocks and their end offsets.

    The device's codec is not public, so this uses Deflate.
    """
    raw = weight.tobytes()
    blocks = [zlib.compress(raw[start : start + _BLOCK_BYTES], 1) for start in range(0, len(raw), _BLOCK_BYTES)]
    return np.frombuffer(b"".join(blocks), INT8), np.cumsum([len(block) for block in blocks], dtype=INT32)


def _group_channels(weight: Array) -> Array:
    """Reshape a filter to [N, C / 4, 4, H, W], with C padded to fill whole bytes of the index."""
    n, c, *image = weight.shape
    return np.pad(weight, [(0, 0), (0, -c % 8), (0, 0), (0, 0)]).reshape(n, -1, 4, *image)


def is_2_4_sparse(weight: Array) -> bool:
    """Return whether at most two of every four input channels are non-zero."""
    return bool((np.count_nonzero(_group_channels(weight), axis=2) <= 2).all())


def encode_sparse_weight(weight: Array) -> tuple[Array, Array]:
    """Encode `weight` as values and an index.

    Of each four input channels, keep the first non-zero value among 0 to 2 and the last among 1 to 3, with a two-bit
    position for each.
    """
    groups = _group_channels(weight)
    first = (groups[:, :, :3] != 0).argmax(2, keepdims=True)
    last = 3 - (groups[:, :, :0:-1] != 0).argmax(2, keepdims=True)
    values = np.take_along_axis(groups, np.concatenate([first, last], 2), 2)
    values[:, :, 1:][first == last] = 0
    codes = (first | (last - 1) << 2)[:, :, 0].astype(UINT8)
    return values.reshape(len(weight), -1, *weight.shape[2:]), (codes[:, ::2] | codes[:, 1::2] << 4).view(INT8)


def decode_weight(data: Array, index: Array, shape: Shape, *, is_sparse: bool) -> Array:
    """Decode a sparse or compressed weight of `shape`."""
    if not is_sparse:
        blocks = (data[start:end].tobytes() for start, end in itertools.pairwise([0, *index.tolist()]))
        try:
            return np.frombuffer(b"".join(map(zlib.decompress, blocks)), INT8).reshape(shape)
        except zlib.error as error:
            raise ValueError("its compressed weight is damaged") from error
    n, c, *image = shape
    pairs = data.reshape(n, -1, 2, *image)
    index = index.astype(UINT8)
    codes = np.stack([index & 15, index >> 4], 2).reshape(n, -1, 1, *image)
    lanes = np.arange(4).reshape(4, 1, 1)
    groups = (lanes == codes & 3) * pairs[:, :, :1] + (lanes == (codes >> 2) + 1) * pairs[:, :, 1:]
    return np.asarray(groups.reshape(n, -1, *image)[:, :c])
