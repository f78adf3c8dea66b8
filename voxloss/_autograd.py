"""The one differentiable pass over the input that every loss is built on."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from . import _formulas, _inplace, _kernels
from ._derivatives import differentiate, kernels_suffice
from ._kernels import OPERANDS_SCHEMA
from ._library import composite_op, opaque_op
from ._routing import uses_reference
from ._spec import SPEC_SCHEMA, Plan, Spec, Sums, switched_on, uses_softmax

_TENSORS_SCHEMA = f"{OPERANDS_SCHEMA}, Tensor? denominator"

# How the Function reaches the kernels. Compiled graphs need functional ops; eager calls save the
# extra dispatch.
_EAGER, _OVERWRITE, _TRACED = range(3)

_NO_GRADIENTS: list[Tensor | None] = [None] * 5


def _plan(arguments: tuple[Any, ...]) -> Plan:
    """From the five tensors after the input, followed by the Spec's fields."""
    return Plan(Spec(*arguments[5:]), *arguments[:5])


def _present(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


_forward_op = opaque_op(
    f"_forward({_TENSORS_SCHEMA}, {SPEC_SCHEMA}) -> Tensor[]",
    lambda input, *rest: _present(*_kernels.forward(input, _plan(rest))),
)
_backward_op = opaque_op(
    f"_backward(Tensor totals, Tensor? d_pointwise, Tensor? d_overlap, {_TENSORS_SCHEMA}, "
    f"{SPEC_SCHEMA}) -> Tensor",
    lambda totals, d_pointwise, d_overlap, input, *rest: _kernels.backward(
        input, _plan(rest), totals, d_pointwise, d_overlap
    ),
)


class FusedLoss(torch.autograd.Function):
    """Takes the mode, the Plan, the input, and the Plan's tensors again for autograd to see.

    Returns the two Sums.
    """

    @staticmethod
    def forward(ctx: Any, mode: int, plan: Plan, input: Tensor, *rest: Any) -> tuple[Any, Any]:
        spec = plan.spec
        if mode == _TRACED:
            totals, *present = _forward_op(input, *rest, *spec)
            pointwise, overlap = switched_on(present[0], present[-1], spec)
        else:
            totals, pointwise, overlap = _kernels.forward(input, plan)
        ctx.save_for_backward(totals, input, *rest)
        ctx.set_materialize_grads(False)
        ctx.mode, ctx.spec = mode, spec
        return pointwise, overlap

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        totals, input, *rest = ctx.saved_tensors
        plan, mode = Plan(ctx.spec, *rest), ctx.mode
        _, _, wants_input, *wanted = ctx.needs_input_grad
        gradient, others = None, _NO_GRADIENTS
        if upstream[0] is None and upstream[1] is None:
            return None, None, gradient, *others

        fused = wants_input and kernels_suffice(upstream)
        if not fused or True in wanted:  # First, because the kernel may overwrite the input.
            wanted[0] = wanted[0] and plan.spec.dense  # The loss is a step function of labels.
            gradient, *others = differentiate(
                lambda x, *tensors: _formulas.sums(x, Plan(plan.spec, *tensors), raises=False),
                [input, *rest],
                [wants_input and not fused, *wanted],
                upstream,
            )
        if fused and mode == _TRACED:
            gradient = _backward_op(totals, *upstream, input, *rest, *plan.spec)
        elif fused:
            overwrite = mode == _OVERWRITE
            if overwrite:
                torch.autograd.graph.increment_version(input)
                overwrite = not _inplace.shares_storage(input, (*rest, *upstream))
            gradient = _kernels.backward(
                input, plan, totals, upstream[0], upstream[1], (), overwrite
            )
        return None, None, gradient, *others


def warn_of_one_class(classes: int, spec: Spec) -> None:
    if uses_softmax(spec) and classes == 1:
        warnings.warn(
            "input has one channel, so its softmax is always 1 and its cross-entropy always 0; "
            "for one foreground class use a sigmoid loss such as BCEWithLogitsLoss",
            stacklevel=2,
        )


def _run(input: Tensor, plan: Plan, mode: int) -> Sums:
    shape = input.shape
    if len(shape) > 1 and shape[1] == 1:
        warn_of_one_class(1, plan.spec)
    if uses_reference(input):
        return _formulas.sums(input, plan)
    if mode == _OVERWRITE and not _inplace.permits(input):
        mode = _EAGER
    return Sums(*FusedLoss.apply(mode, plan, input, *plan[1:]))  # type: ignore[no-untyped-call]


_sums_op = composite_op(
    f"sums({_TENSORS_SCHEMA}, {SPEC_SCHEMA}) -> Tensor[]",
    lambda input, *rest: _present(*_run(input, _plan(rest), _TRACED)),
)


def sums(input: Tensor, plan: Plan, inplace_backward: bool = False) -> Sums:
    """The pointwise term and the overlap sums of a checked call."""
    if torch.compiler.is_compiling():
        present = _sums_op(input, *plan[1:], *plan.spec)
        return switched_on(present[0], present[-1], plan.spec)
    return _run(input, plan, _OVERWRITE if inplace_backward else _EAGER)


def pointwise(input: Tensor, plan: Plan, inplace_backward: bool = False) -> Tensor:
    """The loss of a plan that has only a pointwise term."""
    loss = sums(input, plan, inplace_backward).pointwise
    assert loss is not None
    return loss
