"""Every question that only torch's private API answers, kept in one place."""

from __future__ import annotations

import torch
from torch import Tensor, nn


def under_func_transform() -> bool:
    return bool(torch._C._are_functorch_transforms_active())


def under_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_batched_gradient(gradient: Tensor) -> bool:
    """Whether `gradient` comes from `is_grads_batched`, whose vmap torch.func knows nothing of."""
    return bool(torch._C._functorch.is_legacy_batchedtensor(gradient))


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def has_hooks(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)
