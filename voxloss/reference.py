"""The losses in plain torch: the same arguments, results and errors, with no compiled code.

They run on any device, at torch's speed and memory cost, and `inplace_backward` changes nothing.
`VOXLOSS_BACKEND=reference` makes all of voxloss work this way.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from . import _autograd, _formulas, _plans
from ._arguments import Denominator
from ._spec import Plan, Term

__all__ = ["binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy"]


def _pointwise(input: Tensor, plan: Plan) -> Tensor:
    if input.dim() > 1 and not torch.compiler.is_compiling():  # Dynamo refuses warnings.
        _autograd.warn_of_one_class(input.shape[1], plan.spec)
    loss = _formulas.sums(input, plan).pointwise
    assert loss is not None
    return loss


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    voxel_weight: Tensor | None = None,
    denominator: Denominator = None,
    if_empty: float = math.nan,
    inplace_backward: bool = False,
) -> Tensor:
    """`voxloss.cross_entropy` in plain torch."""
    unbatched = isinstance(input, Tensor) and input.dim() == 1
    if unbatched:
        input, target = _plans.as_batch_of_one(input, target)
    reduction = _plans.legacy_reduction(size_average, reduce, reduction)
    plan = _plans.cross_entropy(
        input,
        target,
        weight,
        ignore_index,
        reduction,
        label_smoothing,
        voxel_weight,
        denominator,
        if_empty,
    )
    loss = _pointwise(input, plan)
    return loss.reshape(()) if unbatched else loss


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    voxel_weight: Tensor | None = None,
    denominator: Denominator = None,
    if_empty: float = math.nan,
    inplace_backward: bool = False,
) -> Tensor:
    """`voxloss.binary_cross_entropy_with_logits` in plain torch."""
    reduction = _plans.legacy_reduction(size_average, reduce, reduction)
    plan = _plans.binary_cross_entropy(
        Term.SIGMOID,
        input,
        target,
        weight,
        pos_weight,
        ignore_index,
        reduction,
        voxel_weight,
        denominator,
        if_empty,
    )
    return _pointwise(input, plan)


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    ignore_index: int | None = None,
    voxel_weight: Tensor | None = None,
    denominator: Denominator = None,
    if_empty: float = math.nan,
    inplace_backward: bool = False,
) -> Tensor:
    """`voxloss.binary_cross_entropy` in plain torch."""
    reduction = _plans.legacy_reduction(size_average, reduce, reduction)
    plan = _plans.binary_cross_entropy(
        Term.PROBABILITY,
        input,
        target,
        weight,
        None,
        ignore_index,
        reduction,
        voxel_weight,
        denominator,
        if_empty,
    )
    return _pointwise(input, plan)
