"""Volumetric BCE for pose estimation, in one call and in the memory of its gradient."""

from __future__ import annotations

import argparse

import torch
import torch.nn.functional as F
from peak_memory import measure_loss
from torch import Tensor

import voxloss


def heat_map(shape: tuple[int, ...]) -> Tensor:
    """A Gaussian blob around a joint, as `[1, *shape]`."""
    z, y, x = (torch.exp(-((torch.linspace(-8, 12, side)) ** 2) / 2) for side in shape)
    return (z[:, None, None] * y[:, None] * x)[None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real-size", action="store_true", help="1×200×192×192")
    shape = (200, 192, 192) if parser.parse_args().real_size else (50, 128, 128)
    torch.manual_seed(0)
    target = heat_map(shape)
    probabilities = torch.rand_like(target).requires_grad_()
    weight = (1 + 9 * target).to(torch.uint8)  # Voxels near the joint count up to ten times.

    losses = {
        "voxloss": lambda: voxloss.binary_cross_entropy(probabilities, target),
        "torch": lambda: F.binary_cross_entropy(probabilities, target),
        "voxloss, with a map": lambda: voxloss.binary_cross_entropy(
            probabilities, target, voxel_weight=weight
        ),
        "torch, with a map": lambda: (
            F.binary_cross_entropy(probabilities, target, weight, reduction="sum") / weight.sum()
        ),
    }
    print(f"probabilities {tuple(target.shape)}; gradient: {target.nbytes / 1e6:.1f} MB")
    for name, loss in losses.items():
        value, peak = measure_loss(loss, probabilities)
        print(f"{name + ':':21} loss {value:.5f}, peak {peak}")


if __name__ == "__main__":
    main()
