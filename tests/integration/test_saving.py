"""Checkpoints: with torch's modules, through pickle, and from earlier versions of voxloss.

`python tests/integration/test_saving.py` adds this version's file to checkpoints/. The files that
are there stand for users' own, so they are never written again.
"""

import copy
import io
from pathlib import Path

import pytest
import torch
from torch import nn

import voxloss
from voxloss.compat import mmseg, monai, nnunet

CHECKPOINTS = Path(__file__).with_name("checkpoints")


def build_modules():
    weight = torch.rand(3) + 0.5
    dice = {"batch_dice": True, "smooth": 1e-5, "do_bg": False, "ddp": False}
    one_hot = {"to_onehot_y": True, "softmax": True}
    return {
        "CrossEntropyLoss": voxloss.CrossEntropyLoss(
            weight, ignore_index=1, label_smoothing=0.1, denominator="valid", if_empty=0.0
        ),
        "BCEWithLogitsLoss": voxloss.BCEWithLogitsLoss(pos_weight=weight.view(3, 1, 1)),
        "BCELoss": voxloss.BCELoss(weight.view(3, 1, 1), ignore_index=0, inplace_backward=True),
        "SegmentationLoss": voxloss.SegmentationLoss(
            "focal", "tversky", class_weight=weight, overlap_class_weight=weight, pool="batch"
        ),
        "DeepSupervision": voxloss.DeepSupervision(voxloss.CrossEntropyLoss(weight), [1, 0.3]),
        "FusedHead": voxloss.FusedHead(nn.Conv2d(3, 3, 1), voxloss.CrossEntropyLoss(weight)),
        "UpsampledLoss": voxloss.UpsampledLoss(voxloss.CrossEntropyLoss(weight), True),
        "monai.DiceLoss": monai.DiceLoss(weight=weight, **one_hot),
        "monai.DiceCELoss": monai.DiceCELoss(weight=weight, **one_hot),
        "monai.FocalLoss": monai.FocalLoss(to_onehot_y=True, weight=weight),
        "monai.DiceFocalLoss": monai.DiceFocalLoss(weight=weight, **one_hot),
        "monai.TverskyLoss": monai.TverskyLoss(alpha=0.3, beta=0.7, **one_hot),
        "monai.GeneralizedDiceLoss": monai.GeneralizedDiceLoss(**one_hot),
        "nnunet.DC_and_CE_loss": nnunet.DC_and_CE_loss(dice, {"weight": weight}),
        "nnunet.DC_and_BCE_loss": nnunet.DC_and_BCE_loss({}, dice),
        "nnunet.DC_and_topk_loss": nnunet.DC_and_topk_loss(dice, {"k": 25}),
        "mmseg.CrossEntropyLoss": mmseg.CrossEntropyLoss(class_weight=[1.0, 2.0, 3.0]),
    }


def loss_of(name, module, input, labels):
    if "BCE" in name:
        return module(input, (labels == torch.arange(3).view(3, 1, 1)).float())
    if name == "DeepSupervision":
        return module([input, input[..., ::2, ::2]], labels)
    if name == "UpsampledLoss":
        return module(input[..., ::2, ::2], labels)
    return module(input, labels[:, 0] if name.startswith("mmseg") else labels)


def make_checkpoint():
    tensors = (torch.rand(2, 3, 4, 4), torch.randint(3, (2, 1, 4, 4)))
    modules, meter = build_modules(), voxloss.SegmentationMeter(3, class_names=["a", "b", "c"])
    meter.update(*tensors)
    return {
        "tensors": tensors,
        "modules": modules,
        "state_dicts": {name: module.state_dict() for name, module in modules.items()},
        "losses": {name: loss_of(name, m, *tensors).item() for name, m in modules.items()},
        "meter": meter,
        "meter_state_dict": meter.state_dict(),
        "scores": meter.compute(),
    }


def assert_serves(checkpoint):
    fresh, tensors = build_modules(), checkpoint["tensors"]
    for name, module in checkpoint["modules"].items():
        fresh[name].load_state_dict(checkpoint["state_dicts"][name])
        for restored in (module, fresh[name]):
            loss = loss_of(name, restored, *tensors).item()
            assert loss == pytest.approx(checkpoint["losses"][name], rel=2e-6), name
    meter = voxloss.SegmentationMeter(3)
    meter.load_state_dict(checkpoint["meter_state_dict"])
    for restored in (checkpoint["meter"], meter):
        restored.update(*tensors)
        scores = restored.compute()
        assert torch.equal(scores.confusion, 2 * checkpoint["scores"].confusion)
        assert float(scores.loss) == pytest.approx(float(checkpoint["scores"].loss), rel=2e-6)


def test_checkpoints_of_every_version_still_open():
    paths = sorted(CHECKPOINTS.glob("*.pt"))
    assert paths
    for path in paths:
        assert_serves(torch.load(path, weights_only=False))


def test_modules_pickle_and_deep_copy():
    checkpoint, file = make_checkpoint(), io.BytesIO()
    torch.save(checkpoint, file)
    assert_serves(copy.deepcopy(checkpoint))
    assert_serves(torch.load(io.BytesIO(file.getvalue()), weights_only=False))


def test_every_public_module_is_in_the_checkpoint():
    public = [
        getattr(home, name) for home in (voxloss, monai, nnunet, mmseg) for name in home.__all__
    ]
    modules = {kind for kind in public if isinstance(kind, type) and issubclass(kind, nn.Module)}
    assert modules == {type(module) for module in build_modules().values()}


@pytest.mark.parametrize("name", ["CrossEntropyLoss", "BCEWithLogitsLoss", "BCELoss"])
def test_state_dicts_go_both_ways_with_torch(name):
    def build(home):
        weights = ["weight", "pos_weight"] if name == "BCEWithLogitsLoss" else ["weight"]
        return getattr(home, name)(**{key: torch.rand(3) for key in weights})

    input, target = torch.rand(2, 4, 3)
    for source, destination in [(build(nn), build(voxloss)), (build(voxloss), build(nn))]:
        destination.load_state_dict(source.state_dict())
        torch.testing.assert_close(destination(input, target), source(input, target))


if __name__ == "__main__":
    CHECKPOINTS.mkdir(exist_ok=True)
    with (CHECKPOINTS / f"{voxloss.__version__}.pt").open("xb") as new_file:
        torch.save(make_checkpoint(), new_file)
