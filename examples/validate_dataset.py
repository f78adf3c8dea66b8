"""Validates a whole data set in the memory that thirty images take."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from peak_memory import PeakMemory
from torch import Tensor
from tqdm import tqdm

import voxloss

CLASSES = ("sky", "road", "building", "tree")
BATCH = 2


class Scenes:
    """Stands in for a loader and a network: windows on one large scene and its noisy logits."""

    def __init__(self, size: tuple[int, int]) -> None:
        self.size = size
        larger = [2 * side for side in size]
        fields = F.interpolate(torch.randn(BATCH, len(CLASSES), 8, 8), larger, mode="bilinear")
        self.labels = fields.argmax(1).to(torch.uint8)
        self.logits = 8 * fields + torch.randn_like(fields)

    def batches(self, images: int) -> Iterator[tuple[Tensor, Tensor]]:
        for _ in tqdm(range(images // BATCH), unit=" batches", delay=2, leave=False):
            starts = (int(torch.randint(side, ())) for side in self.size)
            y, x = (slice(i, i + side) for i, side in zip(starts, self.size, strict=True))
            yield self.logits[..., y, x].clone(), self.labels[..., y, x].clone()


def validate(scenes: Scenes, images: int) -> voxloss.Scores:
    meter = voxloss.SegmentationMeter(len(CLASSES), class_names=CLASSES)
    for logits, labels in scenes.batches(images):
        meter.update(logits, labels)
    return meter.compute()


def collect_then_validate(scenes: Scenes, images: int) -> voxloss.Scores:
    """The habit that runs out of memory."""
    logits, labels = (torch.cat(parts) for parts in zip(*scenes.batches(images), strict=True))
    return voxloss.evaluate(logits, labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real-size", action="store_true", help="up to 43,034 images of 284×481")
    real_size = parser.parse_args().real_size
    torch.manual_seed(0)
    scenes = Scenes((284, 481) if real_size else (71, 120))
    validate(scenes, BATCH)  # A first call also loads code.

    for images in (30, 300):
        with PeakMemory() as peak:
            collect_then_validate(scenes, images)
        print(f"collected, {images:6,} images: peak {peak}")
    for images in (30, 3_000, 43_034) if real_size else (30, 300):
        with PeakMemory() as peak:
            scores = validate(scenes, images)
        print(f"metered,   {images:6,} images: peak {peak}, {scores.confusion.sum():,} pixels")
    print(scores)


if __name__ == "__main__":
    main()
