"""A loss as data: what the kernels and the reference are both asked to compute.

The codes are plain ints, because they pass through op schemas. csrc/core/problem.h repeats them.
"""

from __future__ import annotations

import math
from typing import Final, NamedTuple

import torch
from torch import Tensor


class Term:
    """The pointwise term."""

    OFF: Final = 0
    SOFTMAX: Final = 1  # Cross-entropy; focal when gamma is not 0.
    SIGMOID: Final = 2
    SIGMOID_FOCAL: Final = 3
    PROBABILITY: Final = 4


class Activation:
    """What turns the input into the p of the overlap sums."""

    OFF: Final = 0
    SOFTMAX: Final = 1
    SIGMOID: Final = 2
    IDENTITY: Final = 3


class Moments:
    """What the three overlap sums add up."""

    LINEAR: Final = 0  # p t, p, t
    SQUARED: Final = 1  # p t, p², t²
    MINIMUM: Final = 2  # (|p| + |t| - |p - t|) / 2, |p|, |t|


class Reduction:
    """What becomes of the pointwise term. All but the first two are means, named by divisor."""

    NONE: Final = 0
    SUM: Final = 1
    WEIGHTED: Final = 2  # Σ v·w[y] for the softmax term with labels, otherwise as MULTIPLICITY.
    MULTIPLICITY: Final = 3  # Σ v, over voxels for the softmax term and otherwise over elements.
    VALID: Final = 4
    ALL: Final = 5
    BATCH: Final = 6
    GIVEN: Final = 7


class InputKind:
    """What a prediction that is being scored holds."""

    LOGITS: Final = 0
    PROBABILITIES: Final = 1
    LABELS: Final = 2


class Spec(NamedTuple):
    """The options that are not tensors, in the order that the ops take them."""

    term: int = Term.OFF
    activation: int = Activation.OFF
    moments: int = Moments.LINEAR
    reduction: int = Reduction.SUM
    dense: bool = False
    ignore_index: int | None = None
    first_class: int = 0  # Lower classes take no part in the pointwise term or its softmax.
    smoothing: float = 0.0
    gamma: float = 0.0
    alpha: float = -1.0  # SIGMOID_FOCAL scales by t·alpha + (1 - t)(1 - alpha), unless negative.
    if_empty: float = math.nan


SPEC_SCHEMA: Final = (
    "int term, int activation, int moments, int reduction, bool dense, int? ignore_index, "
    "int first_class, float smoothing, float gamma, float alpha, float if_empty"
)


class Plan(NamedTuple):
    """A checked call, less its input.

    `target` (if it holds labels) and `voxel_weight` have the input's rank or lack axis 1. `weight`
    is `[C]` for the softmax term; otherwise it and `pos_weight` broadcast from the last axis.
    """

    spec: Spec
    target: Tensor
    voxel_weight: Tensor | None = None
    weight: Tensor | None = None
    pos_weight: Tensor | None = None
    denominator: Tensor | None = None  # 0-d, for Reduction.GIVEN.


class Sums(NamedTuple):
    """What a pass over the input yields. Each is None if its half of the Spec is off."""

    pointwise: Tensor | None
    overlap: Tensor | None  # [3, N, C]: intersection, predicted, actual.


class Ratio(NamedTuple):
    """A Dice-like loss of the overlap sums I, P and G, plus a multiple of the pointwise term.

    score = (top·I + smooth_top) / max(per_i·I + per_p·P + per_g·G + smooth_bottom, floor)
    loss = scale · mean or sum of weight·(offset - score) + pointwise_scale · pointwise
    """

    top: float = 2.0
    smooth_top: float = 0.0
    per_i: float = 0.0
    per_p: float = 1.0
    per_g: float = 1.0
    smooth_bottom: float = 0.0
    floor: float = -math.inf
    offset: float = 1.0
    scale: float = 1.0
    pointwise_scale: float = 1.0
    first_class: int = 0  # `weight` has one value for each class from this one on.
    batch: bool = False  # Add the sums over samples before the ratio.
    mean: bool = True


RATIO_SCHEMA: Final = ", ".join(
    f"{type(default).__name__} {name}" for name, default in Ratio._field_defaults.items()
)


def switched_on(pointwise: Tensor | None, overlap: Tensor | None, spec: Spec) -> Sums:
    """The two as Sums, less the one whose half of `spec` is off."""
    return Sums(
        None if spec.term == Term.OFF else pointwise,
        None if spec.activation == Activation.OFF else overlap,
    )


def uses_softmax(spec: Spec) -> bool:
    return spec.term == Term.SOFTMAX or spec.activation == Activation.SOFTMAX


def real_dtype(input: Tensor) -> torch.dtype:
    """The dtype that losses of `input` are computed and returned in."""
    return torch.float64 if input.dtype == torch.float64 else torch.float32
