"""What the drop-ins for different libraries have in common."""

from __future__ import annotations

import torch
from torch import Tensor

from .._screening import with_class_axis
from .._spec import Plan


def on_device(values: Tensor | None, input: Tensor) -> Tensor | None:
    """A few constants, for libraries whose users never move the loss to the input's device."""
    return None if values is None else values.to(input.device, non_blocking=input.is_cuda)


def masked(voxel_weight: Tensor | None, counted: Tensor, rank: int) -> Tensor:
    """A checked map that is 0 wherever `counted` is False."""
    counted = with_class_axis(counted, rank)
    if voxel_weight is None:
        return counted
    return torch.where(counted, with_class_axis(voxel_weight, rank), voxel_weight.new_zeros(()))


def joined(pointwise: Plan, overlap: Plan) -> Plan:
    """One pass for two checked calls that read the same target and map in the same way."""
    spec = pointwise.spec._replace(activation=overlap.spec.activation, moments=overlap.spec.moments)
    return pointwise._replace(spec=spec)
