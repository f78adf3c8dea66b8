"""Trains and scores a classifier on an HDF5 table that is never in memory whole."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import h5py
import torch
from peak_memory import PeakMemory
from torch import nn
from tqdm import tqdm

import voxloss


def batches(rows: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def write_table(group: h5py.Group, rows: int, rule: torch.Tensor, batch: int) -> None:
    features = group.create_dataset("features", (rows, len(rule)), "float32")
    target = group.create_dataset("target", (rows,), "uint8")
    for part in tqdm(batches(rows, batch), desc="Writing", delay=2):
        values = torch.rand(part.stop - part.start, len(rule)) - 0.5
        features[part] = values.numpy()
        target[part] = torch.bernoulli((values @ rule).sigmoid()).numpy()


def train(group: h5py.Group, batch: int) -> nn.Module:
    rows, width = group["features"].shape
    model, criterion = nn.Linear(width, 1), voxloss.BCEWithLogitsLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=1 / width**0.5)
    parts = batches(rows, batch)
    # Whole runs of rows are shuffled, because scattered rows are slow to read.
    for index in tqdm(torch.randperm(len(parts)).tolist(), desc="Training", delay=2):
        features, target = (
            torch.from_numpy(group[key][parts[index]]) for key in ("features", "target")
        )
        optimizer.zero_grad()
        criterion(model(features), target).backward()
        optimizer.step()
    return model


@torch.no_grad()
def score(model: nn.Module, group: h5py.Group, batch: int) -> voxloss.Scores:
    rows = len(group["target"])
    logits = group.create_dataset("logits", (rows, 1), "float32")
    for part in batches(rows, batch):
        logits[part] = model(torch.from_numpy(group["features"][part])).numpy()
    return voxloss.evaluate(logits, group["target"], activation="sigmoid", class_names=["positive"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real-size", action="store_true", help="700,000 × 2,100: 5.9 GB of disk")
    parser.add_argument("--directory", help="where to keep the table meanwhile")
    options = parser.parse_args()
    rows, width, batch = (700_000, 2_100, 2_000) if options.real_size else (20_000, 100, 200)
    torch.manual_seed(0)
    rule = 20 * torch.randn(width) / width**0.5

    with PeakMemory() as peak, tempfile.TemporaryDirectory(dir=options.directory) as directory:
        path = Path(directory, "table.h5")
        with h5py.File(path, "w") as file:
            write_table(file.create_group("training"), rows - rows // 10, rule, batch)
            write_table(file.create_group("held_out"), rows // 10, rule, batch)
            print(score(train(file["training"], batch), file["held_out"], batch))
        table_bytes = path.stat().st_size
    print(
        f"table of {rows:,} × {width:,}: {table_bytes / 1e6:,.0f} MB; peak {peak} above the imports"
    )


if __name__ == "__main__":
    main()
