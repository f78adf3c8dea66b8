"""Trains a small 3D U-Net to label grey and white matter in a noisy brain volume.

The data is the ICBM 152 2009a template that ships inside nilearn, by the McConnell Brain Imaging
Centre, Montreal Neurological Institute, McGill University (Collins et al. 1999; Fonov et al. 2009
and 2011). Each voxel's label is the most probable of the template's own tissue maps.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from nilearn import datasets
from peak_memory import PeakMemory
from scipy import ndimage
from torch import Tensor
from tqdm import trange
from unet import UNet

import voxloss

CLASSES = ("other", "grey matter", "white matter")
# The template is mirror-symmetric, so left against right would test on the training data.
BACK, FRONT = slice(0, 128), slice(136, None)
NOISE, BIAS = 0.1, 0.1  # A standard deviation, and the most by which the gain strays from 1.
PATCH, BATCH = 32, 4

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


class Volume(NamedTuple):
    """Each is `[1, 1, X, Y, Z]`."""

    image: Tensor
    labels: Tensor
    weight: Tensor


def load_brain() -> tuple[Tensor, Tensor]:
    """The spoilt image, centred on 0, and uint8 labels. Thresholds would label the clean one."""
    loaders = (
        datasets.load_mni152_template,
        datasets.load_mni152_gm_template,
        datasets.load_mni152_wm_template,
    )
    clean, grey, white = (torch.tensor(load(1).get_fdata()).float()[None, None] for load in loaders)
    labels = torch.stack([1 - grey - white, grey, white], -1).argmax(-1).to(torch.uint8)
    knots = 1 + BIAS * (2 * torch.rand(1, 1, 4, 4, 4) - 1)
    bias = F.interpolate(knots, clean.shape[2:], mode="trilinear", align_corners=True)
    return 2 * (clean * bias + NOISE * torch.randn(clean.shape)) - 1, labels


def cut(image: Tensor, labels: Tensor, part: slice, device: torch.device) -> Volume:
    """That part along y, cropped to the brain, with a map that stresses tissue boundaries."""
    image, labels = image[:, :, :, part], labels[:, :, :, part]
    (box,) = ndimage.find_objects(labels[0, 0].clamp(max=1).numpy())
    x, y, z = (slice(s.start + (s.stop - s.start) % 2, s.stop) for s in box)  # Even sides.
    image, labels = image[..., x, y, z], labels[..., x, y, z]
    weight = voxloss.weights.border(labels, w0=2, sigma=1.5, background=None)
    return Volume(*(tensor.contiguous().to(device) for tensor in (image, labels, weight)))


def random_patches(volume: Volume) -> Volume:
    starts = [torch.randint(side - PATCH + 1, (BATCH,)).tolist() for side in volume.image.shape[2:]]
    boxes = [[slice(i, i + PATCH) for i in corner] for corner in zip(*starts, strict=True)]
    return Volume(*(torch.cat([tensor[..., x, y, z] for x, y, z in boxes]) for tensor in volume))


def train(criterion: Loss, volume: Volume, steps: int) -> UNet:
    network = UNet(channels=1, classes=len(CLASSES), filters=8).to(volume.image.device)
    network.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in (progress := trange(steps, desc="Training", mininterval=1)):
        image, labels, weight = random_patches(volume)
        loss = criterion(network(image), labels, weight)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    return network


def threshold(training: Volume, image: Tensor, blur: float) -> Tensor:
    """Labels `image` by the two thresholds that get the most training voxels right."""
    seen, unseen = (
        torch.from_numpy(ndimage.gaussian_filter(t[0, 0].cpu().numpy(), blur))[None, None]
        for t in (training.image, image)
    )
    labels, edges = training.labels.cpu(), torch.linspace(-2, 2, 201)
    below = [torch.histogram(seen[labels == c], edges).hist.cumsum(0) for c in range(3)]
    cuts = torch.stack([edges[1 + (below[c] - below[c + 1]).argmax()] for c in range(2)])
    return torch.bucketize(unseen, cuts).to(image.device, torch.uint8)


def torch_loss(logits: Tensor, labels: Tensor, weight: Tensor) -> Tensor:
    """What `voxloss.SegmentationLoss()` computes, in plain torch."""
    labels = labels.long()
    entropy = F.cross_entropy(logits, labels[:, 0], reduction="none")
    p, t = logits.softmax(1) * weight, torch.zeros_like(logits).scatter_(1, labels, 1)
    both, predicted, actual = (terms.sum((2, 3, 4)) for terms in (p * t, p, t * weight))
    dice = (2 * both + 1e-5) / (predicted + actual + 1e-5)
    return (entropy * weight[:, 0]).sum() / weight.sum() + 1 - dice.mean()


def compare_losses(losses: dict[str, Loss], logits: Tensor, volume: Volume) -> None:
    logits = logits.contiguous().requires_grad_()

    def step(loss: Loss) -> float:
        value = loss(logits, volume.labels, volume.weight)
        torch.autograd.grad(value, logits)
        return value.item()  # On a GPU this waits for the backward pass too.

    seconds: dict[str, list[float]] = {name: [] for name in losses}
    for _ in range(7):
        for name, loss in losses.items():
            start = time.perf_counter()
            step(loss)
            seconds[name].append(time.perf_counter() - start)
    shape = "×".join(map(str, logits.shape))
    print(
        f"\nThe loss alone, forward and backward, on {shape} logits ({logits.nbytes / 1e6:.0f} MB)"
    )
    print(f"{'':10}{'value':>10}{'time':>12}{'peak memory':>14}")
    for name, loss in losses.items():
        with PeakMemory(logits.device) as peak:
            value = step(loss)
        print(f"{name:10}{value:10.5f}{1e3 * statistics.median(seconds[name]):9.1f} ms{peak!s:>14}")
    print("They are the same function, so neither trains a more accurate network.")


def draw(volume: Volume, predictions: dict[str, Tensor], path: str) -> None:
    tissue = {"cmap": ListedColormap(["black", "#4c8fbd", "#f5efe0"]), "vmin": 0, "vmax": 2}
    panels: list[tuple[str, Tensor, dict[str, Any]]] = [
        ("held-out image", volume.image, {"cmap": "gray", "vmin": -1, "vmax": 1.2}),
        ("labels", volume.labels, tissue),
        ("weight map", volume.weight, {"cmap": "magma"}),
        *((name, labels, tissue) for name, labels in predictions.items()),
    ]
    _, _, width, depth, height = volume.image.shape
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    grid = figure.subplots(2, len(panels), height_ratios=[height / width, depth / width])
    for (coronal, axial), (title, tensor, style) in zip(grid.T, panels, strict=True):
        coronal.set_title(title)
        for axes, plane in [
            (coronal, tensor[0, 0, :, 12]),
            (axial, tensor[0, 0, :, :, height // 2]),
        ]:
            axes.imshow(plane.T.cpu().numpy(), origin="lower", interpolation="nearest", **style)
            axes.set_axis_off()
    figure.supxlabel("ICBM 152 2009a template: McConnell Brain Imaging Centre, MNI", size="small")
    figure.savefig(path, dpi=100)
    print(f"\nSlices are in {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--picture", default="demo.png", help="where to save the slices")
    options = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)

    print("Data: ICBM 152 2009a template, McConnell Brain Imaging Centre, MNI, McGill University")
    print(f"With noise and a bias field; the back trains and the front is held out. On: {device}")
    image, labels = load_brain()
    training, held_out = (cut(image, labels, part, device) for part in (BACK, FRONT))

    criterion = voxloss.SegmentationLoss()  # Cross-entropy plus Dice.
    network = train(criterion, training, options.steps)

    with torch.no_grad():
        logits = network(held_out.image)
    predictions = {
        "thresholds": threshold(training, held_out.image, blur=0),
        "blur, then thresholds": threshold(training, held_out.image, blur=1),
        "U-Net": logits.argmax(1, keepdim=True),
    }
    print(f"\n{'Held-out Dice':24}" + "".join(f"{name:>14}" for name in CLASSES))
    for name, predicted in predictions.items():
        scores = voxloss.evaluate(predicted, held_out.labels, num_classes=len(CLASSES))
        print(f"{name:24}" + "".join(f"{dice:14.3f}" for dice in scores.dice))

    compare_losses({"torch": torch_loss, "voxloss": criterion}, logits, held_out)
    draw(held_out, predictions, options.picture)


if __name__ == "__main__":
    main()
