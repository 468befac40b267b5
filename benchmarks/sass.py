"""SASS instructions per element in the main loop of a PTX kernel, with the real ptxas.

    python -m benchmarks.sass kernel.ptx --element-bytes 2

The main loop is the innermost one that loads the most bytes from global memory, all of them 128
bits at a time. Every instruction in it counts, whether or not its branch is taken. This needs
`pip install nvidia-cuda-nvdisasm`.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.standin.build import BuildError, find_in_toolkit

_LABEL = re.compile(r"(\.L\w+):")
_INSTRUCTION = re.compile(r"\s+/\*\w+\*/\s+(?:@!?\w+ )?([\w.]+)(.*);")
_LOAD_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}


def assemble(ptx: str, architecture: str = "sm_90") -> tuple[str, str]:
    """What ptxas says of a kernel, and its SASS."""
    ptxas = find_in_toolkit("bin/ptxas", "nvidia-cuda-nvcc")
    nvdisasm = find_in_toolkit("bin/nvdisasm", "nvidia-cuda-nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        command = [ptxas, "-v", f"-arch={architecture}", "-o", cubin, source]
        said = subprocess.run(command, check=True, capture_output=True, text=True).stderr
        return said, subprocess.check_output([nvdisasm, "--print-code", cubin], text=True)


def loops(sass: str) -> tuple[list[str], list[range]]:
    """The opcodes, and the range that each backward branch repeats."""
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    ends: dict[int, int] = {}
    for line in sass.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(opcodes)
        elif instruction := _INSTRUCTION.match(line):
            opcodes.append(instruction[1])
            target = re.search(r"\.L\w+", instruction[2])
            if instruction[1].startswith("BRA") and target and target[0] in labels:
                ends[labels[target[0]]] = len(opcodes)
    return opcodes, [range(start, end) for start, end in ends.items()]


def loaded_bytes(opcodes: list[str]) -> int:
    loads = (opcode.split(".") for opcode in opcodes if opcode.split(".")[0] == "LDG")
    return sum(
        next((_LOAD_BYTES[part] for part in load if part in _LOAD_BYTES), 4) for load in loads
    )


def main_loop(sass: str) -> list[str]:
    opcodes, found = loops(sass)
    loading = {loop: opcodes[loop.start : loop.stop] for loop in found}
    loading = {loop: body for loop, body in loading.items() if loaded_bytes(body)}
    innermost = (
        body
        for loop, body in loading.items()
        if not any(loop.start < other.start and other.stop <= loop.stop for other in loading)
    )
    wide = (body for body in innermost if all("128" in x for x in body if x.startswith("LDG")))
    return max(wide, key=loaded_bytes, default=[])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ptx", type=Path)
    parser.add_argument("--element-bytes", type=float, default=4, help="default: 4")
    parser.add_argument("--arch", default="sm_90", help="default: sm_90")
    given = parser.parse_args()
    if given.element_bytes <= 0:
        parser.error("--element-bytes must be positive")
    try:
        loop = main_loop(assemble(given.ptx.read_text(), given.arch)[1])
    except (BuildError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"sass: {error}")
    if not loop:
        sys.exit("sass: no loop loads 128 bits at a time from global memory")
    elements = loaded_bytes(loop) / given.element_bytes
    counts = Counter(opcode.split(".")[0] for opcode in loop).most_common()
    total = (f"per element: {len(loop)} instructions for {elements:g} elements", len(loop))
    lines = (f"{count / elements:6.2f}  {name}\n" for name, count in [total, *counts])
    sys.stdout.write("".join(lines))


if __name__ == "__main__":
    main()
