"""The overlap and compat losses under torch.compile(fullgraph=True)."""

import pytest
import roster
import torch
from roster import value_and_gradient
from torch.testing import assert_close

import voxloss
from voxloss.compat import mmseg, monai, nnunet

pytestmark = pytest.mark.slow

# Options that run torch code of their own around the pass, with the target that each needs.
EXTRAS = {
    "other_act": (monai.DiceCELoss(to_onehot_y=True, other_act=torch.sigmoid), "labels"),
    "faded dice": (monai.DiceLoss(softmax=True, ignore_index=1, reduction="none"), "soft"),
    "faded focal": (monai.FocalLoss(ignore_index=1, alpha=[1, 2, 3, 4], reduction="sum"), "soft"),
    "masked focal": (monai.FocalLoss(use_softmax=True, ignore_index=-1, reduction="none"), "masks"),
    "top-k": (nnunet.DC_and_topk_loss({"clip_tp": 1.0}, {"k": 30}), "labels"),
    "regions": (nnunet.DC_and_BCE_loss({}, {}, use_ignore_label=True), "regions"),
    "negative labels": (mmseg.CrossEntropyLoss(use_sigmoid=True, avg_non_ignore=True), "labels"),
    "overlap": (lambda x, y: torch.stack(voxloss.overlap(x, y)).square(), "labels"),
    "counts": (lambda x, y: x.mean() * torch.stack(nnunet.count_tp_fp_fn(x, y)), "labels"),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_compiles(loss, *batches, **options):
    compiled = torch.compile(loss, fullgraph=True, **{"backend": "aot_eager", **options})
    for tensors in batches:
        assert_close(value_and_gradient(compiled, *tensors), value_and_gradient(loss, *tensors))
    return compiled


@pytest.mark.parametrize("name", roster.ROSTER)
def test_each_loss(name):
    assert_compiles(roster.make(name), roster.batch(name))


@pytest.mark.parametrize("name", ["default", "mmseg sigmoid"])
def test_dynamic_shapes(name):
    compiled = assert_compiles(roster.make(name), roster.batch(name), dynamic=True)
    tensors = roster.batch(name, (6, 7), samples=5)
    with torch.compiler.set_stance("fail_on_recompile"):
        got = value_and_gradient(compiled, *tensors)
    assert_close(got, value_and_gradient(roster.make(name), *tensors))


@pytest.mark.parametrize("name", EXTRAS)
def test_options_with_code_of_their_own(name):
    loss, kind = EXTRAS[name]
    targets = {
        "labels": torch.randint(4, (2, 1, 3, 5)),
        "soft": torch.rand(2, 4, 3, 5),
        "masks": torch.rand(2, 4, 3, 5) < 0.3,
        "regions": torch.rand(2, 5, 3, 5) < 0.3,
    }
    assert_compiles(loss, (torch.randn(2, 4, 3, 5), targets[kind]))


def test_a_loss_whose_dice_is_compiled_already():
    loss = roster.make("nnunet ce")
    loss.dc = torch.compile(loss.dc)
    assert_compiles(loss, roster.batch("nnunet ce"))


def test_deep_supervision():
    supervised = voxloss.DeepSupervision(voxloss.SegmentationLoss())

    def loss(x, *rest):
        return supervised([x, x[..., ::2, ::2], x[..., :3, :5]], *rest)

    assert_compiles(loss, roster.batch("default", (8, 12)))


def test_inductor_agrees_and_reports_a_bad_label():
    logits, labels, voxel_weight = roster.batch("default")
    loss = voxloss.SegmentationLoss()
    compiled = assert_compiles(loss, (logits, labels, voxel_weight), backend="inductor")
    labels[1, 0, 2, 3] = 4
    with pytest.raises(IndexError, match=r"4 at position \(1, 0, 2, 3\)"):
        compiled(logits, labels, voxel_weight)
