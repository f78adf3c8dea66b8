"""Arrays as files give them: anything with `shape` and slicing, read block by block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor


class Array(Protocol):
    """A tensor, a NumPy array or memmap, an h5py dataset, a zarr array, or the like."""

    @property
    def shape(self) -> Sequence[int]: ...

    def __getitem__(self, key: Any, /) -> Any: ...


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "__getitem__")


def plain(tensor: Tensor) -> Tensor:
    """`tensor` without its subclass, whose metadata (MONAI's, say) would spread to counts."""
    return tensor if torch.compiler.is_compiling() else tensor.as_subclass(Tensor)


def read(name: str, array: Array, key: Sequence[slice] = ()) -> Tensor:
    """`array[key]` as a tensor, which shares its memory if torch can take that as it is."""
    if not is_array(array):
        raise TypeError(
            f"{name} must be a tensor or an array with shape and slicing, "
            f"not {type(array).__name__}"
        )
    values = (plain(array) if isinstance(array, Tensor) else array)[tuple(key)]
    if isinstance(values, Tensor):
        return plain(values).detach()
    block = np.asarray(values)
    if block.dtype.kind not in "biuf" or block.itemsize > 8:
        raise TypeError(f"{name} must hold real numbers of at most 64 bits, not {block.dtype}")
    # The flag disregards axes of size 1, but torch refuses a negative stride even there.
    if not (block.flags.carray and block.dtype.isnative and min(block.strides, default=0) >= 0):
        block = block.astype(block.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(block)


def stand_in(name: str, array: Array) -> Tensor:
    """A meta tensor of the array's shape, and of the dtype that reading it gives."""
    corner = read(name, array, [slice(0, 1) for _ in getattr(array, "shape", ())])
    return torch.empty(tuple(array.shape), dtype=corner.dtype, device="meta")


def strides_of(array: Array) -> Sequence[int]:
    """How far apart neighbours along each axis are stored, in any unit. Row-major if unknown."""
    strides = array.stride() if isinstance(array, Tensor) else getattr(array, "strides", None)
    if strides is not None:
        return [abs(stride) for stride in strides]
    return [math.prod(array.shape[axis + 1 :]) for axis in range(len(array.shape))]


def chunks_of(array: Array) -> Sequence[int]:
    """The shape of the pieces that a file can only read whole."""
    chunks = getattr(array, "chunks", None)
    if isinstance(chunks, tuple) and all(isinstance(size, int) for size in chunks):
        return chunks
    return [1] * len(array.shape)


def block_shape(
    shape: Sequence[int], strides: Sequence[int], chunks: Sequence[int], most: int
) -> list[int]:
    """A block of at most `most` elements that is cheap to read: whole chunks if one fits, and as
    long as possible along the axes whose elements lie closest together."""
    nearest_first = sorted(range(len(shape)), key=lambda axis: strides[axis])
    block = [1] * len(shape)
    for limits in (chunks, shape):  # Fill one chunk, then repeat it.
        for axis in nearest_first:
            grown = block[axis] * (most // math.prod(block))
            block[axis] = max(1, min(grown, limits[axis], shape[axis]))
    return block
