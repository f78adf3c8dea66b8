"""From the overlap sums to a Dice-like loss in one small kernel.

The same few lines in torch would launch dozens, and on a GPU cost as much as the pass itself.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _formulas, _kernels
from ._derivatives import differentiate, kernels_suffice
from ._routing import uses_reference
from ._spec import Ratio


class RatioLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ratio: Ratio, overlap: Tensor, pointwise: Any, weight: Any) -> Tensor:
        loss, slopes = _kernels.ratio(overlap, pointwise, weight, ratio)
        ctx.save_for_backward(slopes, overlap, pointwise, weight)
        ctx.ratio = ratio
        return loss

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        slopes, *inputs = ctx.saved_tensors
        ratio, wanted = ctx.ratio, ctx.needs_input_grad[1:]
        if wanted[2] or not kernels_suffice(upstream):
            return None, *differentiate(
                lambda sums, term, weight: [_formulas.ratio_loss(sums, term, weight, ratio)],
                inputs,
                wanted,
                upstream,
            )
        (gradient,) = upstream
        d_pointwise = None
        if wanted[1]:
            scale = ratio.pointwise_scale
            d_pointwise = gradient if scale == 1 else gradient * scale
        return None, slopes * gradient, d_pointwise, None


def ratio_loss(
    overlap: Tensor, pointwise: Tensor | None, weight: Tensor | None, ratio: Ratio
) -> Tensor:
    """`overlap` is `[3, N, C]`, and `pointwise` a 0-d tensor of its dtype."""
    # A compiler fuses the plain formula by itself.
    if torch.compiler.is_compiling() or uses_reference(overlap):
        return _formulas.ratio_loss(overlap, pointwise, weight, ratio)
    return RatioLoss.apply(ratio, overlap, pointwise, weight)  # type: ignore[no-untyped-call,no-any-return]
