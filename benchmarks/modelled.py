"""Models the inner loops of an aarch64 wheel on Neoverse cores, with llvm-mca.

    python benchmarks/modelled.py dist/torchkeel-*_aarch64.whl

A figure is the share of the cycles in which the core's multipliers are busy, with all data in L1.
It is a model, and no measurement.
"""

import argparse
import re
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from torchkeel_kit import toolchains

LIBRARY = "torchkeel/lib/cpu/libtorchkeel_ops.so"
# Each kernel's whole register tile, the instruction that multiplies, and the cores that have that.
KERNELS = {
    "neon, float32": (r"neon::Isa, float>::tile<6, 4>", "fmla", ("n1", "v2")),
    "neon, float64": (r"neon::Isa, double>::tile<6, 4>", "fmla", ("n1", "v2")),
    "neon_bf16": (r"Product::tile", "bfmmla", ("v2",)),
}
ROUNDS = 200


def _output(*command: object, given: str | None = None) -> str:
    return subprocess.check_output([*map(str, command)], input=given, text=True)


def _loops(listing: str, multiply: str) -> Iterator[list[str]]:
    """Those with no other branch inside, and with that instruction."""
    code = [(int(a, 16), text) for a, text in re.findall(r"(?m)^ *(\w+):\t([^/<\n]+)", listing)]
    branch = re.compile(r"(b|b\.\w+|[ct]bn?z)\s.*?(\w+)\s*$")
    for end, text in code:
        if found := branch.match(text):
            body = [line for address, line in code if int(found[2], 16) <= address < end]
            if any(line.startswith(multiply) for line in body) and not any(map(branch.match, body)):
                yield [*body, text[: found.start(2)] + "."]


def _share(mca: Path, core: str, loop: list[str], multiply: str) -> float:
    def report(lines: list[str], field: str) -> float:
        options = ("-mtriple=aarch64", f"-mcpu=neoverse-{core}", f"-iterations={ROUNDS}")
        text = _output(mca, *options, given="\n".join(lines))
        return float(re.findall(rf"{field}: +([\d.]+)", text)[0])

    peak = report([line for line in loop if line.startswith(multiply)], "Block RThroughput")
    return peak * ROUNDS / report(loop, "Total Cycles")


def shares(wheel: Path) -> Iterator[tuple[str, str, float]]:
    """For each kernel and core, that of its worst loop."""
    programs = toolchains.install("aarch64") / "bin" / "aarch64-conda-linux-gnu"
    mca = toolchains.install("llvm-mca") / "bin" / "llvm-mca"
    debug = wheel.parent / "debug" / wheel.stem / f"{Path(LIBRARY).name}.debug"
    symbols = _output(f"{programs}-nm", "--demangle", "--print-size", debug)
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(wheel) as archive:
        library = archive.extract(LIBRARY, scratch)
        for name, (pattern, multiply, cores) in KERNELS.items():
            loops: list[list[str]] = []
            for start, size in re.findall(
                rf"(?m)^(\w+) (\w+) t [^(]*(?:\(anon[^(]*)?{pattern}", symbols
            ):
                span = (
                    f"--start-address=0x{start}",
                    f"--stop-address={int(start, 16) + int(size, 16)}",
                )
                listing = _output(f"{programs}-objdump", "-d", "--no-show-raw-insn", *span, library)
                loops += _loops(listing, multiply)
            for core in cores:
                yield name, core, min(_share(mca, core, loop, multiply) for loop in loops)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path, help="with its debug symbols beside it")
    for kernel, core, share in shares(parser.parse_args().wheel):
        print(f"{kernel:15} Neoverse {core.upper()}  {share:.0%}")
