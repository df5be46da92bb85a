"""Small programs on the whole back end: joined rows, given rows, adapters and moved pages."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stanchion import ops
from stanchion.backends.device import tiles
from stanchion.backends.device.accelerator import Accelerator, Processor, open_accelerator
from stanchion.backends.device.backend import TensorBackend
from stanchion.backends.triton import attention as triton_attention
from stanchion.backends.triton import matmul
from stanchion.checkpoint.source import Delta
from stanchion.ops import GELU_ERF, Attention, Given, Rope, ScoreScale, costs
from stanchion.ops.clamp import Clamp
from stanchion.ops.ranges import consecutive
from stanchion.types.cache import CacheShape
from stanchion.types.moves import NO_SLOT
from stanchion.types.step import Span
from stanchion.types.worker import WorkerConfig
from tests.backends.device.support import CPU, OnTensors, StandInRuntime
from tests.backends.device.test_kernels import FORMATS, assert_near, gate, make, vectors
from tests.support.tiny import token_ids

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows hold anything


def start(kernels, body, head=None, source=None, joined=0, length=8, runtime=None, **settings):
    """With no self-check, unless it is asked for."""
    kernels.keeps_bits &= settings.pop("self_check", False)
    trace = ops.Trace(body)
    program = ops.Program(trace, head and ops.Trace(head, trace.output.width), 1, length, joined)
    config = WorkerConfig(None, "float32", 1, **settings)
    device = Accelerator(CPU, runtime, 0.5) if runtime else Processor(1)
    backend = TensorBackend(program, config, device, lambda *_: kernels)
    backend.load(source)
    groups = costs.cache_groups(program.calls, program.calls, 8, "float32")
    backend.allocate(CacheShape(groups, (64,) * len(groups), length))
    return backend


def span(start, rows, **fields):
    return Span(start, [0] * rows, [], 0, **fields)


def run(backend, spans, given=None):
    backend.forward(spans, None if given is None else given.numpy())
    return torch.from_numpy(backend.streams(list(range(sum(len(s.tokens) for s in spans)))))


@pytest.mark.parametrize("window, joins", [(None, True), (9, True), (None, False)])
def test_joined_rows_see_each_other_turned_by_coordinates(kernels, window, joins, monkeypatch):
    for module in (tiles, triton_attention):
        monkeypatch.setattr(module, "SEGMENT", 64)
    rope = Rope(tuple(0.8 ** np.arange(30)), interleaved=not joins, axes=(2, 0, 1) * 10)
    op = Attention("a", 2, 1, 72, ScoreScale(0.1), rope, window=window, joins=joins)
    backend = start(kernels, lambda tokens: op(Given(288)(tokens)), joined=130, length=140)
    x, places = torch.randn(140, 4, 72), torch.randint(140, (140, 3), dtype=torch.int32)
    ranges = [(2, 50), (50, 61), (62, 70), (71, 139)]

    def attend(first, end):
        own = [(a, b) for a, b in ranges if first <= a < end]
        rows = span(first, end - first, joined=own, coordinates=places[first:end].numpy().tobytes())
        skipped = backend.passes.cache.groups[0].first_page(first)
        return run(backend, [replace(rows, tables=[range(skipped, 18)])], x[first:end].flatten(1))

    got = torch.cat([attend(0, 71), attend(71, 140)])
    turned, angles = x.double(), places[:, None, rope.axes] * torch.tensor(rope.frequencies)
    a, b = (slice(0, 30), slice(30, 60)) if joins else (slice(0, 60, 2), slice(1, 60, 2))
    pairs = torch.complex(turned[:, :3, a], turned[:, :3, b]) * (1j * angles).exp()
    turned[:, :3, a], turned[:, :3, b] = pairs.real, pairs.imag
    is_seen = torch.ones(140, 140).tril()
    for first, end in ranges * joins:
        is_seen[first:end, first:end] = 1
    scores = turned[:, :2] @ turned[:, 2].T * 0.1 + is_seen.triu(1 - (window or 140)).log()[:, None]
    assert_near(got, (scores.softmax(2) @ turned[:, 3]).flatten(1))
    assert backend.max_rows == 130
    # A short span, whose range crosses into a second segment.
    assert not type(kernels).keeps_bits or torch.equal(attend(61, 71), got[61:71])


@pytest.mark.parametrize("kind", ["first", "mean"])
def test_a_range_is_pooled_and_the_head_emits_it(kernels, kind):
    body = lambda tokens: ops.Pool(kind)(Given(130)(tokens))  # noqa: E731
    backend = start(kernels, body, ops.Scale(activation=GELU_ERF), joined=8, self_check=True)
    x, wanted = torch.randn(9, 130), torch.zeros(9, 130)
    spans = [span(0, 2, joined=[(0, 2)]), span(1, 7, joined=[(2, 5), (5, 8)])]
    for rows in (slice(0, 2), slice(2, 3), slice(3, 6), slice(6, 9)):
        wanted[rows] = x[rows].mean(0) if kind == "mean" else x[rows][0]
    assert_near(run(backend, spans, x), wanted)
    exact = wanted * (1 + (wanted.double() / 2**0.5).erf()) / 2
    assert_near(torch.from_numpy(backend.emit([8, 0])), exact[[8, 0]])
    assert not run(backend, spans).any()
    with pytest.raises(ValueError, match="joined range of the step lies outside"):
        run(backend, [span(1, 2, joined=[(0, 2)])])


def test_a_table_is_read_by_a_coordinate_and_gives_zeros_past_its_end(kernels):
    (table,), source, (rows,), _ = make(FORMATS[:1], 4, 5)
    backend = start(kernels, ops.Embed(table, True, 2), source=source)
    placed = span(0, 2, coordinates=np.int32([0, 1, 3, 0, 1, 9]).tobytes())
    wanted = torch.stack([rows[3], 0 * rows[0], rows[0], rows[1]])
    assert_near(run(backend, [placed, span(0, 2)]), wanted)


def test_a_clamp_keeps_nan_and_takes_an_infinite_bound(kernels):
    clamp = Clamp(ops.Vector.of("low", 1), ops.Vector.of("high", 1))
    source = vectors(low=torch.tensor(-1.0), high=torch.tensor(torch.inf))
    backend = start(kernels, lambda tokens: clamp(Given(3)(tokens)), source=source)
    (got,) = run(backend, [span(0, 1)], torch.tensor([[-2, 9, torch.nan]]))
    assert got[:2].tolist() == [-1, 9] and got[2].isnan()


def adapter(rank, inputs, *ranges):
    normal = np.random.default_rng(rank).standard_normal
    return [
        Delta(rows, normal((rank, inputs), np.float32), normal((len(rows), rank), np.float32))
        for rows in ranges
    ]


@pytest.mark.parametrize("format, inputs", [(FORMATS[0], 1800), (FORMATS[2], 64)])
def test_a_graph_serves_adapters_that_are_loaded_after_it(kernels, format, inputs, monkeypatch):
    (linear, _), source, (weights, _), (bias, _) = make([format] * 2, 7, inputs, True, inputs == 64)
    body = lambda tokens: linear(Given(inputs)(tokens))  # noqa: E731
    runtime, x = StandInRuntime(), torch.randn(3, inputs) / inputs**0.5
    settings = {"adapter_slots": 2, "max_adapter_rank": 5, "graph_sizes": (4,)}
    backend = start(kernels, body, source=source, runtime=runtime, **settings)
    base = run(backend, [span(0, 1)] * 3, x)
    adapters = [adapter(5, inputs, range(7), range(7, 14)), adapter(2, inputs, range(9, 12))]
    backend.load_adapter(1, {linear: adapters[0]})
    for slot, deltas in enumerate(adapters):
        backend.load_adapter(slot, {linear: deltas})
    with pytest.raises(ValueError, match=r"rank on 0\.gate is above"):
        backend.load_adapter(0, {linear: adapter(17, inputs, range(7))})

    spans = [span(0, 1, adapter=slot) for slot in (1, NO_SLOT, 0)]
    got, sums = run(backend, spans, x), x.double() @ weights.T + bias
    for row, deltas in (2, adapters[0]), (0, adapters[1]):
        for rows, a, b in deltas:
            sums[row, rows] += torch.tensor(b @ a).double() @ x[row].double()
    assert_near(got, gate(sums))
    assert torch.equal(got[1], base[1]) and runtime.graphs[0].replays == 2
    if type(kernels).keeps_bits:
        monkeypatch.setattr(matmul, "SPLIT_ROWS", 0)
        eager = run(backend, [span(0, 5, adapter=0)], x[2:].repeat(5, 1))
        assert torch.equal(eager[4], got[2])


@pytest.mark.parametrize("format, inputs", [(FORMATS[0], 1800), (FORMATS[2], 64)])
def test_a_graph_serves_an_adapter_of_one_expert(kernels, format, inputs):
    # The stand-in captures Triton's routes as garbage, which could not index the inputs' orders.
    is_permuted = inputs == 64 and not kernels.keeps_bits
    linears, source, weights, biases = make([format] * 3, 7, inputs, True, is_permuted)

    def body(tokens):
        given = Given(inputs + 3)(tokens)
        x, logits = (ops.Columns((run,))(given) for run in consecutive(inputs, 3))
        return ops.ExpertLinear(linears, 2)(x, ops.Router(3, 2)(logits))

    runtime, x = StandInRuntime(), torch.randn(3, inputs) / inputs**0.5
    chosen, deltas = torch.tensor([[1, 2], [0, 1], [0, 1]]), adapter(2, inputs, range(7, 14))
    settings = {"adapter_slots": 2, "graph_sizes": (4,)}
    backend = start(kernels, body, source=source, runtime=runtime, **settings)
    backend.load_adapter(1, {linears[1]: deltas})
    spans = [span(0, 1, adapter=slot) for slot in (1, 0, NO_SLOT)]
    got = run(backend, spans, torch.cat([x, torch.eye(3)[chosen].sum(1)], 1))
    sums = torch.einsum("ri,rcoi->rco", x.double(), weights[chosen]) + biases[chosen]
    sums[0, 0, 7:] += torch.tensor(deltas[0].b @ deltas[0].a).double() @ x[0].double()
    assert_near(got, gate(sums).flatten(1))
    assert runtime.graphs[0].replays == 1


def test_an_adapter_in_the_head_and_in_one_ranks_share(kernels):
    (whole,), source, _, _ = make(FORMATS[:1], 20, 6, gated=True)
    (stored,), (first, second) = source.slices(whole), adapter(3, 6, range(20), range(20, 40))
    share, rows = whole.narrowed(range(16, 20)), [*range(16, 20), *range(36, 40)]
    deltas = {
        whole: [first, second],
        share: [
            Delta(range(4), first.a, first.b[16:]),
            Delta(range(4, 8), second.a, second.b[16:]),
        ],
    }
    source = SimpleNamespace(
        format=lambda _: stored.format,
        slices=lambda own: [stored if own == whole else stored.of_floats(stored.values[rows])],
        bias=lambda _: None,
    )
    body, head = Given(6), lambda x: ops.join(whole(x), share(x))
    backend = start(kernels, body, head, source, adapter_slots=1, self_check=True)
    backend.load_adapter(0, deltas)
    run(backend, [span(0, 1), span(0, 1, adapter=0)], torch.randn(1, 6).repeat(2, 1))
    adapted, base = torch.from_numpy(backend.emit([1, 0]))
    assert (adapted != base).all()
    assert_near(adapted[20:], adapted[16:20])
    assert not kernels.keeps_bits or torch.equal(adapted[20:], adapted[16:20])


@pytest.mark.parametrize("name, dtype", [("qwen3.5", "auto"), ("gemma4-moe", "fp8")])
def test_pages_that_are_read_and_written_elsewhere_carry_a_sequence_on(family, name, dtype):
    engine = OnTensors(family(name)[0], "torch", {"kv_cache_dtype": dtype})
    backend, groups, ids = engine.backend, engine.device.cache_groups, token_ids(21)

    def step(start, end, first):
        tables = [range(first + g.first_page(start), first + g.pages_for(end)) for g in groups]
        return run(backend, [Span(start, ids[start:end], tables, 0)])

    step(0, 20, 0)
    for index, group in enumerate(groups):
        pages = backend.read_pages(index, range(group.pages_for(20)))
        assert {len(page) for page in pages} == {group.page_bytes}
        backend.write_pages(index, range(5, 5 + len(pages)), pages)
    assert torch.equal(step(20, 21, 5), step(20, 21, 0))
    with pytest.raises(ValueError, match="each page of the group takes"):
        backend.write_pages(0, [1], [b"short"])


def test_back_ends_on_one_device_have_one_share_between_them(monkeypatch):
    runtime, config = StandInRuntime(), WorkerConfig(None, "float16", 1, device="cuda")
    runtime.is_available = runtime.device_count = runtime.is_bf16_supported = lambda **_: 1
    monkeypatch.setattr(torch, "cuda", runtime)
    model = open_accelerator(config)
    room = model.cache_room(needed=100)
    runtime.free -= 5 << 30
    assert open_accelerator(config).cache_room(needed=10) == room - (5 << 30) - 10
