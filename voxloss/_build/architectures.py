"""Which GPU architectures to compile for, and which GPUs the result runs on.

An architecture is written as in TORCH_CUDA_ARCH_LIST: "9.0", "9.0a" or "9.0+PTX".
"""

import os
import re
from collections.abc import Sequence

import torch

from . import BuildError

Capability = tuple[int, int]

# Machine code also runs on later GPUs of the same major version, so these span Turing to Blackwell.
DEFAULT: tuple[Capability, ...] = ((7, 5), (8, 0), (9, 0), (10, 0), (12, 0))

_FAMILIES = {
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}


def visible_gpus() -> list[Capability]:
    if not torch.cuda.is_available():
        return []
    return sorted({torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())})


def choose(supported: Sequence[Capability]) -> list[str]:
    """TORCH_CUDA_ARCH_LIST, else the visible GPUs, else the default list.

    `supported` is what nvcc can compile for.
    """
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if listed and listed != ["native"]:
        names = [name for entry in listed for name in _FAMILIES.get(entry, entry).split()]
        for name in names:
            _require_supported(_parse(name)[0], supported, "TORCH_CUDA_ARCH_LIST asks for")
        return list(dict.fromkeys(names))
    if gpus := visible_gpus():
        # A GPU that is newer than the toolkit runs the PTX of the nearest older architecture.
        chosen = {max((c for c in supported if c <= gpu), default=gpu) for gpu in gpus}
        for capability in chosen:
            _require_supported(capability, supported, "A visible GPU has")
        with_ptx = (chosen - set(gpus)) | {max(chosen)}
    else:
        chosen = set(DEFAULT) & set(supported)
        with_ptx = {max(chosen)}
    return [spell(c) + ("+PTX" if c in with_ptx else "") for c in sorted(chosen)]


def gencode_flags(names: Sequence[str]) -> list[str]:
    flags = []
    for (major, minor), suffix, ptx in map(_parse, names):
        code = f"{major}{minor}{suffix}"
        flags.append(f"-gencode=arch=compute_{code},code=sm_{code}")
        if ptx:
            flags.append(f"-gencode=arch=compute_{code},code=compute_{code}")
    return flags


def runs_on(names: Sequence[str], gpu: Capability) -> bool:
    return any(
        built == gpu if suffix == "a" else built <= gpu and (built[0] == gpu[0] or ptx)
        for built, suffix, ptx in map(_parse, names)
    )


def spell(capability: Capability) -> str:
    return f"{capability[0]}.{capability[1]}"


def _parse(name: str) -> tuple[Capability, str, bool]:
    match = re.fullmatch(r"(\d+)\.(\d)(a?)(\+PTX)?", name)
    if match is None:
        raise BuildError(
            f'TORCH_CUDA_ARCH_LIST holds "{name}", which is no architecture. '
            'Write it like "8.0 9.0+PTX", or unset it.'
        )
    return (int(match[1]), int(match[2])), match[3], match[4] is not None


def _require_supported(capability: Capability, supported: Sequence[Capability], who: str) -> None:
    if capability not in supported:
        raise BuildError(
            f"{who} compute capability {spell(capability)}, but this nvcc compiles only for "
            f"{' '.join(map(spell, supported))}. Set CUDA_HOME to a toolkit that knows it, or "
            "TORCH_CUDA_ARCH_LIST to some of those."
        )
