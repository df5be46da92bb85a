"""The fastest that this machine could run a model, from its bandwidth and its rate of products."""

import functools
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from stanchion.backends.host import available_cores
from stanchion.checkpoint.config import read_config
from stanchion.checkpoint.precision import product_dtype
from stanchion.models import build_model
from stanchion.ops import Scan
from stanchion.ops.costs import RECURRENT_VALUE_BYTES
from stanchion.ops.sections import head_start

PRODUCTS_PER_LANE = {"float32": 1, "int16": 2}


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
        trace = build_model(read_config(folder)).trace
        self._machine, ops = machine, [call.op for call in trace.calls]
        # Only scored rows go through the head, which takes in the last layer's MLP.
        self._head_flops = sum(op.flops for op in ops[head_start(trace) :])
        self._row_flops = sum(op.flops for op in ops) - self._head_flops
        # A weight is two operations. Experts that are not chosen are not read.
        weights = sum(op.flops for op in ops if not isinstance(op, Scan)) / 2
        self.weight_bytes = weights * bytes_per_weight
        self._caching = [op for op in ops if op.cache]

    def seconds(self, rows: int, scored: int, context: float, cached: float) -> float:
        """`context` is the mean over the rows, and `cached` the distinct tokens that they read.

        Each scored row stands for one sequence.
        """
        flops = rows * (self._row_flops + sum(op.attention_flops(context) for op in self._caching))
        flops += scored * self._head_flops
        read = self.weight_bytes
        for cache in (op.cache for op in self._caching):
            tokens = cached if cache.reach is None else min(cached, scored * cache.reach)
            values = tokens * cache.row_values + scored * cache.header_values
            read += values * (RECURRENT_VALUE_BYTES if cache.is_recurrent else 2)
        rate = self._machine.flops * PRODUCTS_PER_LANE[product_dtype("auto")]
        return max(flops / rate, read / self._machine.bytes_per_second)
