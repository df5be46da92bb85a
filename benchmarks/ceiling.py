"""The fastest that this machine could run a model, from its bandwidth and its float32 rate."""

import functools
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from stanchion.folder import read_json
from stanchion.models import build_model
from stanchion.ops.census import Census
from stanchion.ops.host import available_cores


@functools.cache
def _roofline() -> Path:
    program = Path(tempfile.mkdtemp()) / "roofline"
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp"]
    subprocess.run(
        ["c++", *flags, Path(__file__).with_name("roofline.cpp"), "-o", program], check=True
    )
    return program


@dataclass(frozen=True)
class Machine:
    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls) -> Self:
        env = {"OMP_NUM_THREADS": str(available_cores())}
        return cls(*map(float, subprocess.check_output([_roofline()], env=env).split()))

    def __str__(self) -> str:
        return f"{self.bytes_per_second / 1e9:.0f} GB/s, {self.flops / 1e9:.0f} GFLOP/s"


class Ceiling:
    """For a 16-bit cache. A step takes the longer of its reads and its arithmetic."""

    def __init__(self, folder: Path, machine: Machine, bytes_per_weight: float = 2) -> None:
        model = build_model(read_json(folder / "config.json"))
        self._census, self._machine = Census(model), machine
        # A weight is two operations. Experts that are not chosen are not read.
        weights = (self._census.flops_per_token + self._census.flops_per_draw) / 2
        self.weight_bytes = weights * bytes_per_weight

    def seconds(self, rows: int, scored: int, context: float, cached: float) -> float:
        """`context` is the mean over the rows, and `cached` the distinct tokens that they read."""
        census = self._census
        flops = rows * (census.flops_per_token + context * census.flops_per_key)
        flops += scored * census.flops_per_draw
        read = self.weight_bytes + 2 * cached * census.cache_values_per_token
        return max(flops / self._machine.flops, read / self._machine.bytes_per_second)
