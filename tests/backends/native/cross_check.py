"""Checks every build of the kernels against the portable build's bits.

    python -m tests.backends.native.cross_check [BUILD ...]

The x86-64 builds run under AddressSanitizer and UndefinedBehaviorSanitizer. The aarch64 builds
need Debian's g++-aarch64-linux-gnu and qemu-user. `wide` is the portable code in the shapes of the
AVX-512 build, for a CPU that cannot run that.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
SOURCES = HERE.parents[2] / "csrc/kernels"
SANITISED = "c++ -O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
ARM, EMULATOR = "aarch64-linux-gnu-g++ -O3 -static", "qemu-aarch64 -cpu max"
AVX512 = " ".join(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl", "vnni"))

# Each build's instruction set, compiler, and what runs it.
BUILDS = {
    "portable": ("portable", SANITISED, ""),
    "avx2": ("avx2", f"{SANITISED} -mavx2 -mfma -mf16c", ""),
    "avx512": ("avx512", f"{SANITISED} {AVX512} -mfma -mf16c", ""),
    "wide": ("wide", f"{SANITISED} -Wno-psabi", ""),
    "portable-aarch64": ("portable", ARM, EMULATOR),
    "neon": ("neon", f"{ARM} -march=armv8.2-a+dotprod", EMULATOR),
}


def digests(build):
    isa, compiler, runner = BUILDS[build]
    kernels = sorted(SOURCES.glob("*.cpp"))
    flags = f"-std=c++20 -ffp-contract=off -pthread -DSTANCHION_ISA={isa} -DSTANCHION_{isa.upper()}"
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "digest"
        command = [*compiler.split(), *flags.split(), "-I", SOURCES, HERE / "digest.cpp", *kernels]
        subprocess.run([*command, "-o", program], check=True)
        return subprocess.check_output([*runner.split(), program], text=True).splitlines()


if __name__ == "__main__":
    wanted = digests("portable")
    for name in sys.argv[1:] or list(BUILDS)[1:]:
        differing = [
            ours for ours, theirs in zip(digests(name), wanted, strict=True) if ours != theirs
        ]
        if differing:
            sys.exit(f"{name}: {len(differing)} results differ; the first is {differing[0]}")
        print(f"{name}: all {len(wanted)} results equal the portable build's", flush=True)
