"""Checks of what is to be scored: the options, and what the shapes of one batch mean."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from . import _arguments as check
from ._arguments import shape_text
from ._spec import InputKind

_KINDS = {
    "logits": InputKind.LOGITS,
    "probabilities": InputKind.PROBABILITIES,
    "labels": InputKind.LABELS,
}


class Batch(NamedTuple):
    """A checked call. Each tensor has `rank` axes, or lacks axis 1."""

    input: Tensor
    target: Tensor
    voxel_weight: Tensor | None
    rank: int  # Of the logits that the input is, or would come from.
    classes: int
    kind: int
    sigmoid: bool
    dense: bool
    ignore_index: int | None


def positive_integer(name: str, value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return operator.index(value)


def check_options(activation: str, input_kind: str | None) -> None:
    if activation not in ("softmax", "sigmoid"):
        hint = "; for activated outputs pass input_kind='probabilities'"
        raise ValueError(f"activation must be 'softmax' or 'sigmoid', not {activation!r}{hint}")
    if input_kind not in (None, *_KINDS):
        raise ValueError(
            f"input_kind must be None, 'logits', 'probabilities' or 'labels', not {input_kind!r}"
        )


def classes(num_classes: Any, activation: str) -> int:
    count = positive_integer("num_classes", num_classes)
    if count == 1 and activation == "softmax":
        warnings.warn(
            "a softmax over one class is always right; for one foreground class, as trained with "
            "BCEWithLogitsLoss, pass activation='sigmoid'",
            stacklevel=3,
        )
    return count


def class_names(names: Sequence[str] | None, classes: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    if isinstance(names, str) or len(names) != classes:
        raise ValueError(
            f"class_names must hold {classes} names, one for each class, not {names!r}"
        )
    return tuple(str(name) for name in names)


def kind_of(input: Tensor, input_kind: str | None) -> int:
    if input_kind is None:
        return InputKind.LOGITS if input.is_floating_point() else InputKind.LABELS
    return _KINDS[input_kind]


def _check_channels(input: Tensor, classes: int, sigmoid: bool) -> None:
    if input.dim() > 1 and input.shape[1] == classes:
        return
    hint = "; if it is a map of predicted labels, pass input_kind='labels'"
    if sigmoid:
        hint = "; to score a map of class indices, pass activation='softmax', input_kind='labels'"
    raise ValueError(
        f"input has shape {shape_text(input.shape)} and dtype {input.dtype}, but {int(classes)} "
        f"classes need a shape of (N, {int(classes)}, ...){hint}"
    )


def _with_one_channel(input: Tensor, target: Tensor, voxel_weight: Tensor | None) -> Tensor:
    """`input` as `[N, 1, *S]`. An axis 1 of size 1 is the channel, unless others have more axes."""
    most = target.dim()
    if voxel_weight is not None and most == input.dim():
        most = max(most, voxel_weight.dim())
    has_channel = input.dim() > 1 and input.shape[1] == 1 and most <= input.dim()
    return input if has_channel else input.unsqueeze(1)


def _is_dense_beside_label_map(target: Tensor, input: Tensor, like: Tensor, classes: int) -> bool:
    samples, _, *spatial = like.shape
    labels, dense = (samples, *spatial), (samples, classes, *spatial)
    if target.shape == (like.shape if target.dim() == like.dim() else labels):
        return False
    if target.dim() == like.dim() and target.shape == dense:
        return True
    raise ValueError(
        f"target has shape {shape_text(target.shape)}, which does not fit the predicted labels of "
        f"shape {shape_text(input.shape)}: expected {shape_text(labels)}, {shape_text(like.shape)} "
        f"or a dense {shape_text(dense)}. If input is one-hot, make it floating and pass "
        "input_kind='probabilities'"
    )


def batch(
    input: Tensor,
    target: Tensor,
    voxel_weight: Tensor | None,
    classes: int,
    activation: str,
    ignore_index: int | None,
    input_kind: str | None,
) -> Batch:
    check.check_is_tensor("input", input)
    kind, sigmoid = kind_of(input, input_kind), activation == "sigmoid"
    if kind == InputKind.LABELS:
        input = check.operand("input", input, input)
    else:
        check.check_input(input)
    if input.dim() == 0:
        raise ValueError("input has shape (), but needs a batch axis")
    target = check.operand("target", target, input)
    if voxel_weight is not None:
        check.check_is_tensor("voxel_weight", voxel_weight)

    if kind == InputKind.LABELS and not sigmoid:
        like = _with_one_channel(input, target, voxel_weight)
        dense = _is_dense_beside_label_map(target, input, like, classes)
    elif sigmoid and classes == 1:  # Either may lack the channel.
        if target.dim() == input.dim() - 1:
            _check_channels(input, classes, sigmoid)
        check.binary_target(target, input)
        like, dense = _with_one_channel(input, target, voxel_weight), True
    else:
        _check_channels(input, classes, sigmoid)
        like, dense = input, check.is_dense(target, input, softmax=not sigmoid)
    if dense and not sigmoid:
        check.dense_softmax_ignore_index(ignore_index)
        ignore_index = None
    voxel_weight = check.voxel_weight(voxel_weight, like, softmax=not sigmoid)
    rank = like.dim()
    return Batch(input, target, voxel_weight, rank, classes, kind, sigmoid, dense, ignore_index)
