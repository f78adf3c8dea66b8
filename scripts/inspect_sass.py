"""Reads the CUDA kernels' machine code, and fails where it is not what the sources intend.

    scripts/inspect_sass.py voxloss/_cuda*.so     a built library, every architecture in it
    scripts/inspect_sass.py --arch 80 --arch 90   compiles csrc/cuda, with warnings as errors

No GPU is needed. It takes cuobjdump and nvdisasm, from the toolkit or from the Python packages
nvidia-cuda-cuobjdump and nvidia-cuda-nvdisasm.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[1] / "csrc"
REGISTERS_PER_SM = 65536
LEAST_WARPS_PER_SM = 16

FLOAT64_ARITHMETIC = ("DADD", "DMUL", "DFMA")
# Integer division starts with a reciprocal rounded up; float division checks its range with FCHK.
DIVISION = re.compile(r"I2F\S*\.RP\b|FCHK|MUFU\.RCP64H")


@dataclass(frozen=True)
class Instruction:
    address: int
    opcode: str
    operands: str

    @property
    def size(self) -> int:
        """Of a load or store, in bytes."""
        bits = re.search(r"\.[US]?(8|16|64|128)\b", self.opcode)
        return int(bits[1]) // 8 if bits else 4


@dataclass(frozen=True)
class Kernel:
    name: str
    architecture: str
    registers: int
    local_bytes: int
    code: list[Instruction]

    @property
    def is_hot(self) -> bool:
        """Softmax against labels, and the common forms without a softmax, below float64."""
        tuned = self.name.startswith("Softmax") or "FixedForm" in self.name
        return tuned and "double" not in self.name

    @property
    def warps_per_sm(self) -> int:
        """As far as registers limit them. Each quarter of an SM hands them out in eights."""
        return min(4 * (REGISTERS_PER_SM // 4 // (32 * 8 * -(-self.registers // 8))), 64)

    def tile_loop(self) -> list[Instruction]:
        """The smallest loop that holds every exp and global store of a tile."""
        work = ("MUFU.EX2", "MUFU.LG2") if "Forward" in self.name else ("STG",)
        anchors = [each.address for each in self.code if each.opcode.startswith(work)]
        loops = [
            (int(target[1], 16), each.address)
            for each in self.code
            if each.opcode.startswith("BRA")
            and (target := re.search(r"0x([0-9a-f]+)$", each.operands))
        ]
        first, last = min(
            (loop for loop in loops if loop[0] <= anchors[0] and anchors[-1] <= loop[1]),
            key=lambda loop: loop[1] - loop[0],
        )
        return [each for each in self.code if first <= each.address <= last]

    def intended_access(self) -> tuple[int, int] | None:
        """The bytes per access to the input, and the accesses per tile. None if unaligned."""
        size = 4 if "<float" in self.name else 2
        if tile := re.search(r"SoftmaxTile<\w+, (\d+), (\d+), (\w+)>", self.name):
            classes, voxels, access = int(tile[1]), int(tile[2]), tile[3]
            return {"packed": (voxels * size, classes), "channels_last": (16, 1)}.get(access)
        return 16, 1


def accesses(code: list[Instruction], prefix: str, size: int) -> int:
    return sum(each.opcode.startswith(prefix) and each.size == size for each in code)


def before_first_wait(code: list[Instruction]) -> list[Instruction]:
    """The instructions up to the first that needs what a global load brings."""
    loading: set[int] = set()
    for index, each in enumerate(code):
        registers = [int(number) for number in re.findall(r"\bR(\d+)", each.operands)]
        is_load = each.opcode.startswith("LDG")
        if loading.intersection(registers[1:] if is_load else registers):
            return code[:index]
        if is_load:
            loading.update(range(registers[0], registers[0] + max(each.size // 4, 1)))
    return code


def complaints(kernel: Kernel) -> Iterator[str]:
    if kernel.local_bytes:
        yield f"uses {kernel.local_bytes} bytes of local memory"
    if not kernel.is_hot:
        return
    if kernel.warps_per_sm < LEAST_WARPS_PER_SM:
        yield f"leaves room for only {kernel.warps_per_sm} warps"
    loop = kernel.tile_loop()
    if any(each.opcode.startswith(FLOAT64_ARITHMETIC) for each in loop):
        yield "computes in float64 in its tile loop"
    if any(DIVISION.match(each.opcode) for each in loop):
        yield "divides in its tile loop"
    if any(re.match(r"(LD|ST)(\.|$)", each.opcode) for each in loop):
        yield "uses generic addresses in its tile loop"
    if intended := kernel.intended_access():
        size, count = intended
        for prefix in ("LDG", "STG") if "Backward" in kernel.name else ("LDG",):
            if accesses(loop, prefix, size) < count:
                yield f"has fewer than {count} {prefix} of {size} bytes"
        if "packed" in kernel.name and accesses(before_first_wait(loop), "LDG", size) < count:
            yield "waits for a load before it has issued all of a tile's"


def tool(name: str) -> str:
    packaged = map(str, Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin"))
    path = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *packaged]))
    return path or sys.exit(f"{name} is neither on PATH nor among this Python's packages.")


def cuobjdump(option: str, binary: Path) -> str:
    environment = {**os.environ, "NVDISASM_PATH": os.path.dirname(tool("nvdisasm"))}
    return subprocess.check_output([tool("cuobjdump"), option, binary], text=True, env=environment)


def readable(symbol: str) -> str:
    name = subprocess.check_output(["c++filt", "--no-params", symbol], text=True).strip()
    name = re.sub(r"(voxloss|cuda|\(anonymous namespace\))::", "", name).replace(" >", ">")
    enums = {
        "(Access)0": "packed",
        "(Access)1": "loose",
        "(Access)2": "channels_last",
        "(Term)2": "logits",
        "(Term)4": "probabilities",
        ", (Activation)0": "",
        "(Activation)2": "overlap",
    }
    for number, word in enums.items():
        name = name.replace(number, word)
    return name.removeprefix("run<").removesuffix(">")


def read_kernels(binary: Path) -> Iterator[Kernel]:
    # Both listings go through the functions in the same order, architecture by architecture.
    usage: dict[str, list[tuple[int, int]]] = {}
    pattern = r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)"
    for symbol, registers, stack, local in re.findall(pattern, cuobjdump("-res-usage", binary)):
        usage.setdefault(symbol, []).append((int(registers), int(stack) + int(local)))
    parts = re.split(r"code for (sm_\w+)", cuobjdump("-sass", binary))
    for architecture, listing in zip(parts[1::2], parts[2::2], strict=True):
        for function in listing.split("Function : ")[1:]:
            symbol = function.split(maxsplit=1)[0]
            lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?([\w.]+) ?([^;]*?) *;", function)
            code = [Instruction(int(at, 16), opcode, rest) for at, opcode, rest in lines]
            yield Kernel(readable(symbol), architecture, *usage[symbol].pop(0), code)


def compile_sources(architectures: list[str], directory: Path) -> Iterator[Path]:
    for architecture in architectures:
        for source in sorted(SOURCES.glob("cuda/*.cu")):
            cubin = directory / f"{source.stem}.{architecture}.cubin"
            flags = ["-std=c++17", "-O3", "-Werror=all-warnings", f"-arch=sm_{architecture}"]
            command = [
                tool("nvcc"),
                *flags,
                f"-I{SOURCES}",
                "-cubin",
                str(source),
                "-o",
                str(cubin),
            ]
            subprocess.run(command, check=True)
            yield cubin


def print_table(kernels: list[Kernel]) -> None:
    width = max(len(kernel.name) for kernel in kernels)
    print(f"{'kernel':{width}}  arch    registers  warps/SM  loop length  access")
    for kernel in kernels:
        access = kernel.intended_access()
        print(
            f"{kernel.name:{width}}  {kernel.architecture:6}  {kernel.registers:9}"
            f"  {kernel.warps_per_sm:8}  {len(kernel.tile_loop()):11}"
            f"  {f'{access[0]} bytes' if access else 'scalar'}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binaries", nargs="*", type=Path)
    parser.add_argument("--arch", action="append", default=[], help="compile for sm_ARCH")
    arguments = parser.parse_args()
    if not arguments.binaries and not arguments.arch:
        parser.error("give a library or an --arch")
    with tempfile.TemporaryDirectory() as directory:
        binaries = [*arguments.binaries, *compile_sources(arguments.arch, Path(directory))]
        kernels = [kernel for binary in binaries for kernel in read_kernels(binary)]
    kernels.sort(key=lambda kernel: (kernel.name, kernel.architecture))
    hot = [kernel for kernel in kernels if kernel.is_hot]
    if not hot:
        sys.exit("None of the hot kernels is there.")
    print_table(hot)
    found = [f"{k.name} on {k.architecture} {text}" for k in kernels for text in complaints(k)]
    if found:
        sys.exit("\n".join(found))
    print(f"No local memory in {len(kernels)} kernels; all checks hold in the {len(hot)} hot ones.")


if __name__ == "__main__":
    main()
