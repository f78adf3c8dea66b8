"""Batch Dice on two gloo ranks gives one process's loss and gradients."""

import datetime

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import voxloss
from voxloss.compat import nnunet

pytestmark = pytest.mark.slow

SHARES = (slice(0, 2), slice(2, 3))  # The ranks' batches differ in size.


def native_step(network, loss, images, labels, ranks):
    total = voxloss.total_weight(labels)
    if ranks > 1:
        dist.all_reduce(total)
    return loss(network(images), labels, denominator=total / ranks)


def plain_step(network, loss, images, labels, ranks):
    return loss(network(images), labels)


def penalised_step(network, loss, images, labels, ranks):
    """Needs the second derivative, which couples the ranks."""
    images = images.clone().requires_grad_()
    (slopes,) = torch.autograd.grad(loss(network(images), labels), images, create_graph=True)
    return slopes.square().sum() / ranks


def compiled_step(network, loss, images, labels, ranks):
    return torch.compile(loss, fullgraph=True, backend="aot_eager")(network(images), labels)


def run_cases(share, ranks):
    """For each case, the loss and the weight's gradient, both averaged over the ranks."""
    torch.manual_seed(0)
    images, labels = torch.randn(3, 2, 4, 5, dtype=torch.float64), torch.randint(2, (3, 1, 4, 5))
    labels[2, 0, 0] = 2  # Only the second rank sees this class.
    dice = voxloss.SegmentationLoss(None, pool="ranks")
    results = []
    for step, loss in (
        (native_step, voxloss.SegmentationLoss(pool="ranks")),
        (plain_step, voxloss.SegmentationLoss(None, "generalized_dice", pool="ranks")),
        (plain_step, nnunet.DC_and_CE_loss({"batch_dice": True, "do_bg": False}, {}, weight_ce=0)),
        (penalised_step, dice),
        (compiled_step, dice),
    ):
        conv = torch.nn.Conv2d(2, 3, 1, bias=False).double()
        network = torch.nn.parallel.DistributedDataParallel(conv) if ranks > 1 else conv
        value = step(network, loss, images[share], labels[share], ranks)
        value.backward()
        value = value.detach() / ranks
        if ranks > 1:
            dist.all_reduce(value)
        results.append((value, conv.weight.grad))
    return results


def count_collectives(loss):
    logits = torch.randn(2, 3, 4, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss(logits, torch.randint(3, (2, 4))).backward()
    return sum(event.name.startswith("c10d::") for event in profile.events())


def run_rank(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    try:
        torch.save(run_cases(SHARES[rank], 2), folder / f"{rank}.pt")
        assert count_collectives(voxloss.SegmentationLoss(pool="ranks")) == 2  # One each way.
        assert count_collectives(voxloss.SegmentationLoss(pool="batch")) == 0
        assert count_collectives(nnunet.DC_and_CE_loss({"batch_dice": True, "ddp": False}, {})) == 0
    finally:
        dist.destroy_process_group()


def test_two_ranks_equal_one_process(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    expected = run_cases(slice(None), 1)
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, rtol=1e-9, atol=1e-14)
