"""The reference of the three counting kernels: the same results and errors in plain torch."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _formulas
from ._faults import Fault, report
from ._kernels import label_dtype
from ._screening import comparable, is_label, screen
from ._spec import InputKind, Plan, Spec, Term, real_dtype

# Without class weights, any label below this passes.
_MOST_CLASSES = 2**31 - 1


def predict(input: Tensor) -> Tensor:
    return input.argmax(1).to(label_dtype(input.shape[1])).contiguous()


def _over_classes(labels: Tensor, classes: int) -> Tensor:
    """A view of a label map in the shape of the logits that would go with it."""
    return labels.unsqueeze(1).expand(-1, classes, *labels.shape[1:])


def float64_sum(values: Tensor) -> Tensor:
    # Apple's GPUs have no float64, so the totals of other devices live on the CPU.
    if values.is_cpu or values.is_cuda or values.is_meta:
        return values.sum(dtype=torch.float64)
    return values.sum().cpu().double()


def weigh(
    target: Tensor, voxel_weight: Tensor | None, weight: Tensor | None, ignore_index: int | None
) -> Tensor:
    double = any(t is not None and t.dtype == torch.float64 for t in (voxel_weight, weight))
    nothing = target.new_empty((), dtype=torch.float64 if double else torch.float32)
    like = _over_classes(
        nothing.expand(target.shape), _MOST_CLASSES if weight is None else len(weight)
    )
    plan = Plan(Spec(Term.SOFTMAX, ignore_index=ignore_index), target, voxel_weight)
    labels, _, _, v = screen(like, plan)
    if weight is not None:
        w = weight.to(v.dtype)[labels]
        v = v * torch.where((v != 0) | w.isfinite(), w, 0)  # The map keeps its gradient at 0.
    mass = float64_sum(v)
    return torch.stack([torch.zeros_like(mass), mass, torch.ones_like(mass)])


def _tally(cells: Tensor, counted: Tensor, size: int) -> Tensor:
    """For each sample, how many counted voxels lie in each of `size` cells."""
    cells, counted = (t.unsqueeze(-1).flatten(1) for t in (cells, counted))
    return cells.new_zeros(cells.shape[0], size).scatter_add(1, cells, counted.long())


def _count_one_of_many(
    predicted: Tensor, actual: Tensor, counted: Tensor, classes: int
) -> tuple[Tensor, Tensor]:
    cells = (actual * classes + predicted).reshape(1, -1)
    confusion = _tally(cells, counted.reshape(1, -1), classes * classes).reshape(classes, classes)
    sums = ((actual, counted & (predicted == actual)), (predicted, counted), (actual, counted))
    return confusion, torch.stack([_tally(*pair, classes) for pair in sums])


def _count_each_class(predicted: Tensor, actual: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    def per_sample(mask: Tensor) -> Tensor:
        return (mask & counted).unsqueeze(-1).flatten(2).sum(2)

    cells = [per_sample(a & p).sum(0) for a in (~actual, actual) for p in (~predicted, predicted)]
    sums = [per_sample(mask) for mask in (predicted & actual, predicted, actual)]
    return torch.stack(cells, 1).reshape(-1, 2, 2), torch.stack(sums)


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
    label_map = kind == InputKind.LABELS and not sigmoid
    term = Term.SIGMOID if sigmoid else Term.SOFTMAX
    if kind == InputKind.PROBABILITIES:
        term = Term.PROBABILITY
    plan = Plan(Spec(term, dense=dense, ignore_index=ignore_index), target, voxel_weight)
    like = _over_classes(input, classes) if label_map else input
    actual, _, _, v = screen(like, plan)
    v = v.expand(like.shape) if sigmoid else v.amax(1, keepdim=True)

    if label_map:
        predicted = comparable(input).unsqueeze(1)
        wrong = ~is_label(predicted, classes)
        v = torch.where(
            report(wrong & (v != 0), input, Fault.PREDICTED_LABEL, classes), torch.nan, v
        )
        predicted = torch.where(wrong, 0, predicted).long()
    elif not sigmoid:
        predicted = input.argmax(1, keepdim=True)
    else:
        x = input.to(real_dtype(input))
        predicted = x > (0 if kind == InputKind.LOGITS else 0.5)
        if kind == InputKind.LABELS:
            wrong = (x != 0) & (x != 1) & (v != 0)
            v = torch.where(report(wrong, input, Fault.BINARY_INPUT, classes), torch.nan, v)

    if sigmoid:
        positive = actual > 0.5 if dense else _formulas.one_hot(actual, input)
        confusion, per_sample = _count_each_class(predicted, positive, v > 0)
    else:
        confusion, per_sample = _count_one_of_many(predicted, actual, v > 0, classes)

    if kind == InputKind.LABELS:
        losses = torch.zeros_like(v)
    elif kind == InputKind.PROBABILITIES and not sigmoid:
        surprise = -input.gather(1, actual).to(v.dtype).log().clamp(min=-100)
        losses = torch.where(v != 0, v * surprise, 0)
    else:
        total = _formulas.sums(input, plan, raises=False).pointwise
        assert total is not None
        losses = total
    totals = torch.stack([float64_sum(losses), float64_sum(v)])
    sound = ~v.isnan().any()  # Only under vmap does a fault get this far.
    return confusion * sound, per_sample * sound, torch.where(totals[1].isnan(), 0, totals)
