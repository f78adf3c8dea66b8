"""Fused losses for 2D and 3D segmentation."""

# The version check must come before anything that an old torch would choke on.
# ruff: noqa: E402
from ._loader import load, require_supported_torch

require_supported_torch()
del require_supported_torch

from . import compat, reference, weights
from ._deep_supervision import DeepSupervision
from ._errors import check_errors
from ._evaluate import evaluate
from ._functional import binary_cross_entropy, binary_cross_entropy_with_logits, cross_entropy
from ._head import FusedHead
from ._meter import SegmentationMeter
from ._modules import BCELoss, BCEWithLogitsLoss, CrossEntropyLoss
from ._overlap import Overlap, overlap
from ._scores import Scores
from ._segmentation import SegmentationLoss
from ._total_weight import total_weight
from ._upsampled import UpsampledLoss
from ._version import __version__

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "DeepSupervision",
    "FusedHead",
    "Overlap",
    "Scores",
    "SegmentationLoss",
    "SegmentationMeter",
    "UpsampledLoss",
    "__version__",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "check_errors",
    "compat",
    "cross_entropy",
    "evaluate",
    "load",
    "overlap",
    "reference",
    "total_weight",
    "weights",
]

# Pickles name a class by its module. Naming the public one leaves private files free to move.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
del _name
