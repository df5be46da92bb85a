"""A back end made of any set of kernels on PyTorch tensors."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from stanchion.folder import read_json
from stanchion.ops.backend import WeightSource
from stanchion.ops.protocol import Model
from stanchion.ops.tensors.accelerator import Accelerator
from stanchion.ops.tensors.cache import make_layers
from stanchion.ops.tensors.inventory import Inventory
from stanchion.ops.tensors.kernels import MakeKernels
from stanchion.ops.tensors.passes import Passes
from stanchion.ops.tensors.self_check import check_bits
from stanchion.ops.tensors.weights import Weights
from stanchion.types.config import DTYPES, CacheShape, Device, WorkerConfig
from stanchion.types.errors import StartupError, WorkerLostError
from stanchion.types.step import Draw, Drawn, Span

log = logging.getLogger(__name__)

# Past the last, a pass takes longer than its launches do.
GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512)
MAX_DRAWS = 128
CALM_PASSES = 1000  # without running out of memory, after which passes that shrank double again


class TensorBackend:
    """When memory runs out it lowers its limits and raises MemoryError: run the step again."""

    def __init__(
        self,
        model: Model,
        config: WorkerConfig,
        accelerator: Accelerator,
        make_kernels: MakeKernels,
    ) -> None:
        self._model, self._config, self._accelerator = model, config, accelerator
        self._dtype = activation_type(config)
        self._kernels = make_kernels(accelerator.device, self._dtype)
        self.device = str(accelerator.device)
        self.max_rows, self.max_draws = accelerator.max_rows, MAX_DRAWS
        self.progress = self._calm_passes = 0
        if not self._kernels.keeps_bits and config.rank.index == 0:
            log.warning(
                "The %s back end cannot promise equal bits: a reply may vary with the load",
                config.backend,
            )

    def _advance(self) -> None:
        self.progress += 1

    def load(self, source: WeightSource) -> Device:
        accelerator = self._accelerator
        self._weights = Weights(source, accelerator.device, self._dtype, self._advance)
        with self._starting("the weights", "use more devices, or --quantization int8 or int4"):
            self._inventory = inventory = Inventory(self._model, self._weights)
        working_bytes = inventory.working_bytes(self.max_rows, self.max_draws)
        return Device(
            backend=self._config.backend,
            description=f"{accelerator.description}, {str(self._dtype).removeprefix('torch.')}",
            weight_bytes=self._weights.bytes,
            cache_bytes_per_token=inventory.cache_values_per_token * self._dtype.itemsize,
            cache_bytes=accelerator.cache_room(working_bytes),
            step_tokens=self.max_rows,
            balance_rows=accelerator.balance_rows,
            runs_ahead=True,
        )

    def allocate(self, cache: CacheShape) -> None:
        model, kernels, rank = self._model, self._kernels, self._config.rank
        with self._starting("the cache", "lower --gpu-memory-utilization or the cache's size"):
            self.layers = make_layers(self._inventory.attentions, cache, self._weights, kernels)
            self._passes = Passes(
                model, self._accelerator, kernels, self._weights, self.layers, cache, self._advance
            )
            if sizes := self._graph_sizes():
                self._passes.capture(sizes)
            if kernels.keeps_bits:
                has_head = rank.stage == rank.grid.stages - 1
                check_bits(self._passes, cache, model.vocab_size, self.max_draws * has_head)

    def _graph_sizes(self) -> list[int]:
        if not (self._kernels.can_be_captured and self._accelerator.can_capture):
            return []
        asked = self._config.graph_sizes
        return [size for size in (GRAPH_SIZES if asked is None else asked) if size <= self.max_rows]

    def forward(self, spans: list[Span]) -> None:
        with self._stepping(rows=sum(len(span.tokens) for span in spans)):
            self._passes.forward(spans)
        self._advance()
        self._calm_passes += 1
        if self._calm_passes % CALM_PASSES == 0:
            self.max_rows = min(2 * self.max_rows, self._accelerator.max_rows)
            self.max_draws = min(2 * self.max_draws, MAX_DRAWS)

    def draw(self, rows: list[int], draws: list[Draw]) -> Iterator[Drawn]:
        with self._stepping(draws=len(rows)):
            results = self._passes.draw(rows, draws)
        return self._await(results)

    def _await(self, results: Callable[[], Iterator[Drawn]]) -> Iterator[Drawn]:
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
            self.max_rows = rows // 2 or self.max_rows
            self.max_draws = draws // 2 or self.max_draws
            log.warning(
                "%s is out of memory; passes now take %d rows and %d draws at most",
                *(self.device, self.max_rows, self.max_draws),
            )
            raise MemoryError(reason) from None


def activation_type(config: WorkerConfig) -> torch.dtype:
    """As in vLLM, "auto" follows the checkpoint in 16 bits. Few CPUs multiply those quickly."""
    name: str = DTYPES[config.dtype]
    if config.dtype == "auto" and config.device == "cpu":
        name = "float32"
    elif config.dtype == "auto":
        values = read_json(Path(config.folder) / "config.json")
        name = "float16" if values.get("dtype", values.get("torch_dtype")) == name else "bfloat16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _is_out_of_memory(error: RuntimeError) -> bool:
    """torch_npu and the CPU's allocator raise no class of their own."""
    said = str(error)
    return isinstance(error, torch.OutOfMemoryError) or any(
        words in said for words in ("out of memory", "can't allocate memory")
    )
