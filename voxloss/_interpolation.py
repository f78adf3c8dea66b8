"""Chunks of a linearly resized tensor, made one axis at a time.

With the classes last, a step along one axis makes each voxel a weighted sum of a few rows of a
table, and so does its transpose. That is `embedding_bag`, which adds in a fixed order on every
device, has no TF32, and touches no row that it was not given.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _chunks
from ._chunks import Box, Logits, Source, Workspace, cut, empty_gradient, extent

# The indices and weights of one voxel take about as much room as this many classes.
_TABLE_WIDTH = 8

# Long rows are cheaper than many, but the CPU generates and keeps unrolled code for each length.
_LONGEST_ROW = 2048


class Axis(NamedTuple):
    """One spatial axis. Positions are exact fractions, so the host and the device agree on them."""

    source: int
    size: int
    align_corners: bool

    def _position(self, index: Any) -> tuple[Any, int]:
        """Where `index` falls in the source, as a numerator and a denominator."""
        if self.align_corners:
            return index * (self.source - 1), max(self.size - 1, 1)
        return index * (2 * self.source) + (self.source - self.size), 2 * self.size

    def reach(self, span: slice) -> slice:
        """The part of the source that `span` is made from."""
        first, unit = self._position(span.start)
        last, _ = self._position(span.stop - 1)
        return slice(max(first // unit, 0), min(-(-last // unit) + 1, self.source))

    def taps(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """For each voxel, two places in the source and their weights, as `[size, 2]` each."""
        position, unit = self._position(torch.arange(self.size, device=like.device))
        position = position.clamp(0, (self.source - 1) * unit)
        lower, past = position // unit, position % unit
        # A voxel that falls on one of the source's takes two halves of it. A weight of 0 for its
        # neighbour would turn -inf there into NaN.
        between = past != 0
        shares = torch.stack([unit - past, past], 1).to(like.dtype) / unit
        return torch.stack([lower, lower + between], 1), shares.where(between.unsqueeze(1), 0.5)


class Bags(NamedTuple):
    """A sparse matrix: row i has `weights` at `indices` from `offsets[i]` to the next offset."""

    indices: Tensor
    weights: Tensor
    offsets: Tensor

    @staticmethod
    def of_pairs(indices: Tensor, weights: Tensor) -> Bags:
        return Bags(indices.flatten(), weights.flatten(), 2 * _count(indices.numel() // 2, indices))

    def transposed(self, columns: int) -> Bags:
        """For a matrix of pairs."""
        ordered, order = self.indices.sort(stable=True)
        offsets = torch.searchsorted(ordered, _count(columns, ordered), out_int32=True)
        return Bags((order // 2).int(), self.weights[order], offsets)

    def block_diagonal(self, blocks: int, columns: int) -> Bags:
        if blocks == 1:
            return self
        block = _count(blocks, self.indices).unsqueeze(1)
        return Bags(
            self.indices.add(block, alpha=columns).view(-1),
            self.weights.repeat(blocks),
            self.offsets.add(block, alpha=len(self.indices)).view(-1),
        )


def _count(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, dtype=torch.int32, device=like.device)


def _rows_per_slice(voxels: int, classes: int) -> int:
    """Into how few equal rows of whole voxels a slice across an axis can be cut."""
    most = max(min(_LONGEST_ROW // classes, voxels), 1)
    return voxels // next(size for size in range(most, 0, -1) if voxels % size == 0)


def _axes(logits: Logits) -> list[Axis]:
    sizes = zip(logits.input.shape[2:], logits.shape[2:], strict=True)
    return [Axis(source, size, logits.align_corners) for source, size in sizes]


class Interpolation(Source):
    """Chunks are channels-last whatever the input's layout, and never of a half dtype."""

    def __init__(self, logits: Logits) -> None:
        self._logits = logits
        self._axes = _axes(logits)
        like = logits.stand_in()
        self._taps = [axis.taps(like) for axis in self._axes]
        self._workspace = Workspace(like.device)
        # Most chunks repeat their predecessor's step along every axis but one.
        self._last_steps: dict[tuple[int, bool], tuple[Any, int, Bags]] = {}

    @staticmethod
    def whole(logits: Logits) -> Tensor:
        x = logits.input.to(logits.dtype)
        for dim, axis in enumerate(_axes(logits), start=2):
            places, shares = axis.taps(x)
            shares = shares.view(axis.size, *[1] * (x.dim() - 1 - dim), 2)
            lower, upper = (x.index_select(dim, places[:, k]) * shares[..., k] for k in (0, 1))
            x = lower + upper
        return x

    def chunks(self) -> Iterator[tuple[Box, int]]:
        input, (samples, classes, *sizes) = self._logits.input, self._logits.shape
        if 0 in sizes:
            return
        # Along an axis that shrinks, a chunk is smaller than what it is made from.
        shrinkage = math.prod(max(axis.source / axis.size, 1) for axis in self._axes)
        width = (classes + _TABLE_WIDTH) * self._logits.dtype.itemsize * shrinkage
        for box in cut((samples, *sizes), int(_chunks.chunk_bytes(input.device) / width)):
            first_voxel = 0
            for span, size in zip(box[1:], sizes, strict=True):
                first_voxel = first_voxel * size + span.start
            yield box, first_voxel

    def make(self, box: Box) -> Tensor:
        part = self._part(self._logits.input, box)
        x = self._workspace.take("part", part.shape, self._logits.dtype).copy_(part)
        for axis in self._order(box):
            x = self._step(x, axis, box[axis + 1], transposed=False)
        return x.movedim(-1, 1)

    def start_gradients(self, wanted: Sequence[bool]) -> None:
        zeros = empty_gradient(self._logits.input, self._logits.dtype).zero_()
        self.gradients = [zeros, None, None]

    def take_back(self, box: Box, gradient: Tensor) -> None:
        x = gradient.movedim(1, -1)
        for axis in reversed(self._order(box)):
            x = self._step(x, axis, box[axis + 1], transposed=True)
        assert self.gradients[0] is not None
        self._part(self.gradients[0], box).add_(x)

    def _part(self, tensor: Tensor, box: Box) -> Tensor:
        """What a chunk reaches of the input or its gradient, with the classes last."""
        spans = (axis.reach(span) for axis, span in zip(self._axes, box[1:], strict=True))
        return tensor.movedim(1, -1)[(box[0], *spans)]

    def _order(self, box: Box) -> list[int]:
        """The axes to resize. Those along which the chunk shrinks go first. Then inner ones do,
        while the chunk is still small, because their rows are short and so cost most."""
        ranks = {
            index: (extent(span) >= extent(axis.reach(span)), -index)
            for index, (axis, span) in enumerate(zip(self._axes, box[1:], strict=True))
            if axis.source != axis.size
        }
        return sorted(ranks, key=ranks.__getitem__)

    def _step(self, x: Tensor, axis: int, span: slice, transposed: bool) -> Tensor:
        """Resizes one spatial axis of `x` from what `span` reaches to `span`, or the other way."""
        before, length, after = x.shape[: axis + 1], x.shape[axis + 1], x.shape[axis + 2 :]
        key, last = (span, x.shape), self._last_steps.get((axis, transposed))
        if last is None or last[0] != key:
            pieces = _rows_per_slice(math.prod(after[:-1]), after[-1])
            bags = self._matrix(axis, span, pieces, transposed)
            bags = bags.block_diagonal(math.prod(before), length * pieces)
            last = self._last_steps[axis, transposed] = key, pieces, bags
        _, pieces, (indices, weights, offsets) = last
        table = x.view(-1, math.prod(after) // pieces)
        rows = F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights)
        return rows.view(*before, -1, *after)

    def _matrix(self, axis: int, span: slice, pieces: int, transposed: bool) -> Bags:
        """The step along one line of slices, each of which is `pieces` rows of the table."""
        places, shares = (table[span].unsqueeze(1) for table in self._taps[axis])
        reach = self._axes[axis].reach(span)
        rows = (places - reach.start).int() * pieces + _count(pieces, places).unsqueeze(1)
        bags = Bags.of_pairs(rows, shares.expand_as(rows))
        return bags.transposed(extent(reach) * pieces) if transposed else bags
