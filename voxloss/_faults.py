"""How the reference reports a bad value, in the same words as csrc/ops/fault_message.cpp."""

from __future__ import annotations

from typing import Any, Final

import torch
from torch import Tensor

from ._library import LIBRARY, opaque_op


class Fault:
    """Kinds of bad value, in the order in which they are looked for."""

    LABEL: Final = 0
    BINARY_TARGET: Final = 1
    PROBABILITY_TARGET: Final = 2
    VOXEL_WEIGHT: Final = 3
    PROBABILITY_INPUT: Final = 4
    PREDICTED_LABEL: Final = 5
    BINARY_INPUT: Final = 6


def _text(element: Tensor) -> str:
    """With enough digits to tell it from its neighbours."""
    value = element.item()
    if not isinstance(value, float):
        return str(int(value))
    if element.dtype != torch.float64:
        return f"{value:.9g}"
    return f"{value:.16g}" if float(f"{value:.16g}") == value else f"{value:.17g}"


def _error(kind: int, element: Tensor, position: tuple[int, ...], classes: int) -> Exception:
    value, text = element.item(), _text(element)
    found = f"holds {text} at position {position}, but"
    labels = f"labels must be whole numbers in [0, {classes})"
    advice = f"ignore_index={text}" if float(value).is_integer() else "an ignore_index"
    skip = f"To skip such voxels, pass {advice} or give them a voxel_weight of 0."
    if kind == Fault.LABEL:
        return IndexError(f"target {found} {labels}. {skip}")
    if kind == Fault.PREDICTED_LABEL:
        return IndexError(f"input {found} predicted {labels}.")
    if kind == Fault.BINARY_TARGET:
        return RuntimeError(f"target {found} an integer dense target must be 0 or 1. {skip}")
    if kind == Fault.PROBABILITY_TARGET:
        return RuntimeError(f"target {found} probabilities must be in [0, 1]. {skip}")
    if kind == Fault.VOXEL_WEIGHT:
        return RuntimeError(f"voxel_weight {found} weights must be finite and in [0, inf).")
    if kind == Fault.BINARY_INPUT:
        return RuntimeError(f"input {found} predicted labels must be 0 or 1.")
    return RuntimeError(f"input {found} probabilities must be in [0, 1]. Is it a logit?")


def _raise_first(bad: Tensor, values: Tensor, kind: int, classes: int) -> Tensor:
    if bad.any():
        index = bad.reshape(-1).to(torch.uint8).argmax()
        position = tuple(int(i) for i in torch.unravel_index(index, bad.shape))
        raise _error(kind, values[position], position, classes)
    return bad.clone()


_report = opaque_op(
    "_report(Tensor bad, Tensor values, int kind, SymInt classes) -> Tensor",
    _raise_first,
    lambda bad, *rest: torch.empty_like(bad),
)


def _report_nothing(info: Any, axes: Any, bad: Tensor, *rest: Any) -> tuple[Tensor, int | None]:
    return bad.clone(), axes[0]


torch.library.register_vmap(_report, _report_nothing, lib=LIBRARY)  # type: ignore[arg-type]


def report(bad: Tensor, values: Tensor, kind: int, classes: int) -> Tensor:
    """Raises for the first of `values` where `bad` is set; under vmap it cannot, and does not.

    Returns `bad`. Use that, or a compiled graph drops the check. `values` may lack its axis 1.
    """
    return _report(bad.reshape(values.shape), values.detach(), kind, classes).reshape(bad.shape)  # type: ignore[no-any-return]
