"""Checks every build of the kernels against the portable build's bits.

    python -m tests.backends.native.cross_check [BUILD ...]

The builds that run directly have AddressSanitizer and UndefinedBehaviorSanitizer. The aarch64
builds need Debian's g++-aarch64-linux-gnu and qemu-user. Two builds are for a CPU without AVX-512:
`wide` is the portable code in its shapes, and `avx512-bochs` runs its instructions (see bochs.py).
"""

import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from tests.backends.native import bochs

HERE = Path(__file__).parent
SOURCES = HERE.parents[2] / "csrc/kernels"
SANITISED = "c++ -O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
STATIC, ARM = "c++ -O3 -static", "aarch64-linux-gnu-g++ -O3 -static"
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = " ".join(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl", "vnni")) + " -mfma -mf16c"


def directly(program):
    return subprocess.check_output([program], text=True)


def in_qemu(program):
    return subprocess.check_output(["qemu-aarch64", "-cpu", "max", program], text=True)


# Each build's instruction set, compiler, and what runs it.
BUILDS = {
    "portable": ("portable", SANITISED, directly),
    "avx2": ("avx2", f"{SANITISED} {AVX2}", directly),
    "avx512": ("avx512", f"{SANITISED} {AVX512}", directly),
    "wide": ("wide", f"{SANITISED} -Wno-psabi", directly),
    "portable-aarch64": ("portable", ARM, in_qemu),
    "neon": ("neon", f"{ARM} -march=armv8.2-a+dotprod", in_qemu),
    "avx2-bochs": ("avx2", f"{STATIC} {AVX2}", bochs.run),
    "avx512-bochs": ("avx512", f"{STATIC} {AVX512}", bochs.run),
}
# Bochs 2.7 rounds ties away from zero when it converts to float16, so its reference runs there too.
REFERENCES = {"avx512-bochs": "avx2-bochs"}
DEFAULTS = "avx2", "avx512", "wide", "portable-aarch64", "neon"


@cache
def digests(build):
    isa, compiler, run = BUILDS[build]
    kernels = sorted(SOURCES.glob("*.cpp"))
    flags = f"-std=c++20 -ffp-contract=off -pthread -DSTANCHION_ISA={isa} -DSTANCHION_{isa.upper()}"
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "digest"
        command = [*compiler.split(), *flags.split(), "-I", SOURCES, HERE / "digest.cpp", *kernels]
        subprocess.run([*command, "-o", program], check=True)
        return run(program).splitlines()


if __name__ == "__main__":
    for name in sys.argv[1:] or DEFAULTS:
        reference = REFERENCES.get(name, "portable")
        pairs = list(zip(digests(name), digests(reference), strict=True))
        if differing := [ours for ours, theirs in pairs if ours != theirs]:
            sys.exit(f"{name}: {len(differing)} results differ; the first is {differing[0]}")
        print(f"{name}: all {len(pairs)} results equal the {reference} build's", flush=True)
