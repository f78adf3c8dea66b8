"""The small network that the examples train."""

from __future__ import annotations

import torch
from torch import Tensor, nn


def _two_convolutions(channels: int, filters: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv3d(channels, filters, 3, padding=1),
        nn.LeakyReLU(inplace=True),
        nn.Conv3d(filters, filters, 3, padding=1),
        nn.LeakyReLU(inplace=True),
    )


class UNet(nn.Module):
    """A 3D U-Net of two levels, without normalisation. Each side of its input must be even."""

    def __init__(self, channels: int, classes: int, filters: int) -> None:
        super().__init__()
        self.encoder = _two_convolutions(channels, filters)
        self.bottom = nn.Sequential(
            nn.MaxPool3d(2),
            _two_convolutions(filters, 2 * filters),
            nn.ConvTranspose3d(2 * filters, filters, 2, stride=2),
        )
        self.decoder = _two_convolutions(2 * filters, filters)
        self.head = nn.Conv3d(filters, classes, 1)
        # Without normalisation, torch's default would let the signal fade from layer to layer.
        for layer in self.modules():
            if isinstance(layer, nn.Conv3d):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, volume: Tensor) -> Tensor:
        fine = self.encoder(volume)
        return self.head(self.decoder(torch.cat([fine, self.bottom(fine)], 1)))
