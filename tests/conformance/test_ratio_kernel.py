"""The kernel that turns overlap sums into a Dice-like loss."""

import itertools

import pytest
import torch
from agreement import assert_agrees

from voxloss import _formulas
from voxloss._ratio import ratio_loss
from voxloss._spec import Ratio

RATIOS = {
    "dice": Ratio(smooth_top=1e-5, smooth_bottom=1e-5),
    "jaccard": Ratio(per_i=-2.0, per_p=2.0, per_g=2.0, smooth_bottom=1.0, scale=0.5),
    "tversky": Ratio(top=1.0, per_p=0.3, per_g=0.7, smooth_bottom=0.1, pointwise_scale=0.25),
    "floored": Ratio(floor=10.0, offset=0.0),
}


def value_and_gradients(function, ratio, overlap, pointwise, weight):
    leaves = [x.requires_grad_() for x in (overlap, pointwise) if x is not None]
    loss = function(overlap, pointwise, weight, ratio)
    return [x.cpu() for x in (loss.detach(), *torch.autograd.grad(3 * loss, leaves))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", RATIOS)
def test_every_option(backend, name, dtype):
    shapes = itertools.cycle([(1, 2), (3, 5), (5, 130), (0, 3), (2, 1)])
    for first_class, batch, mean, extras in itertools.product((0, 1), *[(False, True)] * 3):
        ratio = RATIOS[name]._replace(first_class=first_class, batch=batch, mean=mean)
        samples, classes = next(shapes)
        overlap = torch.rand(3, samples, classes) * torch.tensor([1, 9, 9]).view(3, 1, 1)
        overlap[1:] += overlap[0]
        weight = torch.rand(2 * (classes - first_class))[::2]
        tensors = (overlap, torch.rand(()), weight) if extras else (overlap, None, None)
        own = [x if x is None else x.to(backend.device, dtype, copy=True) for x in tensors]
        wide = [x if x is None else x.double() for x in tensors]
        for got, exact in zip(
            value_and_gradients(ratio_loss, ratio, *own),
            value_and_gradients(_formulas.ratio_loss, ratio, *wide),
            strict=True,
        ):
            assert got.dtype == dtype
            assert_agrees(got, exact, note=f"{ratio} {overlap.shape}")


def test_dice_by_hand(backend):
    overlap = torch.tensor([[[1.0, 3]], [[2, 4]], [[2, 4]]], device=backend.device)
    assert ratio_loss(overlap, None, None, Ratio()).item() == 1 - (2 / 4 + 6 / 8) / 2


@pytest.mark.parametrize("name", RATIOS)
def test_finite_differences(backend, name):
    def loss(overlap, pointwise, weight=None):
        return ratio_loss(overlap, pointwise, weight, RATIOS[name]._replace(first_class=1))

    overlap = torch.rand(3, 2, 3) + torch.tensor([0, 4.5, 4.5]).view(3, 1, 1)
    tensors = [
        x.to(backend.device, torch.float64).requires_grad_()
        for x in (overlap, torch.rand(()), torch.rand(2))
    ]
    assert torch.autograd.gradcheck(loss, tensors[:2])
    assert torch.autograd.gradcheck(loss, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, tensors, fast_mode=True)
