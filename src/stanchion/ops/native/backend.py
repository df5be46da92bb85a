"""The `native` back end: each forward pass is one call into C++."""

from functools import partial

from stanchion.ops import host
from stanchion.ops.backend import WeightSource
from stanchion.ops.census import Census
from stanchion.ops.native.kernels import chosen_instruction_set, load_kernels
from stanchion.ops.native.recorder import Recorder
from stanchion.ops.native.weights import Weights
from stanchion.ops.protocol import Model, hidden_states
from stanchion.types.config import DTYPES, CacheShape, Device, WorkerConfig
from stanchion.types.step import Draw, Drawn, Span

# The default step is sized to take about this long on a context of this many tokens.
STEP_SECONDS = 0.25
STEP_CONTEXT = 4096
FLOPS_PER_LANE = 8e9  # sustained by one core
BYTES_PER_CORE = 12e9  # read from memory each second


class NativeBackend:
    device = "cpu"
    max_rows = 256  # past this, activations outgrow the processor's cache and nothing is gained
    max_draws = 64

    def __init__(self, model: Model, config: WorkerConfig) -> None:
        self._model, self._cache_type = model, DTYPES[config.dtype]
        self._threads = config.threads or host.available_cores()
        self._kernels = load_kernels()
        self._pool = self._kernels.Pool(self._threads)

    @property
    def progress(self) -> int:
        return int(self._pool.progress)

    def load(self, source: WeightSource) -> Device:
        census = Census(self._model)
        round_inputs = self._cache_type != "float32"
        self._weights = Weights(self._kernels, self._pool, census, source, round_inputs)
        core_flops = self._kernels.LANES * FLOPS_PER_LANE
        token_flops = census.flops_per_token + STEP_CONTEXT * census.flops_per_key
        step_tokens = int(STEP_SECONDS * self._threads * core_flops / max(1, token_flops))
        value_bytes = 4 if self._cache_type == "float32" else 2
        return Device(
            backend="native",
            description=f"{self._threads} threads, {chosen_instruction_set()}",
            weight_bytes=self._weights.bytes,
            cache_bytes_per_token=census.cache_values_per_token * value_bytes,
            cache_bytes=int(host.CACHE_SHARE * host.available_memory()),
            step_tokens=min(2048, max(32, step_tokens // 16 * 16)),
            balance_rows=round(core_flops / BYTES_PER_CORE),
        )

    def allocate(self, cache: CacheShape) -> None:
        recorder = partial(
            Recorder, self._kernels, self._pool, self._weights, cache, self._cache_type
        )
        body, head = recorder(self.max_rows), recorder(self.max_draws)
        self._hidden = hidden_states(self._model, body).array
        head_input = head.buffer(self._model.hidden_size)
        self._head_input = head_input.array
        self._logits = self._model.logits(head, head_input).array
        self._body, self._head = body, head
        self.cache_memory = body.cache_memory

    def forward(self, spans: list[Span]) -> None:
        self._body.run(spans, sum(len(span.tokens) for span in spans))

    def draw(self, rows: list[int], draws: list[Draw]) -> list[Drawn]:
        self._hidden.take(rows, axis=0, out=self._head_input[: len(rows)])
        self._head.run([], len(rows))
        return list(map(Drawn._make, self._kernels.draw_tokens(self._pool, self._logits, draws)))
