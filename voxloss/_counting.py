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
from ._routing import uses_reference

_Function = Callable[..., Any]


def _routed(schema: str, kernel: _Function, reference: _Function) -> _Function:
    def run(first: Tensor, *rest: Any) -> Any:
        return (reference if uses_reference(first) else kernel)(first, *rest)

    op = opaque_op(schema, run, fake=kernel)

    def call(*arguments: Any) -> Any:
        detached = [value.detach() if isinstance(value, Tensor) else value for value in arguments]
        return (op if torch.compiler.is_compiling() else run)(*detached)

    return call


_count = _routed(
    "_count(Tensor input, Tensor target, Tensor? voxel_weight, SymInt classes, int kind, "
    "bool sigmoid, bool dense, int? ignore_index) -> (Tensor, Tensor, Tensor)",
    _kernels.count,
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
