"""Two processes, one weighted mean: DistributedDataParallel with a single process's gradients.

Each rank's own mean divides by its own weight, so a rank with few counted voxels gets too much say.
Dividing by the total over all ranks mends that. DDP then averages the gradients, so the total is
divided by the number of ranks.

    python examples/data_parallel.py
"""

import copy
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import voxloss

RANKS = 2
IGNORED = 255
CLASS_WEIGHT = torch.tensor([0.2, 1.0, 3.0])


def common_denominator(labels: Tensor, voxel_weight: Tensor) -> Tensor:
    total = voxloss.total_weight(
        labels, CLASS_WEIGHT, ignore_index=IGNORED, voxel_weight=voxel_weight
    )
    dist.all_reduce(total)
    return total / dist.get_world_size()


def whole_batch() -> tuple[Tensor, Tensor, Tensor]:
    """One sample for each rank. Little of the first is labelled."""
    images = torch.randn(RANKS, 1, 16, 16, 16)
    labels = torch.randint(3, (RANKS, 16, 16, 16), dtype=torch.uint8)
    labels[0, 1:] = IGNORED
    return images, labels, torch.rand(labels.shape)


def gradient_of(model: nn.Module, loss: Tensor) -> Tensor:
    model.zero_grad()
    loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def run_rank(rank: int, store: Path) -> None:
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, 3, 1))
    criterion = voxloss.CrossEntropyLoss(CLASS_WEIGHT, ignore_index=IGNORED)
    batch = whole_batch()
    expected = gradient_of(network, criterion(network(batch[0]), *batch[1:]))

    model = DistributedDataParallel(copy.deepcopy(network))
    images, labels, voxel_weight = (tensor[rank : rank + 1] for tensor in batch)
    for name, denominator in [
        ("each rank's own mean", None),
        ("common denominator", common_denominator(labels, voxel_weight)),
    ]:
        loss = criterion(model(images), labels, voxel_weight, denominator=denominator)
        error = (gradient_of(model, loss) - expected).norm() / expected.norm()
        if rank == 0:
            print(f"{name}: the gradient differs from one process's by {error:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(run_rank, (Path(directory) / "store",), nprocs=RANKS)
