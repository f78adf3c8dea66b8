"""More than 2^31 and 2^32 elements, against torch on slabs."""

import math

import pytest
import torch
import torch.nn.functional as F

import voxloss

pytestmark = pytest.mark.gpu

SLAB_ELEMENTS = 2**26


@pytest.fixture(autouse=True)
def _return_memory():
    yield
    torch.cuda.empty_cache()


def random_logits(shape, bytes_per_element, layout=torch.contiguous_format):
    torch.cuda.empty_cache()
    needed = math.prod(shape) * bytes_per_element + 64 * SLAB_ELEMENTS
    if torch.cuda.mem_get_info()[0] < needed:
        pytest.skip(f"needs {needed / 2**30:.0f} GiB of free GPU memory")
    logits = torch.empty(shape, dtype=torch.bfloat16, device="cuda", memory_format=layout)
    return logits.normal_().requires_grad_()


def slabs(shape):
    """Indices into axis 2 that cover it, the last voxel included."""
    depth = max(1, SLAB_ELEMENTS * shape[2] // math.prod(shape))
    return [slice(start, start + depth) for start in range(0, shape[2], depth)]


def check_against_slabs(ours, torchs, logits, target):
    """`target` has a class axis, and both losses are sums."""
    loss = ours(logits, target)
    (gradient,) = torch.autograd.grad(loss, logits)
    total = 0.0
    for slab in slabs(logits.shape):
        part = logits.detach()[:, :, slab].float().requires_grad_()
        losses = torchs(part, target[:, :, slab])
        total += losses.detach().sum(dtype=torch.float64).item()
        (expected,) = torch.autograd.grad(losses.sum(), part)
        torch.testing.assert_close(gradient[:, :, slab].float(), expected, rtol=2**-8, atol=1e-6)
    assert loss.item() == pytest.approx(total, rel=1e-6)


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((3, 128, 180, 180, 180), torch.contiguous_format),
        ((1, 105, 345, 345, 345), torch.contiguous_format),
        ((1, 14, 680, 680, 680), torch.channels_last_3d),
        ((1, 300, 244, 244, 244), torch.contiguous_format),
    ],
    ids=["2^31 aligned", "2^32 odd", "2^32 channels-last", "2^32 general"],
)
def test_cross_entropy(shape, layout):
    logits = random_logits(shape, 4.2, layout)
    labels = torch.randint(shape[1], (shape[0], 1, *shape[2:]), dtype=torch.int16, device="cuda")
    check_against_slabs(
        lambda x, y: voxloss.cross_entropy(x, y, reduction="sum"),
        lambda x, y: F.cross_entropy(x, y[:, 0].long(), reduction="none"),
        logits,
        labels,
    )


def test_binary_cross_entropy():
    logits = random_logits((1, 1, 1028, 2048, 2048), 5)
    target = torch.empty(logits.shape, dtype=torch.uint8, device="cuda").random_(2)
    check_against_slabs(
        lambda x, t: voxloss.binary_cross_entropy_with_logits(x, t, reduction="sum"),
        lambda x, t: F.binary_cross_entropy_with_logits(x, t.float(), reduction="none"),
        logits,
        target,
    )


def test_counts_beyond_32_bits():
    shape = (1, 1028, 2048, 2048)
    if torch.cuda.mem_get_info()[0] < 2 * math.prod(shape):
        pytest.skip("needs 9 GiB of free GPU memory")
    labels = torch.zeros(shape, dtype=torch.uint8, device="cuda")
    labels[-1, -1, -1, -1] = 1
    meter = voxloss.SegmentationMeter(2)
    meter.update(labels, labels)
    assert meter.compute().confusion.tolist() == [[math.prod(shape) - 1, 0], [0, 1]]
