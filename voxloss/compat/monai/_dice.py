"""MONAI's losses of the overlap sums alone."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ... import _arguments as check
from ... import _autograd
from ..._arguments import Denominator
from ..._formulas import ratio_terms
from ..._overlap import compound_loss, inverse_volumes
from ..._screening import screen
from ..._spec import Activation, Moments, Plan, Ratio, Spec, Sums, real_dtype
from ._base import SingleLoss, Weights, class_weights, option, refuse_no_space, warn

OtherActivation = Callable[[Tensor], Tensor] | None


class _OverlapLoss(SingleLoss):
    def _configure(
        self,
        sigmoid: bool,
        softmax: bool,
        other_act: OtherActivation,
        smooth_nr: float,
        smooth_dr: float,
        batch: bool,
        soft_label: bool,
    ) -> None:
        if other_act is not None and not callable(other_act):
            raise TypeError(f"other_act must be None or callable, not {type(other_act).__name__}")
        if bool(sigmoid) + bool(softmax) + (other_act is not None) > 1:
            raise ValueError("at most one of sigmoid, softmax and other_act may be set")
        self.sigmoid = sigmoid
        self.softmax = softmax
        self.other_act = other_act
        self.smooth_nr = float(smooth_nr)
        self.smooth_dr = float(smooth_dr)
        self.batch = batch
        self.soft_label = soft_label

    def _predicts_masks(self) -> bool:
        return bool(self.sigmoid)

    def _moments(self) -> int:
        return Moments.MINIMUM if self.soft_label else Moments.LINEAR

    def _activation(self, input: Tensor) -> int:
        if self.softmax and input.shape[1] != 1:
            return Activation.SOFTMAX
        if self.softmax:
            warn("input has one channel, so softmax=True is ignored")
        return Activation.SIGMOID if self.sigmoid else Activation.IDENTITY

    def _plan_all_voxels(self, input: Tensor, target: Tensor, voxel_weight: Tensor | None) -> Plan:
        check.check_input(input, min_rank=2)
        if not self.batch:
            refuse_no_space(input, "batch=False")
        spec = Spec(activation=self._activation(input), moments=self._moments())
        return self._plan_targets(spec, input, target, voxel_weight)

    def _plan(
        self,
        input: Tensor,
        target: Tensor,
        voxel_weight: Tensor | None = None,
        denominator: Denominator = None,
    ) -> Plan:
        return self._ignoring(self._plan_all_voxels(input, target, voxel_weight), input)

    def _why_unfusable(self) -> str | None:
        return None if self.other_act is None else "other_act"  # Unreduced scores are tiny too.

    def _evaluate(
        self,
        input: Tensor,
        target: Tensor,
        voxel_weight: Tensor | None = None,
        denominator: Denominator = None,
    ) -> Tensor:
        plan = self._plan_all_voxels(input, target, voxel_weight)
        if self._fades(input, plan.target):
            fade = self._fade(input, plan.target)
            p = self._activate(input.to(real_dtype(input)), plan, fade != 0) * fade
            spec = plan.spec._replace(activation=Activation.IDENTITY)
            sums = _autograd.sums(p, plan._replace(spec=spec, target=plan.target * fade))
        elif self.other_act is not None:
            plan = self._ignoring(plan, input)
            sums = _autograd.sums(self._activate(input, plan), plan)
        else:
            sums = _autograd.sums(input, self._ignoring(plan, input), self.inplace_backward)
        return self._finish(sums, plan, input)

    def _activate(self, input: Tensor, plan: Plan, counted: Tensor | None = None) -> Tensor:
        """The activation in plain torch, whose backward would spread an ignored voxel's NaN."""
        if plan.voxel_weight is not None or plan.spec.ignore_index is not None:
            weighted = screen(input, plan, raises=False).v != 0
            counted = weighted if counted is None else counted & weighted
        if counted is not None:
            input = torch.where(counted | input.isfinite(), input, 0)
        if self.other_act is None:
            if plan.spec.activation == Activation.SOFTMAX:
                return input.softmax(1)
            return input.sigmoid() if self.sigmoid else input
        activated = self.other_act(input)
        check.check_input(activated, name="the result of other_act")
        if activated.shape != input.shape:
            raise ValueError(
                f"other_act must keep input's shape {check.shape_text(input.shape)}, but returned "
                f"{check.shape_text(activated.shape)}"
            )
        return activated

    def _ratio(self, input: Tensor) -> Ratio:
        """Plain Dice."""
        return Ratio(
            smooth_top=self.smooth_nr,
            smooth_bottom=self.smooth_dr,
            first_class=self._first_class(input),
            batch=bool(self.batch),
            mean=self.reduction == "mean",
        )

    def _reduce(self, sums: Sums, weight: Tensor | None, ratio: Ratio, new_axes: int) -> Tensor:
        """Unreduced scores get `new_axes` trailing axes of size 1."""
        if self.reduction != "none":
            return compound_loss(sums, weight, ratio)
        assert sums.overlap is not None
        terms = ratio.scale * ratio_terms(sums.overlap, weight, ratio)
        terms = terms.reshape(*terms.shape, *[1] * new_axes)
        return terms if sums.pointwise is None else terms + ratio.pointwise_scale * sums.pointwise


class DiceLoss(_OverlapLoss):
    """`monai.losses.DiceLoss`, fused. See `voxloss.compat.monai` for what is added."""

    class_weight: Tensor | None

    def __init__(
        self,
        include_background: bool = True,
        to_onehot_y: bool = False,
        sigmoid: bool = False,
        softmax: bool = False,
        other_act: OtherActivation = None,
        squared_pred: bool = False,
        jaccard: bool = False,
        reduction: str = "mean",
        smooth_nr: float = 1e-5,
        smooth_dr: float = 1e-5,
        batch: bool = False,
        weight: Weights = None,
        soft_label: bool = False,
        ignore_index: int | None = None,
        *,
        inplace_backward: bool = False,
    ) -> None:
        super().__init__(include_background, to_onehot_y, reduction, ignore_index, inplace_backward)
        self._configure(sigmoid, softmax, other_act, smooth_nr, smooth_dr, batch, soft_label)
        self.squared_pred = squared_pred
        self.jaccard = jaccard
        self.register_buffer("class_weight", class_weights(weight))

    def _moments(self) -> int:
        return Moments.SQUARED if self.squared_pred else super()._moments()

    def _weight(self, input: Tensor) -> Tensor | None:
        if input.shape[1] - self._first_class(input) == 1:
            return None  # MONAI drops the weight of a lone class.
        return self._per_kept_class("weight", self.class_weight, input)

    def _finish(self, sums: Sums, plan: Plan, input: Tensor) -> Tensor:
        return self._weighted_sum(sums, input, 1.0, 1.0)

    def _weighted_sum(
        self, sums: Sums, input: Tensor, scale: float, pointwise_scale: float
    ) -> Tensor:
        ratio = self._ratio(input)._replace(scale=scale, pointwise_scale=pointwise_scale)
        if self.jaccard:
            ratio = ratio._replace(per_i=-2.0, per_p=2.0, per_g=2.0)
        return self._reduce(sums, self._weight(input), ratio, input.dim() - 2)


class TverskyLoss(_OverlapLoss):
    """`monai.losses.TverskyLoss`, fused. See `voxloss.compat.monai` for what is added."""

    def __init__(
        self,
        include_background: bool = True,
        to_onehot_y: bool = False,
        sigmoid: bool = False,
        softmax: bool = False,
        other_act: OtherActivation = None,
        alpha: float = 0.5,
        beta: float = 0.5,
        reduction: str = "mean",
        smooth_nr: float = 1e-5,
        smooth_dr: float = 1e-5,
        batch: bool = False,
        soft_label: bool = False,
        ignore_index: int | None = None,
        *,
        inplace_backward: bool = False,
    ) -> None:
        super().__init__(include_background, to_onehot_y, reduction, ignore_index, inplace_backward)
        self._configure(sigmoid, softmax, other_act, smooth_nr, smooth_dr, batch, soft_label)
        self.alpha = check.number("alpha", alpha)
        self.beta = check.number("beta", beta)

    def _finish(self, sums: Sums, plan: Plan, input: Tensor) -> Tensor:
        ratio = self._ratio(input)._replace(
            top=1.0, per_i=1.0 - self.alpha - self.beta, per_p=self.alpha, per_g=self.beta
        )
        return self._reduce(sums, None, ratio, 0)


class GeneralizedDiceLoss(_OverlapLoss):
    """`monai.losses.GeneralizedDiceLoss`, fused. See `voxloss.compat.monai` for what is added."""

    def __init__(
        self,
        include_background: bool = True,
        to_onehot_y: bool = False,
        sigmoid: bool = False,
        softmax: bool = False,
        other_act: OtherActivation = None,
        w_type: str = "square",
        reduction: str = "mean",
        smooth_nr: float = 1e-5,
        smooth_dr: float = 1e-5,
        batch: bool = False,
        soft_label: bool = False,
        *,
        inplace_backward: bool = False,
    ) -> None:
        super().__init__(include_background, to_onehot_y, reduction, None, inplace_backward)
        self._configure(sigmoid, softmax, other_act, smooth_nr, smooth_dr, batch, soft_label)
        self.w_type = option("w_type", w_type, ("square", "simple", "uniform"))

    def _finish(self, sums: Sums, plan: Plan, input: Tensor) -> Tensor:
        assert sums.overlap is not None
        overlap = sums.overlap[:, :, self._first_class(input) :]
        if self.batch:
            overlap = overlap.sum(1, keepdim=True)
        if self.w_type != "uniform":
            overlap = overlap * inverse_volumes(overlap[2], 2 if self.w_type == "square" else 1)
        merged = Sums(None, overlap.sum(2, keepdim=True))
        ratio = self._ratio(input)._replace(first_class=0)
        return self._reduce(merged, None, ratio, input.dim() - 2)
