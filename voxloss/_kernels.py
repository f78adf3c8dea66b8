"""The kernels as Python functions: each allocates its outputs and calls one native op.

Nothing here is differentiable or checks arguments for the user's sake. C++ checks what memory
safety needs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._library import native_op
from ._spec import (
    RATIO_SCHEMA,
    SPEC_SCHEMA,
    Activation,
    InputKind,
    Plan,
    Ratio,
    Reduction,
    Spec,
    Term,
    real_dtype,
)

OPERANDS_SCHEMA = (
    "Tensor input, Tensor target, Tensor? voxel_weight, Tensor? weight, Tensor? pos_weight"
)

# Positions in the float64 totals of a forward pass. FACTOR is 1 / divisor, or 0 if that is 0.
LOSS_TOTAL, MASS_TOTAL, FACTOR = range(3)

# An operand's voxels may run over this many axes that cannot be merged.
_MAX_AXES = 6

_forward_into = native_op(
    f"_forward_into({OPERANDS_SCHEMA}, Tensor? denominator, int[] window, Tensor(a!) totals, "
    f"Tensor(b!)? pointwise, Tensor(c!)? overlap, {SPEC_SCHEMA}) -> ()"
)
_backward_into = native_op(
    f"_backward_into({OPERANDS_SCHEMA}, int[] window, Tensor totals, Tensor? d_pointwise, "
    f"Tensor? d_overlap, Tensor(a!) gradient, {SPEC_SCHEMA}) -> ()"
)
_ratio_into = native_op(
    "_ratio_into(Tensor overlap, Tensor? pointwise, Tensor? weight, Tensor(a!) loss, "
    f"Tensor(b!) slopes, {RATIO_SCHEMA}) -> ()"
)
_weigh_into = native_op(
    "_weigh_into(Tensor target, Tensor? voxel_weight, Tensor? weight, int? ignore_index, "
    "Tensor(a!) totals) -> ()"
)
_count_into = native_op(
    "_count_into(Tensor input, Tensor target, Tensor? voxel_weight, int kind, bool sigmoid, "
    "bool dense, int? ignore_index, Tensor(a!) confusion, Tensor(b!) per_sample, "
    "Tensor(c!) totals) -> ()"
)
_predict_into = native_op("_predict_into(Tensor input, Tensor(a!) labels) -> ()")


def is_channels_last(input: Tensor) -> bool:
    return input.dim() > 2 and not input.is_contiguous() and input.movedim(1, -1).is_contiguous()


def in_kernel_layout(input: Tensor) -> Tensor:
    """`input` if it is contiguous or channels-last, else a contiguous copy."""
    return input if input.is_contiguous() or is_channels_last(input) else input.contiguous()


def _with_few_axes(operand: Tensor | None, shape: Sequence[int]) -> Any:
    """For inputs of very high rank: `operand` with all its spatial axes in one run."""
    if operand is None or all(size == 1 for size in operand.shape[2 - len(shape) :]):
        return operand
    return operand.expand(*operand.shape[: 2 - len(shape)], *shape[2:]).contiguous()


def _operands(input: Tensor, plan: Plan, window: Sequence[int]) -> tuple[Any, ...]:
    if (len(window) - 2 if window else input.dim()) - 2 <= _MAX_AXES:
        return plan[1:5]
    shape = window[2:] or input.shape
    target, voxel_weight, weight, pos_weight = plan[1:5]
    if plan.spec.term != Term.SOFTMAX:
        weight = _with_few_axes(weight, shape)
    target, voxel_weight, pos_weight = (
        _with_few_axes(operand, shape) for operand in (target, voxel_weight, pos_weight)
    )
    return target, voxel_weight, weight, pos_weight


def forward(
    input: Tensor, plan: Plan, window: Sequence[int] = ()
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The totals, the pointwise term and the overlap sums.

    A `window` is `(first sample, first voxel, *whole shape)`: `input` is then that part of a larger
    tensor, with voxels in row-major order, while `plan` still describes the whole.
    """
    spec = plan.spec
    real = real_dtype(input)
    input = in_kernel_layout(input)
    totals = input.new_empty((3,), dtype=torch.float64)
    pointwise = overlap = None
    if spec.term == Term.OFF:
        pass
    elif spec.reduction != Reduction.NONE:
        pointwise = input.new_empty((), dtype=real)
    elif spec.term == Term.SOFTMAX:
        pointwise = input.new_empty((input.shape[0], *input.shape[2:]), dtype=real)
    else:
        pointwise = torch.empty_like(input, dtype=real)
    if spec.activation != Activation.OFF:
        overlap = input.new_empty((3, *input.shape[:2]), dtype=real)
    operands = _operands(input, plan, window)
    _forward_into(input, *operands, plan.denominator, window, totals, pointwise, overlap, *spec)
    return totals, pointwise, overlap


def backward(
    input: Tensor,
    plan: Plan,
    totals: Tensor,
    d_pointwise: Tensor | None,
    d_overlap: Tensor | None,
    window: Sequence[int] = (),
    overwrite: bool = False,
) -> Tensor:
    """The gradient of `input`, written over it if `overwrite`. Of `totals`, only FACTOR is read."""
    spec: Spec = plan.spec
    if d_pointwise is None:
        spec = spec._replace(term=Term.OFF, first_class=0)
        plan = plan._replace(spec=spec, weight=None, pos_weight=None)
    elif spec.reduction == Reduction.NONE and d_pointwise.dim() - 1 > _MAX_AXES:
        d_pointwise = d_pointwise.contiguous()
    if d_overlap is not None:
        d_overlap = d_overlap.contiguous()
    elif spec.activation != Activation.OFF:
        spec = spec._replace(activation=Activation.OFF)
    source = in_kernel_layout(input)
    if source is not input:
        gradient = source  # The copy is ours.
    elif overwrite:
        gradient = input.detach()
    else:
        gradient = torch.empty_like(input)
    operands = _operands(input, plan, window)
    _backward_into(source, *operands, window, totals, d_pointwise, d_overlap, gradient, *spec)
    return gradient


def ratio(
    overlap: Tensor, pointwise: Tensor | None, weight: Tensor | None, options: Ratio
) -> tuple[Tensor, Tensor]:
    """The loss, and its derivative by each of the overlap sums."""
    loss, slopes = overlap.new_empty(()), overlap.new_empty(overlap.shape)
    _ratio_into(overlap.contiguous(), pointwise, weight, loss, slopes, *options)
    return loss, slopes


def weigh(
    target: Tensor, voxel_weight: Tensor | None, weight: Tensor | None, ignore_index: int | None
) -> Tensor:
    """Totals whose MASS_TOTAL is Σ v·w[y]. The map has the labels' rank. Labels may be as large
    as `weight` is long, or without it anything below 2³¹ - 1."""
    if target.dim() - 1 > _MAX_AXES:
        target = target.contiguous()
        voxel_weight = None if voxel_weight is None else voxel_weight.expand_as(target).contiguous()
    totals = target.new_empty((3,), dtype=torch.float64)
    _weigh_into(target, voxel_weight, weight, ignore_index, totals)
    return totals


def count(
    input: Tensor,
    target: Tensor,
    voxel_weight: Tensor | None,
    classes: int,
    kind: int,
    sigmoid: bool,
    dense: bool,
    ignore_index: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The confusion counts; tp, tp + fp and tp + fn as `[3, N, C]`; and the totals.

    Softmax takes label targets only, and predicted labels as `[N, *S]` or `[N, 1, *S]` with the
    target and map in the same one of those two forms. After a fault all three results are 0.
    """
    if kind != InputKind.LABELS:
        input = in_kernel_layout(input)
    whole = input.unsqueeze(1).shape if kind == InputKind.LABELS and not sigmoid else input.shape
    if len(whole) - 2 > _MAX_AXES:
        input = input.contiguous()
        target, voxel_weight = (_with_few_axes(t, whole) for t in (target, voxel_weight))
    shape = (classes, 2, 2) if sigmoid else (classes, classes)
    confusion = input.new_empty(shape, dtype=torch.int64)
    per_sample = input.new_empty((3, input.shape[0], classes), dtype=torch.int64)
    totals = input.new_empty((2,), dtype=torch.float64)
    options = (kind, sigmoid, dense, ignore_index)
    _count_into(input, target, voxel_weight, *options, confusion, per_sample, totals)
    return confusion, per_sample, totals


def label_dtype(classes: int) -> torch.dtype:
    """The narrowest dtype that `predict` can hold so many classes in."""
    return torch.uint8 if classes <= 256 else torch.int16 if classes <= 2**15 else torch.int32


def predict(input: Tensor, out: Tensor | None = None) -> Tensor:
    """The argmax over axis 1 as `[N, *S]`. Each sample of `out` must be contiguous."""
    if out is None:
        out = input.new_empty((input.shape[0], *input.shape[2:]), dtype=label_dtype(input.shape[1]))
    _predict_into(in_kernel_layout(input), out)
    return out
