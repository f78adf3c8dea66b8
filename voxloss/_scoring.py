"""The counts of one checked batch, whatever form its prediction and target have."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import _autograd, _counting
from ._arrays import plain
from ._scoring_arguments import Batch
from ._screening import with_class_axis
from ._spec import InputKind, Plan, Spec, Term

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Counts(NamedTuple):
    """All 0 after a fault on CUDA, so that adding them changes nothing."""

    confusion: Tensor
    per_sample: Tensor  # [3, N, C]: tp, tp + fp, tp + fn.
    totals: Tensor  # The loss's sum and weight.


def _count(batch: Batch) -> Counts:
    input, target, voxel_weight, rank = batch[:4]
    if batch.sigmoid:
        input = with_class_axis(input, rank)
    elif batch.kind == InputKind.LABELS and input.dim() == rank:
        # The kernel takes this channel for a spatial axis, which the others must then have too.
        if target.dim() < rank:
            input = input.squeeze(1)
        elif voxel_weight is not None:
            voxel_weight = with_class_axis(voxel_weight, rank)
    options = batch.classes, batch.kind, batch.sigmoid, batch.dense, batch.ignore_index
    return Counts(*_counting.count(input, target, voxel_weight, *options))


def _dense_loss(batch: Batch) -> Tensor:
    input, target = batch.input.detach(), batch.target.detach()
    voxel_weight = None if batch.voxel_weight is None else batch.voxel_weight.detach()
    if batch.kind == InputKind.LOGITS:
        plan = Plan(Spec(Term.SOFTMAX, dense=True), target, voxel_weight)
    else:  # -Σ t·log p is the BCE against 1, weighted by t.
        ones = input.new_ones(()).expand(input.shape)
        plan = Plan(Spec(Term.PROBABILITY, dense=True), ones, voxel_weight, weight=target)
    return _autograd.pointwise(input, plan)


def _count_against_dense_softmax_target(batch: Batch) -> Counts:
    """Counts against the target's argmax, and takes the loss from the target itself."""
    target, sound = batch.target, None
    if target.is_floating_point():
        labels = _counting.predict(target)
    else:
        if target.dtype != torch.bool:  # Scoring it against itself checks that it is 0 or 1.
            itself = batch._replace(input=target, kind=InputKind.LABELS, sigmoid=True)
            sound = _count(itself).totals[1] != 0
        labels = target.view(_SIGNED[target.element_size()]).argmax(1)
    confusion, per_sample, totals = _count(batch._replace(target=labels, dense=False))
    if batch.kind != InputKind.LABELS:
        loss = torch.where(totals[1] != 0, _dense_loss(batch).to(totals.device), 0)
        totals = torch.stack([loss.to(totals.dtype), totals[1]])
    if sound is None:
        return Counts(confusion, per_sample, totals)
    return Counts(confusion * sound, per_sample * sound, torch.where(sound, totals, 0))


def count(batch: Batch) -> Counts:
    batch = Batch(*[plain(x) if isinstance(x, Tensor) else x for x in batch])  # type: ignore[arg-type]
    dense_softmax = batch.dense and not batch.sigmoid
    counts = _count_against_dense_softmax_target(batch) if dense_softmax else _count(batch)
    if batch.kind == InputKind.LABELS:  # These voxels have no loss, so no mean over them has.
        counts.totals[0].masked_fill_(counts.totals[1] != 0, math.nan)
    return counts
