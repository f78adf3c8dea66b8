"""An nnU-Net trainer whose loss and validation counts come from voxloss.

Copy this file into `nnunetv2/training/nnUNetTrainer/variants/`, or into a folder that the
environment variable `nnUNet_extTrainer` names, and train with

    nnUNetv2_train DATASET 3d_fullres FOLD -tr nnUNetTrainerVoxloss

It computes what the default trainer computes, for labels, regions and an ignore label. With many
classes the default validation step needs more memory than training does, so both are replaced.
"""

from __future__ import annotations

from typing import Any

import torch
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import nn

from voxloss.compat.nnunet import DC_and_BCE_loss, DC_and_CE_loss, count_tp_fp_fn


class nnUNetTrainerVoxloss(nnUNetTrainer):
    def _build_loss(self) -> nn.Module:
        labels = self.label_manager
        dice = {
            "batch_dice": self.configuration_manager.batch_dice,
            "do_bg": labels.has_regions,
            "smooth": 1e-5,
            "ddp": self.is_ddp,
        }
        loss: nn.Module
        if labels.has_regions:
            loss = DC_and_BCE_loss({}, dice, use_ignore_label=labels.has_ignore_label)
        else:
            loss = DC_and_CE_loss(dice, {}, ignore_label=labels.ignore_label)

        default = super()._build_loss()
        if isinstance(default, DeepSupervisionWrapper):  # Keep its weights for the scales.
            default.loss = loss
            return default  # type: ignore[no-any-return]
        return loss

    def validation_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        def on_device(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self.device, non_blocking=True)

        target = batch["target"]
        target = list(map(on_device, target)) if isinstance(target, list) else on_device(target)
        with torch.autocast("cuda", enabled=self.device.type == "cuda"):
            output = self.network(on_device(batch["data"]))
            loss = self.loss(output, target)
        if self.enable_deep_supervision:
            output, target = output[0], target[0]

        labels = self.label_manager
        counts = count_tp_fp_fn(
            output, target, regions=labels.has_regions, ignore_label=labels.ignore_label
        )
        first = 0 if labels.has_regions else 1  # The background is not scored.
        tp, fp, fn = torch.stack(counts)[:, first:].float().cpu().numpy()
        return {"loss": loss.detach().cpu().numpy(), "tp_hard": tp, "fp_hard": fp, "fn_hard": fn}
