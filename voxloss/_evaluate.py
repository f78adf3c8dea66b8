"""The scores of whole arrays, in one call."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Literal

from . import _arguments as check
from . import _arrays, _scoring_arguments, _streaming
from ._arrays import Array
from ._scores import Scores, add_to, empty_tally, scores_of, tally_of
from ._spec import InputKind


def evaluate(
    input: Array,
    target: Array,
    *,
    voxel_weight: Array | None = None,
    max_bytes: float = _streaming.DEFAULT_MAX_BYTES,
    num_classes: int | None = None,
    activation: Literal["softmax", "sigmoid"] = "softmax",
    ignore_index: int | None = None,
    input_kind: Literal["logits", "probabilities", "labels"] | None = None,
    class_names: Sequence[str] | None = None,
    progress: bool = True,
) -> Scores:
    """What a `SegmentationMeter` would give for these arrays, which may be larger than memory.

    They are anything with `shape` and slicing: tensors, NumPy arrays and memmaps, h5py datasets,
    zarr arrays. Axis 0 counts samples, and a sample may be larger than `max_bytes`.

    Args:
        max_bytes: The most to read at a time, from all arrays together.
        num_classes: By default the input's channels. A map of predicted labels needs it.
        progress: Whether work that takes more than two seconds shows a bar.
    """
    first = _arrays.stand_in("input", input)
    second = _arrays.stand_in("target", target)
    third = None if voxel_weight is None else _arrays.stand_in("voxel_weight", voxel_weight)
    _scoring_arguments.check_options(activation, input_kind)
    if num_classes is None:
        labels = _scoring_arguments.kind_of(first, input_kind) == InputKind.LABELS
        if labels and activation == "softmax":
            raise ValueError("input holds predicted labels, so num_classes must be given")
        num_classes = first.shape[1] if first.dim() > 1 else 1
        if num_classes == 1 and activation == "softmax":
            raise ValueError(
                f"input of shape {check.shape_text(first.shape)} has one channel: for logits pass "
                "activation='sigmoid', and for predicted labels input_kind='labels' and num_classes"
            )
    classes = _scoring_arguments.classes(num_classes, activation)
    names = _scoring_arguments.class_names(class_names, classes)
    options = classes, activation, check.ignore_index(ignore_index), input_kind
    whole = _scoring_arguments.batch(first, second, third, *options)
    most = int(min(check.number("max_bytes", max_bytes), sys.maxsize))

    tally = empty_tally(classes, whole.sigmoid)
    for counts in _streaming.count(whole, (input, target, voxel_weight), most, progress):
        add_to(tally, tally_of(*counts))
    return scores_of(tally, names)
