"""The overlap sums, and the steps from them to a loss that Dice's relatives share."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from . import _arguments as check
from . import _autograd
from ._ratio import ratio_loss
from ._spec import Activation, Plan, Ratio, Spec, Sums, uses_softmax

ACTIVATIONS = {
    "softmax": Activation.SOFTMAX,
    "sigmoid": Activation.SIGMOID,
    "none": Activation.IDENTITY,
}


class Overlap(NamedTuple):
    """Sums over the voxels of each sample and class, each `[N, C]`."""

    intersection: Tensor  # Σ v·p·t
    predicted: Tensor  # Σ v·p
    actual: Tensor  # Σ v·t


def overlap(
    input: Tensor,
    target: Tensor,
    *,
    activation: Literal["softmax", "sigmoid", "none"] = "softmax",
    voxel_weight: Tensor | None = None,
    ignore_index: int | None = None,
) -> Overlap:
    """The differentiable sums that Dice and its relatives are made of, from one pass over `input`.

    >>> i, p, g = voxloss.overlap(logits, labels)
    >>> loss = 1 - (2 * i / (p + g)).mean()

    Args:
        input: `[N, C, *S]`.
        target: labels, `[N, *S]` or `[N, 1, *S]`, or a dense target of `input`'s shape.
        activation: what turns `input` into the probabilities p.
        voxel_weight: a voxel of weight k counts as if it occurred k times.
        ignore_index: voxels with this label add nothing. Without a softmax it also applies to the
            elements of a dense target.
    """
    check_choice("activation", activation, tuple(ACTIVATIONS))
    spec = Spec(activation=ACTIVATIONS[activation], ignore_index=ignore_index)
    sums = _autograd.sums(input, plan_for(spec, input, target, voxel_weight)).overlap
    assert sums is not None
    return Overlap(*sums.unbind(0))


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        listed = ", ".join([repr(choice) for choice in choices[:-1]])
        raise ValueError(f"{name} must be {listed} or {choices[-1]!r}, not {value!r}")


def plan_for(spec: Spec, input: Tensor, target: Tensor, voxel_weight: Tensor | None) -> Plan:
    """Checks the tensors of a call, and fills in `spec.dense` from the target's form."""
    check.check_input(input, min_rank=2)
    if input.shape[1] == 0:
        raise ValueError(f"input of shape {check.shape_text(input.shape)} has no classes")
    softmax = uses_softmax(spec)
    target = check.operand("target", target, input)
    if input.shape[1] == 1 and not softmax:
        target, dense = check.binary_target(target, input), True
    else:
        dense = check.is_dense(target, input, softmax)
    ignore_index = check.ignore_index(spec.ignore_index)
    if dense and softmax:
        check.dense_softmax_ignore_index(ignore_index)
        ignore_index = None
    spec = spec._replace(dense=dense, ignore_index=ignore_index)
    return Plan(spec, target, check.voxel_weight(voxel_weight, input, softmax))


def along_classes(values: Tensor | None, input: Tensor) -> Tensor | None:
    """One value per class, shaped to broadcast against `input`."""
    return None if values is None else values.reshape(-1, *[1] * (input.dim() - 2))


def compound_loss(sums: Sums, weight: Tensor | None, ratio: Ratio) -> Tensor:
    """The reduced overlap term plus the pointwise term, which may be absent or unreduced."""
    pointwise, overlap = sums
    assert overlap is not None
    if pointwise is None or pointwise.dim() == 0:
        return ratio_loss(overlap, pointwise, weight, ratio)
    return ratio_loss(overlap, None, weight, ratio) + ratio.pointwise_scale * pointwise


def inverse_volumes(actual: Tensor, power: int) -> Tensor:
    """Generalised Dice's class weights. An absent class gets the largest of its row's others, and
    a row with no class at all gets zeros."""
    absent = actual.detach().pow(-power).isinf()
    weights = torch.where(absent, 0, torch.where(absent, 1, actual).pow(-power))
    return torch.where(absent, weights.amax(-1, keepdim=True), weights)
