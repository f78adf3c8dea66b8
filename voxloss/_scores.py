"""Scores, and the sums that they are made from."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# Sums over samples, which add up across updates and ranks. A meter's state_dict is one of these,
# so the keys, shapes and dtypes are stored data.
Tally = dict[str, Tensor]


def empty_tally(classes: int, sigmoid: bool) -> Tally:
    shape = (classes, 2, 2) if sigmoid else (classes, classes)
    return {
        "confusion": torch.zeros(shape, dtype=torch.int64, device="cpu"),
        "case_count": torch.zeros(classes, dtype=torch.int64, device="cpu"),
        "case_dice_sum": torch.zeros(classes, dtype=torch.float64, device="cpu"),
        "loss_sum": torch.zeros((), dtype=torch.float64, device="cpu"),
        "loss_weight": torch.zeros((), dtype=torch.float64, device="cpu"),
    }


def tally_of(confusion: Tensor, per_sample: Tensor, totals: Tensor) -> Tally:
    """From the counts of whole samples."""
    hits, predicted, actual = per_sample.to(totals.device)
    dice = (2 * hits).double() / (predicted + actual).clamp(min=1)  # 0 if the class is absent.
    return {
        "confusion": confusion,
        "case_count": actual.count_nonzero(0),
        "case_dice_sum": dice.sum(0),
        "loss_sum": totals[0],
        "loss_weight": totals[1],
    }


def add_to(tally: Tally, more: Tally) -> None:
    for name, value in tally.items():
        value.add_(more[name].to(value.device))


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """How good a prediction is. Prints as a table.

    All are CPU tensors, float64 but for `confusion`, and NaN where undefined.

    Attributes:
        confusion: int64 `[C, C]`, or `[C, 2, 2]` for a sigmoid, indexed true then predicted.
        dice, iou, precision, recall: `[C]`, from the counts of all samples together.
        accuracy: The share of voxels (for a sigmoid, elements) that are right.
        case_dice: `[C]`, the mean of each sample's Dice over those whose target holds the class.
        loss: The mean cross-entropy or BCE of all samples as one batch; NaN for label maps.
        class_names: The table's row titles, if any were given.
    """

    confusion: Tensor
    dice: Tensor
    iou: Tensor
    precision: Tensor
    recall: Tensor
    accuracy: Tensor
    case_dice: Tensor
    loss: Tensor
    class_names: tuple[str, ...] | None = None

    def __repr__(self) -> str:
        columns = torch.stack([self.dice, self.iou, self.precision, self.recall, self.case_dice], 1)
        names = self.class_names or [str(index) for index in range(len(columns))]
        voxels = _margins(self.confusion)[2].tolist()
        rows = [["class", "dice", "iou", "precision", "recall", "case_dice", "voxels"]]
        for name, scores, count in zip(names, columns, voxels, strict=True):
            rows.append([name, *map(_figure, scores), f"{count:,}"])
        rows.append(["mean", *map(_figure, columns.nanmean(0)), ""])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for name, *cells in rows
        ]
        return "\n".join([*lines, f"accuracy {_figure(self.accuracy)}, loss {self.loss:.5g}"])


def _figure(score: Tensor) -> str:
    return "-" if math.isnan(score) else f"{score:.4f}"


def _margins(confusion: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each class: tp, tp + fp and tp + fn."""
    if confusion.dim() == 3:
        return confusion[:, 1, 1], confusion[:, :, 1].sum(1), confusion[:, 1].sum(1)
    return confusion.diagonal(), confusion.sum(0), confusion.sum(1)


def scores_of(tally: Tally, class_names: tuple[str, ...] | None) -> Scores:
    confusion = tally["confusion"]
    hits, predicted, actual = (margin.double() for margin in _margins(confusion))
    return Scores(
        confusion=confusion,
        dice=2 * hits / (predicted + actual),
        iou=hits / (predicted + actual - hits),
        precision=hits / predicted,
        recall=hits / actual,
        accuracy=confusion.diagonal(0, -2, -1).sum().double() / confusion.sum(),
        case_dice=tally["case_dice_sum"] / tally["case_count"],
        loss=tally["loss_sum"] / tally["loss_weight"],
        class_names=class_names,
    )
