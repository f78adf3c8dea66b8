"""Fused losses for 2D and 3D segmentation."""

# The version check must come before anything that an old torch would choke on.
# ruff: noqa: E402
from ._loader import load, require_supported_torch

require_supported_torch()
del require_supported_torch

from . import reference
from ._errors import check_errors
from ._functional import binary_cross_entropy, binary_cross_entropy_with_logits, cross_entropy
from ._modules import BCELoss, BCEWithLogitsLoss, CrossEntropyLoss
from ._version import __version__

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "__version__",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "check_errors",
    "cross_entropy",
    "load",
    "reference",
]

# Pickles name a class by its module. Naming the public one leaves private files free to move.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
del _name
