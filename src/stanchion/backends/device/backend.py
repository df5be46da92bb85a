"""A back end made of any set of kernels on PyTorch tensors."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from stanchion.backends.device.accelerator import Accelerator
from stanchion.backends.device.adapters import Adapters
from stanchion.backends.device.kernels import MakeKernels
from stanchion.backends.device.layers import FP8
from stanchion.backends.device.memory import working_bytes
from stanchion.backends.device.pages import read_pages, write_pages
from stanchion.backends.device.passes import Passes, pass_rows
from stanchion.backends.device.penalties import KEPT_TOKENS
from stanchion.backends.device.self_check import check_bits
from stanchion.backends.device.weights import Matrices, Weights
from stanchion.backends.protocol import NONE_LENT
from stanchion.checkpoint.source import Delta, Floats, WeightSource
from stanchion.ops import Linear, Program
from stanchion.types.cache import CacheShape
from stanchion.types.errors import StartupError, WorkerLostError
from stanchion.types.step import TOKEN_BYTES, Draw, Drawn, Span, count_rows
from stanchion.types.worker import Device, WorkerConfig

log = logging.getLogger(__name__)

# Past the last, a pass takes longer than its launches do.
GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512)
MAX_DRAWS = 256  # so that a full step reads the head once
CALM_PASSES = 1000  # without running out of memory, after which passes that shrank double again


class TensorBackend:
    """When memory runs out it lowers its limits and raises MemoryError: run the step again."""

    def __init__(
        self,
        program: Program,
        config: WorkerConfig,
        accelerator: Accelerator,
        make_kernels: MakeKernels,
    ) -> None:
        self._program, self._config, self._accelerator = program, config, accelerator
        self._dtype: torch.dtype = getattr(torch, config.dtype)
        self.cache_type = "fp8" if config.kv_cache_dtype == "fp8" else config.dtype
        self._cache_type = FP8 if self.cache_type == "fp8" else self._dtype
        self._kernels = make_kernels(accelerator.device, self._dtype)
        self.device = str(accelerator.device)
        self.max_rows, self.max_draws = pass_rows(program, accelerator), MAX_DRAWS
        self.progress = self._calm_passes = 0
        if not self._kernels.keeps_bits and config.rank.index == 0:
            log.warning(
                "The %s back end cannot promise equal bits: a reply may vary with the load",
                config.backend,
            )

    def _advance(self) -> None:
        self.progress += 1

    def load(self, source: WeightSource, lent: Mapping[Linear, Matrices] = NONE_LENT) -> Device:
        accelerator, config, calls = self._accelerator, self._config, self._program.calls
        self._weights = Weights(source, accelerator.device, self._dtype, self._advance, lent)
        with self._starting("the weights", "use more devices, or --quantization int8 or int4"):
            self._weights.load(calls)
        with self._starting("the adapters' slots", "lower --max-loras or --max-lora-rank"):
            slots, rank = config.adapter_slots, config.max_adapter_rank
            self._adapters = Adapters(self._weights, calls, slots, rank, config.adapter_targets)
        needed = working_bytes(self._program, self._kernels, self.max_rows, self.max_draws)
        needed += KEPT_TOKENS * TOKEN_BYTES if self._program.head else 0
        return Device(
            backend=config.backend,
            description=f"{accelerator.description}, {config.dtype}",
            weight_bytes=self._weights.bytes,
            cache_bytes=accelerator.cache_room(needed),
            step_tokens=accelerator.max_rows,
            balance_rows=accelerator.balance_rows,
            is_asynchronous=True,
            fixes_slots=True,
        )

    def matrix(self, linear: Linear) -> Matrices:
        return self._weights.linear(linear)

    def allocate(self, cache: CacheShape) -> None:
        program, kernels, config = self._program, self._kernels, self._config
        with self._starting("the cache", "lower --gpu-memory-utilization or the cache's size"):
            self.passes = Passes(
                program,
                self._accelerator,
                kernels,
                self._weights,
                self._adapters,
                cache,
                self._cache_type,
                self._advance,
            )
            if sizes := self._graph_sizes():
                self.passes.capture(sizes)
            if kernels.keeps_bits:
                check_bits(
                    self.passes,
                    self._accelerator.max_rows,
                    self.max_draws,
                    config.rank.is_first_stage,
                )

    def _graph_sizes(self) -> list[int]:
        if not self._accelerator.can_capture:
            return []
        asked = self._config.graph_sizes
        return [size for size in (GRAPH_SIZES if asked is None else asked) if size <= self.max_rows]

    def forward(self, spans: list[Span], given: Floats | torch.Tensor | None = None) -> None:
        with self._stepping(rows=count_rows(spans)):
            self.passes.forward(spans, given)
        self._advance()
        self._calm_passes += 1
        if self._calm_passes % CALM_PASSES == 0:
            self.max_rows = min(2 * self.max_rows, len(self.passes.hidden))
            self.max_draws = min(2 * self.max_draws, MAX_DRAWS)

    def draw(self, rows: list[int], draws: list[Draw]) -> Iterator[Drawn]:
        with self._stepping(draws=len(rows)):
            results = self.passes.draw(rows, draws)
        return self._await(results)

    def emit(self, rows: list[int]) -> Floats:
        with self._stepping(draws=len(rows)):
            return self._copy(self.passes.head(self.passes.choose(rows)))

    def streams(self, rows: list[int]) -> Floats:
        with self._stepping():
            return self._copy(self.passes.hidden[self.passes.choose(rows)])

    def blank_rows(self, count: int, width: int) -> torch.Tensor:
        with self._stepping():
            return self.passes.hidden.new_zeros((count, width))

    def copy_streams(self, rows: list[int], out: torch.Tensor) -> None:
        with self._stepping():
            out.copy_(self.passes.hidden[self.passes.choose(rows), : out.shape[1]])

    def load_adapter(self, slot: int, deltas: Mapping[Linear, Sequence[Delta]]) -> None:
        with self._stepping():
            self._adapters.load(slot, deltas)

    def read_pages(self, group: int, pages: Sequence[int]) -> list[bytes]:
        with self._stepping():
            return read_pages(self._accelerator, self.passes.layers.by_group[group], pages)

    def write_pages(self, group: int, pages: Sequence[int], contents: Sequence[bytes]) -> None:
        with self._stepping():
            write_pages(self._accelerator, self.passes.layers.by_group[group], pages, contents)

    def _copy(self, values: torch.Tensor) -> Floats:
        """Out of pinned memory, which is too scarce for the caller to keep."""
        return self._accelerator.download(values)().copy()

    def _await(self, results: Callable[[], list[Drawn]]) -> Iterator[Drawn]:
        with self._stepping():
            yield from results()

    @contextmanager
    def _starting(self, what: str, advice: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if _is_out_of_memory(error):
                raise StartupError(f"{self.device} has no room for {what}; {advice}") from None
            raise

    @contextmanager
    def _stepping(self, rows: int = 0, draws: int = 0) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            if self._accelerator.is_broken():
                raise WorkerLostError(f"{self.device} failed: {reason}") from error
            if not _is_out_of_memory(error):
                raise
            self._calm_passes = 0
            self.max_rows = max(rows // 2 or self.max_rows, self._program.longest_joined)
            self.max_draws = draws // 2 or self.max_draws
            log.warning(
                "%s is out of memory; passes now take %d rows and %d draws at most",
                *(self.device, self.max_rows, self.max_draws),
            )
            raise MemoryError(reason) from None


def _is_out_of_memory(error: RuntimeError) -> bool:
    """torch_npu and the CPU's allocator raise no class of their own."""
    said = str(error)
    return isinstance(error, torch.OutOfMemoryError) or any(
        words in said for words in ("out of memory", "can't allocate memory")
    )
