"""One loss applied to a network's outputs at several resolutions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import _arguments as check
from ._unsigned import rearranged


def _nearest_voxels(size: int, wanted: int, device: torch.device) -> Tensor:
    """Asks torch, because at a tie the choice depends on how the device rounds."""
    positions = torch.arange(size, dtype=torch.float32, device=device).view(1, 1, -1)
    return F.interpolate(positions, size=wanted, mode="nearest-exact").view(-1).long()


def _take(tensor: Tensor, axis: int, which: Tensor | slice) -> Tensor:
    index: list[Any] = [slice(None)] * tensor.dim()
    index[axis] = which
    return rearranged(tensor, lambda values: values[tuple(index)])


def _resample(name: str, tensor: Tensor, output: Tensor) -> Tensor:
    """`tensor` at the resolution of `output`, in its own dtype. Whole ratios give a view."""
    if tensor.dim() not in (output.dim(), output.dim() - 1):
        raise ValueError(
            f"{name} has shape {check.shape_text(tensor.shape)}, which cannot be resampled for an "
            f"output of shape {check.shape_text(output.shape)}: expected {output.dim()} "
            f"dimensions, or {output.dim() - 1} without the class axis"
        )
    uneven = []
    for axis in range(2 - output.dim(), 0):
        size, wanted = tensor.shape[axis], output.shape[axis]
        if size == wanted or (size == 1 and name == "voxel_weight"):  # The loss broadcasts that.
            continue
        if size == 0 or wanted == 0:
            raise ValueError(
                f"{name} of shape {check.shape_text(tensor.shape)} cannot be resampled for an "
                f"output of shape {check.shape_text(output.shape)}, because one of them is empty"
            )
        if size % wanted == 0:
            step = size // wanted
            tensor = _take(tensor, axis, slice(step // 2, None, step))
        else:
            uneven.append(axis)
    for axis in uneven:
        voxels = _nearest_voxels(tensor.shape[axis], output.shape[axis], tensor.device)
        tensor = _take(tensor, axis, voxels)
    return tensor


def _for_each_output(name: str, given: Any, outputs: Sequence[Tensor]) -> Sequence[Any]:
    if isinstance(given, (list, tuple)):
        if len(given) != len(outputs):
            raise ValueError(
                f"{name} is a list of {len(given)}, but there are {len(outputs)} outputs; "
                "give one for each output, or a single tensor"
            )
        return given
    if given is not None:
        check.check_is_tensor(name, given)
    return [given] * len(outputs)


def _check_same_grid(target: Tensor, voxel_weight: Tensor, axes: int) -> None:
    """Resampling would hide the mismatch from the loss."""
    for axis in range(-min(axes, target.dim(), voxel_weight.dim()), 0):
        if voxel_weight.shape[axis] not in (1, target.shape[axis]):
            raise ValueError(
                f"voxel_weight has shape {check.shape_text(voxel_weight.shape)}, but target has "
                f"shape {check.shape_text(target.shape)}; their spatial sizes must agree, or be 1"
            )


class DeepSupervision(nn.Module):
    """The weighted sum of `loss` over a list of outputs.

    Args:
        loss: called as `loss(output, target)`, or `loss(output, target, voxel_weight)`. It may
            be a list with a module for each output, such as one `FusedHead` per scale.
        weights: one for each output; by default 1, 1/2, 1/4 and so on. They are not normalised.
            An output of weight 0 is skipped, and so gets no gradient.
    """

    def __init__(
        self,
        loss: Callable[..., Tensor] | Sequence[nn.Module],
        weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.loss: Any = nn.ModuleList(loss) if isinstance(loss, (list, tuple)) else loss
        self.weights = None
        if weights is not None:
            self.weights = tuple(check.number("each of weights", weight) for weight in weights)
            if not any(self.weights):
                raise ValueError(f"weights needs a value that is not 0, but is {self.weights}")

    def forward(
        self,
        outputs: Sequence[Tensor] | Tensor,
        target: Sequence[Tensor] | Tensor,
        voxel_weight: Sequence[Tensor | None] | Tensor | None = None,
    ) -> Tensor:
        """`target` and `voxel_weight` are each a list with an entry per output, or one tensor.

        One tensor is resampled for each output, taking the voxels that `F.interpolate` takes with
        `mode="nearest-exact"`. A lone output that is not in a list, as many networks return in
        evaluation, has weight 1 and the first loss.
        """
        if isinstance(outputs, Tensor):
            outputs, weights = [outputs], [1.0]
            losses = [self.loss[0] if isinstance(self.loss, nn.ModuleList) else self.loss]
        else:
            weights, losses = self._weights_for(len(outputs)), self._losses_for(len(outputs))
        targets = _for_each_output("target", target, outputs)
        maps = _for_each_output("voxel_weight", voxel_weight, outputs)

        terms = []
        for loss, weight, output, level_target, level_map in zip(
            losses, weights, outputs, targets, maps, strict=True
        ):
            if weight == 0:
                continue
            check.check_input(output, min_rank=2, name="each output")
            if isinstance(target, Tensor):
                level_target = _resample("target", target, output)
            if isinstance(voxel_weight, Tensor) and voxel_weight.dim() != 0:
                if isinstance(target, Tensor):
                    _check_same_grid(target, voxel_weight, output.dim() - 2)
                level_map = _resample("voxel_weight", voxel_weight, output)
            operands = (level_target,) if level_map is None else (level_target, level_map)
            term = loss(output, *operands)
            terms.append(term if weight == 1 else weight * term)
        return sum(terms[1:], terms[0])

    def _losses_for(self, outputs: int) -> list[Any]:
        if not isinstance(self.loss, nn.ModuleList):
            return [self.loss] * outputs
        if len(self.loss) != outputs:
            raise ValueError(f"there are {outputs} outputs, but {len(self.loss)} losses")
        return list(self.loss)

    def _weights_for(self, outputs: int) -> list[float]:
        if outputs == 0:
            raise ValueError("outputs is empty; expected a list of at least one tensor")
        if self.weights is None:
            return [0.5**level for level in range(outputs)]
        if len(self.weights) != outputs:
            raise ValueError(f"there are {outputs} outputs, but {len(self.weights)} weights")
        return list(self.weights)
