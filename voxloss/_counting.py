"""`count`, `predict` and `weigh` of _kernels.py, on any device and under torch.compile.

They take checked arguments, and nothing here is differentiable.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _counting_reference as _reference
from . import _kernels
from ._library import opaque_op
from ._routing import is_reference_only, uses_reference
from ._spec import InputKind

_Function = Callable[..., Any]


def _routed(schema: str, kernel: _Function, reference: _Function) -> _Function:
    def run(first: Tensor, *rest: Any) -> Any:
        return (reference if uses_reference(first) else kernel)(first, *rest)

    op = opaque_op(schema, run, fake=kernel)

    def call(*arguments: Any) -> Any:
        detached = [value.detach() if isinstance(value, Tensor) else value for value in arguments]
        if not torch.compiler.is_compiling():
            return run(*detached)
        # The op would run after a reference_only block has ended.
        return (reference if is_reference_only() else op)(*detached)

    return call


def _count_at_any_rank(
    input: Tensor,
    target: Tensor,
    voxel_weight: Tensor | None,
    classes: int,
    kind: int,
    sigmoid: bool,
    dense: bool,
    ignore_index: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    labels = kind == InputKind.LABELS
    shape = input.unsqueeze(1).shape if labels and not sigmoid else input.shape
    if len(shape) - 2 > _kernels._MAX_AXES:
        input = input.contiguous() if labels else input
        target, voxel_weight = (_kernels._with_few_axes(t, shape) for t in (target, voxel_weight))
    return _kernels.count(input, target, voxel_weight, classes, kind, sigmoid, dense, ignore_index)


_count = _routed(
    "_count(Tensor input, Tensor target, Tensor? voxel_weight, SymInt classes, int kind, "
    "bool sigmoid, bool dense, int? ignore_index) -> (Tensor, Tensor, Tensor)",
    _count_at_any_rank,
    _reference.count,
)
_predict = _routed("_predict(Tensor input) -> Tensor", _kernels.predict, _reference.predict)
_weigh = _routed(
    "_weigh(Tensor target, Tensor? voxel_weight, Tensor? weight, int? ignore_index) -> Tensor",
    _kernels.weigh,
    _reference.weigh,
)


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
    """The confusion counts; tp, tp + fp and tp + fn as `[3, N, C]`; and the loss's sum and mass.

    Softmax takes label targets only. After a fault on CUDA all three results are 0.
    """
    confusion, per_sample, totals = _count(
        input, target, voxel_weight, classes, kind, sigmoid, dense, ignore_index
    )
    return confusion, per_sample, totals


def predict(input: Tensor, out: Tensor | None = None) -> Tensor:
    """The argmax over axis 1 as `[N, *S]`. Each sample of `out` must be contiguous."""
    if out is not None and not torch.compiler.is_compiling() and not uses_reference(input):
        return _kernels.predict(input.detach(), out)
    labels: Tensor = _predict(input)
    return labels if out is None else out.copy_(labels)


def weigh(
    target: Tensor, voxel_weight: Tensor | None, weight: Tensor | None, ignore_index: int | None
) -> Tensor:
    """Totals whose MASS_TOTAL is Σ v·w[y], or NaN after a fault on CUDA."""
    totals: Tensor = _weigh(target, voxel_weight, weight, ignore_index)
    return totals
