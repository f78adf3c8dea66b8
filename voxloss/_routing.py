"""The choice between the kernels and the reference."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Iterator

from torch import Tensor

from ._torch_state import under_func_transform


class _Thread(threading.local):
    reference_only = False


_thread = _Thread()  # Never read it in traced code: Dynamo's guards get it wrong.


@contextlib.contextmanager
def reference_only() -> Iterator[None]:
    """Sends every eager call that this thread makes in the block to the reference."""
    before, _thread.reference_only = _thread.reference_only, True
    try:
        yield
    finally:
        _thread.reference_only = before


@functools.cache
def _warn_of_device(device_type: str) -> None:
    warnings.warn(
        f"voxloss has no kernels for {device_type} tensors, and uses voxloss.reference for them: "
        "the same results, at torch's speed and memory cost",
        stacklevel=2,
    )


def uses_reference(tensor: Tensor) -> bool:
    """Whether work on `tensor` goes to plain torch. Under Dynamo, call this inside an op."""
    if _thread.reference_only:
        return True
    backend = os.environ.get("VOXLOSS_BACKEND")
    if backend:
        if backend != "reference":
            raise ValueError(f"VOXLOSS_BACKEND must be 'reference' or unset, not {backend!r}")
        return True
    if tensor.is_cpu or tensor.is_cuda or tensor.is_meta:
        return under_func_transform()
    _warn_of_device(tensor.device.type)
    return True
