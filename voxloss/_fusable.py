"""What a loss module must offer for FusedHead and UpsampledLoss to run it in chunks."""

from __future__ import annotations

from torch import Tensor

from . import _autograd
from ._arguments import Denominator
from ._spec import Plan, Sums


class Fusable:
    """A loss that is a function of one pass's Sums."""

    inplace_backward: bool = False

    def _plan(
        self,
        input: Tensor,
        target: Tensor,
        voxel_weight: Tensor | None = None,
        denominator: Denominator = None,
    ) -> Plan:
        """Checks a call. `input` may be a stand-in: only its shape, dtype and device are read."""
        raise NotImplementedError

    def _finish(self, sums: Sums, plan: Plan, input: Tensor) -> Tensor:
        """The loss. Again `input` may be a stand-in."""
        assert sums.pointwise is not None
        return sums.pointwise

    def _why_unfusable(self) -> str | None:
        """The option, if any, that makes this loss more than a function of reduced Sums."""
        return "reduction='none'" if getattr(self, "reduction", None) == "none" else None

    def _predicts_masks(self) -> bool:
        """Whether each channel is a yes or no of its own, rather than one of exclusive classes."""
        return False

    def _evaluate(
        self,
        input: Tensor,
        target: Tensor,
        voxel_weight: Tensor | None = None,
        denominator: Denominator = None,
    ) -> Tensor:
        plan = self._plan(input, target, voxel_weight, denominator)
        return self._finish(_autograd.sums(input, plan, self.inplace_backward), plan, input)
