"""The losses in plain torch: the same arguments, results and errors, with no compiled code.

They run on any device, at torch's speed and memory cost, and `inplace_backward` changes nothing.
`VOXLOSS_BACKEND=reference` makes all of voxloss work this way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from . import _functional
from ._routing import reference_only

__all__ = ["binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy"]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _in_plain_torch(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(function, assigned=("__name__", "__qualname__"))
    def twin(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with reference_only():
            return function(*args, **kwargs)

    twin.__doc__ = f"`voxloss.{function.__name__}` in plain torch."
    return twin


cross_entropy = _in_plain_torch(_functional.cross_entropy)
binary_cross_entropy_with_logits = _in_plain_torch(_functional.binary_cross_entropy_with_logits)
binary_cross_entropy = _in_plain_torch(_functional.binary_cross_entropy)
