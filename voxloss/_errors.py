"""Errors that a GPU has found but no call has raised yet."""

from __future__ import annotations

import atexit
import sys

from . import _loader


def check_errors() -> None:
    """Waits for every GPU that voxloss has used, and raises the first bad value that one has met.

    A later loss would raise it too, except under CUDA graph replay. On the CPU errors are raised
    at once, so there is never one to report.
    """
    library = _loader.loaded("cuda")
    if library is not None:
        library.check_errors()


@atexit.register
def _print_unreported() -> None:
    try:
        check_errors()
    except (IndexError, RuntimeError) as error:
        print(f"voxloss: unreported {type(error).__name__}: {error}", file=sys.stderr)
