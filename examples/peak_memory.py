"""How the examples measure memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor


def _status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


class PeakMemory:
    """The most memory that a `with` block held, above what was held when it began.

    On a GPU that is torch's allocations. On the CPU it is all of the process's resident memory, or
    NaN on a system that does not report it as Linux does. Blocks must not be nested.
    """

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        self.megabytes = math.nan

    def __enter__(self) -> PeakMemory:
        self._before = math.nan
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            self._before = torch.cuda.memory_allocated(self.device)
            return self
        try:
            ctypes.CDLL("libc.so.6").malloc_trim(0)  # Or the block could reuse freed pages unseen.
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            self._before = _status_bytes("VmRSS")
        except OSError:
            pass
        return self

    def __exit__(self, *exception: object) -> None:
        if self.device.type == "cuda":
            self.megabytes = (torch.cuda.max_memory_allocated(self.device) - self._before) / 1e6
        elif not math.isnan(self._before):
            self.megabytes = (_status_bytes("VmHWM") - self._before) / 1e6

    def __str__(self) -> str:
        return f"{self.megabytes:,.1f} MB"


def measure_loss(loss: Callable[[], Tensor], input: Tensor) -> tuple[float, PeakMemory]:
    """The value of `loss()`, and the peak of its forward and backward passes."""
    torch.autograd.grad(loss(), input)  # A first call also loads code.
    with PeakMemory(input.device) as peak:
        value = loss()
        torch.autograd.grad(value, input)
    return value.item(), peak  # Not the tensor: freed later, it would hide part of another peak.
