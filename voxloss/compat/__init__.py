"""Fused losses with the constructors and results of other libraries, none of which is imported."""

from . import mmseg, monai, nnunet

__all__ = ["mmseg", "monai", "nnunet"]
