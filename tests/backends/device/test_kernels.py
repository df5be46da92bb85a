"""Single kernels against float64 arithmetic, at sizes that the small models do not reach."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stanchion import ops
from stanchion.backends.device.adapters import Adapters
from stanchion.backends.device.batch import BatchPacker, Bounds
from stanchion.backends.device.binding import Binder
from stanchion.backends.device.layers import FP8, Layers
from stanchion.backends.device.tiles import WHOLE
from stanchion.backends.device.weights import Weights
from stanchion.backends.torch.kernels import TorchKernels
from stanchion.backends.triton import attention as triton_attention
from stanchion.backends.triton import fp8, indexer, matmul
from stanchion.backends.triton.chip import Chip
from stanchion.backends.triton.kernels import TritonKernels
from stanchion.checkpoint.matrices import MXFP4, NVFP4, Format, Slice
from stanchion.ops import NO_ROPE, SILU, Attention, Linear, Router, ScoreScale, costs
from stanchion.ops.ranges import consecutive
from stanchion.types.cache import NO_PAGE, CacheShape
from stanchion.types.step import Span
from tests.backends.device.ahead_of_time import CHIPS
from tests.backends.device.support import CPU, DEVICE, IS_INTERPRETED

F32 = torch.float32
FORMATS = [Format("float32"), Format("int8", 96), Format("int4", 32), Format("fp8", 128)]
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def e4m3(codes):
    return torch.as_tensor(codes).view(torch.float8_e4m3fn).float().numpy()


def random_fp4(format, rows, inputs, rng):
    codes, groups = rng.integers(16, size=(rows, inputs), dtype=np.uint8), inputs // format.group
    low, high = (0, 60) if format == NVFP4 else (120, 130)
    scales = rng.integers(low, high, (rows, groups), dtype=np.uint8)
    factors = rng.uniform(1, 2, rows).astype(np.float32)
    sizes = e4m3(scales) if format == NVFP4 else 2.0 ** (scales - 127.0)
    weights = E2M1[codes & 7] * (-1.0) ** (codes >> 3) * sizes.repeat(format.group, 1)
    return Slice(format, codes, scales, 0 * scales, factors), weights * factors[:, None]


def random_rows(format, rows, inputs, rng):
    """Stored rows, and the weights that they mean."""
    if format.is_float:
        values = rng.normal(size=(rows, inputs)).astype(np.float32)
        return Slice.of_floats(values), values
    if format.kind == "fp4":
        return random_fp4(format, rows, inputs, rng)
    top, groups = 16 if format.kind == "int4" else 256, (rows, -(-inputs // format.group))
    values, zeros = (rng.integers(top, size=s, dtype=np.uint8) for s in ((rows, inputs), groups))
    scales, levels = (rng.uniform(1, 2, groups) / top).astype(np.float16).astype(np.float32), values
    if format.kind == "fp8":
        values[values & 127 == 127], zeros = 0, 0 * zeros  # NaN is refused at load
        levels = e4m3(values)
    zero, scale = (x.repeat(format.group, 1)[:, :inputs].astype(float) for x in (zeros, scales))
    return Slice(format, values, scales, zeros), (levels - zero) * scale


def make(formats, outputs, inputs, gated=False, is_permuted=False):
    """A Linear in each format, their source, and their weights and biases in float64."""
    rng, stored = np.random.default_rng(0), outputs * (1 + gated)
    names = [[f"{index}.gate", f"{index}.up"][: 1 + gated] for index in range(len(formats))]
    options = {"gated": True, "activation": SILU} if gated else {}
    linears = tuple(Linear.of(dict.fromkeys(own, outputs), inputs, **options) for own in names)
    slices, weights = zip(*(random_rows(f, stored, inputs, rng) for f in formats), strict=True)
    if is_permuted:  # all but the last
        orders = [rng.permutation(inputs).astype(np.int32) for _ in formats[1:]] + [None]
        slices = [replace(own, order=order) for own, order in zip(slices, orders, strict=True)]
        weights = [
            *(w[:, o.argsort()] for w, o in zip(weights, orders[:-1], strict=False)),
            weights[-1],
        ]
    biases = rng.normal(size=(len(formats), stored)).astype(np.float32)
    source = SimpleNamespace(
        format=lambda linear: formats[linears.index(linear)],
        slices=lambda linear: [slices[linears.index(linear)]],
        bias=lambda linear: biases[linears.index(linear)],
    )
    return linears, source, torch.tensor(np.array(weights)).double(), torch.tensor(biases).double()


def load(formats, outputs, inputs, gated=False, dtype=F32):
    linears, source, weights, biases = make(formats, outputs, inputs, gated)
    return Weights(source, CPU, dtype, lambda: None).experts(linears), weights, biases


class Bound:
    """One op, on a cache full of NaN. It is called with every position's inputs, and spans."""

    def __init__(self, kernels, op, *widths, source=None, length=1200, cache_type=F32):
        runs = [ops.Columns((run,)) for run in consecutive(*widths)]
        trace = ops.Trace(lambda x: op(*(columns(x) for columns in runs)), sum(widths))
        groups = costs.cache_groups(trace.calls, trace.calls, 5, "float32")
        self.cache = CacheShape(groups, tuple(g.pages_for(length) for g in groups), length)
        weights = Weights(source, CPU, F32, lambda: None)
        self.layers = Layers(self.cache, cache_type, weights, kernels.tile_limits)
        adapters = Adapters(weights, trace.calls, 0, 0)
        self.run = Binder(kernels, weights, self.layers, adapters, lambda: None).bind(trace)
        for memory in self.layers.caches.values():
            memory.fill_(0x7F if cache_type == FP8 else torch.nan)

    def __call__(self, x, *spans, dropped=()):
        rows = [position for start, count in spans for position in range(start, start + count)]
        packer = BatchPacker(len(rows), list(self.layers.tilings), self.cache)
        spans = [Span(at, [0] * n, self._tables(at, dropped), 0) for at, n in spans]
        self.packed = packer.pack(spans, Bounds(1))
        return self.run(packer.view(torch.from_numpy(self.packed.integers), self.packed), x[rows])

    def _tables(self, start, dropped):
        """Pages lie in reverse, so that a position is not its slot."""
        return [
            [NO_PAGE if n in dropped else count - 1 - n for n in range(g.first_page(start), count)]
            for g, count in zip(self.cache.groups, self.cache.pages, strict=True)
        ]


def gate(x):
    first, second = x.chunk(2, -1)
    return first * first.sigmoid() * second


def assert_near(got, wanted):
    assert got.shape == wanted.shape
    assert (got - wanted).abs().max() < 1e-5 * wanted.abs().max()


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.kind)
@pytest.mark.parametrize("rows, outputs, inputs", [(1, 1, 1), (35, 67, 131), (3, 5, 2101)])
def test_matmul_with_bias_gate_and_residual(kernels, format, rows, outputs, inputs):
    x, residual = torch.randn(rows, 1, inputs), torch.randn(rows, 1, outputs)
    matrix, (weights,), (bias,) = load([format], outputs, inputs)
    assert_near(kernels.linear(x, matrix, F32, residual), x.double() @ weights.T + bias + residual)
    assert_near(kernels.embed(torch.tensor([outputs - 1, 0]).int(), matrix), weights[[-1, 0]])
    matrix, (weights,), (bias,) = load([format], outputs, inputs, gated=True)
    assert_near(kernels.linear(x, matrix, F32), gate(x.double() @ weights.T + bias))


@pytest.mark.parametrize("format", [NVFP4, MXFP4], ids=["nvfp4", "mxfp4"])
@pytest.mark.parametrize("groups", [3, 67])
def test_fp4_experts_stay_packed(kernels, format, groups):
    inputs = groups * format.group
    matrices, weights, biases = load([format] * 3, 7, inputs, gated=True)
    assert matrices.values.nbytes + matrices.scales.nbytes == 3 * 14 * (inputs // 2 + groups)
    x, chosen = torch.randn(2, 1, inputs) / inputs**0.5, torch.tensor([[0, 2], [1, 2]])
    wanted = gate(torch.einsum("ri,rcoi->rco", x[:, 0].double(), weights[chosen]) + biases[chosen])
    assert_near(kernels.expert_linear(x, chosen.float().repeat(1, 2), matrices, F32), wanted)


class WrittenBytes(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        result = operation(*arguments, **named or {})
        self.total += 0 if operation.is_view else result.nbytes
        return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", [*FORMATS[1:], NVFP4, MXFP4], ids=str)
def test_pytorch_expands_weights_in_16_bits_and_rounds_them_once(format, dtype):
    matrix, (weights,), _ = load([format], 64, 384, dtype=dtype)
    matrix, x = replace(matrix, bias=None), torch.eye(384, dtype=dtype)[:, None]
    kernels = TorchKernels(CPU, dtype)
    assert torch.equal(kernels.linear(x, matrix, dtype)[:, 0], weights.T.float().to(dtype))
    with WrittenBytes() as written:
        kernels.linear(x[:1], matrix, dtype)
    assert written.total < (7 if format.kind == "int8" else 12) * weights.numel()


@pytest.mark.parametrize("dtype", [torch.float16] + [torch.bfloat16] * (not IS_INTERPRETED))
@pytest.mark.parametrize("format", [*FORMATS[1:3], Format("int4", 128), NVFP4, MXFP4], ids=str)
def test_triton_expands_weights_exactly_in_tiles_of_any_height(format, dtype):
    linears, source, (weights,), _ = make([format], 64, 384)
    stored = next(iter(source.slices(linears[0])))
    if format.kind == "int4":  # whose scales are rounded first
        scales = torch.from_numpy(stored.scales).repeat_interleave(format.group, 1)
        weights = weights / scales * scales.to(dtype)
    factors = torch.ones(1) if stored.factors is None else torch.from_numpy(stored.factors)
    wanted = (weights.T / factors).float().to(dtype) * factors
    matrix = replace(Weights(source, DEVICE, dtype, lambda: None).experts(linears), bias=None)
    x, kernels = torch.eye(384, dtype=dtype, device=DEVICE)[:, None], TritonKernels(DEVICE, dtype)
    for rows in slice(384), slice(125, 131), slice(320, 384):
        assert torch.equal(kernels.linear(x[rows], matrix, F32)[:, 0].cpu(), wanted[rows])


@pytest.mark.parametrize("format", [Format("int4", 64), MXFP4], ids=str)
def test_hoppers_deeper_blocks_for_few_rows_give_the_bits_of_tall_tiles(format):
    linears, source, _, _ = make([format], 9, 1856)  # whose last deep block is half empty
    matrix = Weights(source, DEVICE, torch.float16, lambda: None).experts(linears)
    kernels = TritonKernels(DEVICE, torch.float16, CHIPS[90] if IS_INTERPRETED else None)
    x = torch.randn(65, 1, 1856).half().to(DEVICE)
    with mock.patch.object(matmul._multiply, "run", wraps=matmul._multiply.run) as launch:
        assert torch.equal(kernels.linear(x[:3], matrix, F32), kernels.linear(x, matrix, F32)[:3])
    depths = [call.kwargs["DEPTH"] for call in launch.call_args_list]
    assert depths == [128, 64] or not IS_INTERPRETED


def test_an_npu_is_kept_to_layouts_that_a_graph_can_hold(monkeypatch):
    npu = SimpleNamespace(config=SimpleNamespace(allow_internal_format=True))
    monkeypatch.setattr(torch, "get_device_module", lambda device: npu)
    TorchKernels(SimpleNamespace(type="npu"), torch.bfloat16)
    assert npu.config.allow_internal_format is False


def test_permuted_inputs_in_a_matrix_and_in_some_experts(kernels):
    linears, source, weights, biases = make(FORMATS[2:3] * 3, 7, 64, is_permuted=True)
    x, chosen = torch.randn(2, 64), torch.tensor([[0, 2], [1, 2]])
    wanted = torch.einsum("ri,rcoi->rco", x.double(), weights[chosen]) + biases[chosen]
    experts = Bound(kernels, ops.ExpertLinear(linears, 2), 64, 4, source=source)
    assert_near(experts(torch.cat([x, chosen, chosen], 1), (0, 2)), wanted.flatten(1))
    assert_near(Bound(kernels, linears[0], 64, source=source)(x, (0, 1)), wanted[:1, 0])


@pytest.mark.parametrize("gated", [False, True])
def test_a_narrow_matrix_at_one_row_launches_a_program_for_each_segment(gated, monkeypatch):
    grids, (matrix, _, _) = [], load(FORMATS[:1], 64, 7168, gated)
    for name in ("_multiply", "_add_segments"):
        monkeypatch.setattr(getattr(matmul, name), "run", lambda grid, **_: grids.append(grid))
    shared_expert = replace(matrix, whole_outputs=2048)
    TritonKernels(CPU, F32).linear(torch.zeros(1, 1, 7168), shared_expert, F32)
    assert grids[0] == (1, 8, 1)


def test_fp8_gives_the_same_weights_by_conversion_as_from_bytes():
    matrix, (weights,), _ = load([Format("fp8", 128)], 16, 256)
    for capability in (80, 89):
        kernels = TritonKernels(CPU, torch.float32, Chip(capability, 1, 99 << 10))
        assert torch.equal(kernels.embed(torch.arange(16).int(), matrix), weights.float())


@pytest.mark.parametrize("group, inputs", [(128, 1900), (160, 131)])
def test_fp8_tensor_cores_take_each_run_of_inputs_with_a_scale_of_its_own(group, inputs):
    kernels = TritonKernels(CPU, torch.float16, Chip(90, 1, 227 << 10))
    experts, weights, biases = load([Format("fp8", group)] * 2, 9, inputs, True, torch.float16)
    sizes = torch.tensor([1e-3, 1, 100, 1])[:, None, None] * 0.9 ** (torch.arange(inputs) // 128)
    x = (torch.randn(4, 2, inputs) * sizes).half()
    x[3, :, 5] = torch.inf
    runs = x.double().split(128, 2)
    scales = [2 ** (run.abs().amax(2, keepdim=True).log2().floor() - 7) for run in runs]
    pairs = zip(runs, scales, strict=True)
    rounded = torch.cat([(run / s).to(torch.float8_e4m3fn).double() * s for run, s in pairs], 2)
    wanted = gate(torch.einsum("rci,coi->rco", rounded, weights) + biases)
    routes = torch.tensor([[0.0, 1, 1, 1]] * 4)
    got = kernels.expert_linear(x, routes, experts, F32)
    for row in range(3):
        assert_near(got[row], wanted[row])
    assert got[3].isnan().all()
    assert torch.equal(kernels.linear(x[1:2], experts, F32), got[1:2])


def test_fp8_rows_have_one_result_in_tiles_of_any_height_under_any_triton(monkeypatch):
    kernels = TritonKernels(CPU, torch.float16, Chip(100, 1, 227 << 10))
    matrix, _, _ = load([Format("fp8", 128)], 9, 256, dtype=torch.float16)
    x = (torch.randn(70, 1, 256) * 1.1 ** torch.arange(70)[:, None, None]).half()
    wanted = torch.cat([kernels.linear(rows, matrix, F32) for rows in x.split(14)])
    for is_older in False, True:
        monkeypatch.setattr(fp8, "IS_OLDER", is_older)
        for rows in 40, 70:
            assert torch.equal(kernels.linear(x[:rows], matrix, F32), wanted[:rows])


@pytest.mark.parametrize("gated", [False, True])
def test_segments_side_by_side_give_the_bits_of_segments_in_turn(gated, monkeypatch):
    kernels, (matrix, _, _) = TritonKernels(CPU, torch.float32), load(FORMATS[:1], 9, 2101, gated)
    x, residual = torch.randn(5, 1, 2101), torch.randn(5, 1, 9)
    side_by_side = kernels.linear(x, matrix, F32, residual)
    monkeypatch.setattr(matmul, "SPLIT_ROWS", 0)
    assert torch.equal(kernels.linear(x, matrix, F32, residual), side_by_side)
    monkeypatch.setattr(matmul, "BUSY_ROWS", 0)
    assert not torch.equal(kernels.linear(x, matrix, F32, residual), side_by_side)


def test_the_tallest_tiles():
    matrix, (weights,), (bias,) = load(FORMATS[2:3], 130, 70, dtype=torch.float16)
    x = torch.randn(131, 1, 70).half()
    got = TritonKernels(CPU, torch.float16).linear(x, matrix, F32)
    assert_near(got, x.double() @ weights.half().double().T + bias)


@pytest.mark.parametrize("formats", [FORMATS[2:3] * 4, FORMATS], ids=["alike", "unlike"])
@pytest.mark.parametrize("rows", [1, 9, 530])
def test_experts_with_many_rows_and_with_none(kernels, formats, rows):
    matrices, weights, biases = load(formats, 7, 33, gated=True)
    x, chosen = torch.randn(rows, 1, 33), torch.tensor([[0, 3]] * (rows - 1) + [[2, 3]])
    routes = torch.cat([chosen, torch.rand(rows, 2)], 1)
    wanted = gate(torch.einsum("ri,rcoi->rco", x[:, 0].double(), weights[chosen]) + biases[chosen])
    assert_near(kernels.expert_linear(x, routes, matrices, F32), wanted)


@pytest.mark.parametrize("rows", [3, 150])
def test_each_pair_finds_its_expert_among_many_however_uneven(kernels, rows):
    matrices, weights, biases = load(FORMATS[:1] * 12, 3, 5)
    x, odds = torch.randn(rows, 2, 5), torch.tensor([3.0, 0, 9, 1, 0, 0, 1, 30, 1, 0, 1, 1, 5])
    chosen = odds.expand(rows, -1).multinomial(2) - 1
    got = kernels.expert_linear(x, chosen.float().repeat(1, 2), matrices, F32)
    wanted = torch.einsum("rci,rcoi->rco", x.double(), weights[chosen]) + biases[chosen]
    assert_near(got[chosen >= 0], wanted[chosen >= 0])


def test_routes_break_ties_downwards_and_stay_valid_with_nan(kernels):
    router = Router(12, 3, "sigmoid", groups=3, chosen_groups=2, group_top=2, normalise=True)
    logits = torch.zeros(3, 12)
    logits[1, [3, 6, 7, 10, 11]] = torch.tensor([2.0, 1, 1, 1, 1])
    logits[2] = torch.nan
    level, grouped, broken = kernels.route(logits, router, torch.zeros(12), None).tolist()
    assert level == pytest.approx([0, 1, 2, 1 / 3, 1 / 3, 1 / 3])
    assert grouped[:3] == [6, 7, 10]  # the best single expert is in the worst group
    assert len(set(broken[:3]) & set(range(12))) == 3


def vectors(**values):
    """A source of these, and of norms that have no weight."""
    return SimpleNamespace(
        vector=lambda vector: values[vector.name].flatten().numpy(),
        norm=lambda norm: (np.ones(norm.width, np.float32), None),
    )


def attend_on_context(kernels, heads, window, spans, size=6):
    """Attention with sinks over a random cache, what it should be, and the tiles."""
    torch.manual_seed(0)
    x, sinks, end = torch.randn(1200, heads + 2, size), torch.randn(heads), max(map(sum, spans))
    op = Attention("a", heads, 1, size, ScoreScale(size**-0.5), NO_ROPE, window=window)
    op = replace(op, sinks=ops.Vector.of("sinks", heads))
    attend = Bound(kernels, op, x[0].numel(), source=vectors(sinks=sinks))
    slots = torch.arange(1200).view(-1, 5).flip(0).flatten()[:end]
    for part, values in zip("kv", x[:end, -2:, None].unbind(1), strict=True):
        attend.layers.caches["a", part].flatten(0, 1)[slots] = values

    def wanted(row):
        seen = x[max(0, row + 1 - (window or 1200)) : row + 1].double()
        scores = torch.cat([sinks[:, None], seen[-1, :-2] @ seen[:, -2].T / size**0.5], 1)
        return (scores.softmax(1)[:, 1:] @ seen[:, -1]).flatten()

    rows = [wanted(row) for start, count in spans for row in range(start, start + count)]
    return attend(x.flatten(1), *spans), torch.stack(rows), attend.packed.tiles[0]


@pytest.mark.parametrize("heads, window", [(7, None), (7, 600), (70, 3)])
def test_attention_across_segments(kernels, heads, window):
    got, wanted, _ = attend_on_context(kernels, heads, window, [(1100, 1), (509, 5), (1018, 12)])
    assert_near(got, wanted)


def test_a_chunk_that_lies_before_the_window_is_not_read(kernels):
    x, op = torch.randn(27, 12), Attention("a", 1, 1, 4, ScoreScale(1), NO_ROPE, window=3)
    attend = Bound(kernels, replace(op, dual_chunk=ops.DualChunk(10, 12, 0)), 12, length=60)
    attend(x, (0, 26))
    queries, keys, values = x[24:].double().split(4, 1)
    assert_near(attend(x, (26, 1)), (queries[-1:] @ keys.T).softmax(1) @ values)


@pytest.mark.parametrize("scale", [-0.1, 0, 1e12])
def test_attention_takes_any_scale(kernels, scale):
    x, op = torch.randn(5, 12), Attention("a", 1, 1, 4, ScoreScale(scale), NO_ROPE)
    queries, keys, values = x.double().split(4, 1)
    wanted = (scale * queries[-1:] @ keys.T).softmax(1) @ values
    assert_near(Bound(kernels, op, 12, length=5)(x, (0, 5))[-1:], wanted)


def test_attention_with_heads_of_512(kernels):
    assert_near(*attend_on_context(kernels, 3, None, [(30, 7)], size=512)[:2])


def test_attention_split_by_segments_gives_the_bits_of_whole_tiles(monkeypatch):
    kernels = TritonKernels(CPU, F32)
    split, _, tiles = attend_on_context(kernels, 7, 600, [(1022, 4), (1026, 1)])
    assert len(tiles) == 6 and WHOLE not in tiles[:, -1]
    monkeypatch.setattr(triton_attention, "PARTIALS", 0)
    whole, _, tiles = attend_on_context(kernels, 7, 600, [(1020, 7)])
    assert len(tiles) == 1 and torch.equal(whole[2:], split)
    monkeypatch.setattr(triton_attention, "HELD_SUMS", 0)
    monkeypatch.setattr(triton_attention, "PARKED_COLUMNS", 4)
    assert torch.equal(attend_on_context(kernels, 7, 600, [(1020, 7)])[0], whole)


@pytest.mark.parametrize("capability, heads", [(90, 16), (100, 21)])
def test_few_latent_heads_fill_a_tile_with_rows_whose_bits_ignore_the_cuts(capability, heads):
    """As R1's on eight ranks and on six, and across the end of a segment."""
    torch.manual_seed(0)
    (expand,), source, (weights,), _ = make(FORMATS[:1], heads * 8, 512)
    source.bias, source.norm = lambda linear: None, vectors().norm
    scale, norm, unturned = ScoreScale(0.02), ops.Norm(None, 512, 1e-20), ops.Rope((0.0,) * 32)
    op = ops.LatentAttention("a", heads, 4, 4, scale, unturned, norm, expand)
    kernels = TritonKernels(CPU, torch.float16, Chip(capability, 1, 227 << 10))
    attend = Bound(kernels, op, heads * 68, 576, source=source, length=520, cache_type=torch.half)
    queries, latents = torch.randn(520, heads, 68), torch.randn(520, 576).sign()
    attend.layers.caches["a", "k"].copy_(latents.view(-1, 5, 1, 576).flip(0))
    x, height = torch.cat([queries.flatten(1), latents], 1), 64 // heads

    whole = attend(x, (509, 2 * height))
    assert attend.packed.tiles[0][:, [1, 4]].tolist() == [[height, WHOLE]] * 2
    cut = attend(x, (509, 1), (510, height), (510 + height, height - 1))
    assert torch.equal(cut, whole) and len(attend.packed.tiles[0]) == 5

    expanded = (latents[:, :512].double() @ weights.T).view(520, heads, 8)
    keys = torch.cat([expanded[..., :4], latents[:, None, 512:].expand(-1, heads, -1)], 2)
    for end, got in enumerate(whole, 510):
        scores = 0.02 * torch.einsum("hd,khd->hk", queries[end - 1].double(), keys[:end])
        wanted = torch.einsum("hk,khd->hd", scores.softmax(1), expanded[:end, :, 4:]).flatten()
        assert (got - wanted).abs().max() < 2e-3 * wanted.abs().max()  # float16's rounding


def test_an_fp8_cache_rounds_to_nearest_even_and_saturates(kernels):
    levels = torch.from_numpy(e4m3(np.arange(127, dtype=np.uint8)))
    ties = (levels[1:] + levels[:-1]) / 2
    near = [ties.nextafter(torch.tensor(limit)) for limit in (0.0, 999.0)]
    sizes = torch.cat([levels, ties, *near, torch.tensor([449, 465, 1e9, torch.inf])])
    x = torch.stack([torch.zeros_like(sizes), torch.zeros_like(sizes), sizes]).repeat(2, 1)
    x[-1] *= -1
    op = Attention("a", 1, 1, len(sizes), ScoreScale(1), NO_ROPE, window=1)
    got = Bound(kernels, op, 3 * len(sizes), length=5, cache_type=FP8)(x.view(2, -1), (0, 2))
    assert torch.equal(got, x[2::3].clamp(-448, 448).to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("weight", [1.0, -1.0, 0.0])
def test_the_indexer_lists_the_best_and_breaks_ties_downwards(kernels, weight, monkeypatch):
    monkeypatch.setattr(indexer, "LARGEST_BLOCK", 32)
    monkeypatch.setattr(indexer, "INDEXED_VALUES", 3 * 70)
    monkeypatch.setattr("stanchion.backends.torch.attention.BLOCK_VALUES", 1)
    # Keys of plus or minus one stay so under the norm, and whole scores tie often.
    queries, keys = torch.randint(-3, 4, (70, 2, 4)).float(), torch.randn(70, 4).sign()
    x = torch.cat([queries.flatten(1), keys, torch.full((70, 2), weight)], 1)
    op = ops.Indexer("i", 2, 4, 40, NO_ROPE, ops.Norm(None, 4, 1e-20))
    select = Bound(kernels, op, 8, 4, 2, source=vectors(), length=70)
    select.layers.caches["i", "k"].copy_(keys.view(14, 5, 1, 4).flip(0))
    got = select(x, (38, 4), (68, 2))
    for row, listed in zip([38, 39, 40, 41, 68, 69], got.tolist(), strict=True):
        scores = (weight * (queries[row] @ keys[: row + 1].T).relu().sum(0)).tolist()
        best = sorted(range(row + 1), key=lambda at: (-scores[at], at))[:40]
        assert listed == sorted(best) + [-1] * (40 - len(best))


def in_pieces(bound, x):
    """Cut in and between pages, with a wrong draft, a repeated step, and a page not kept."""
    first = bound(x, (0, 2))
    bound(x.flip(0), (2, 3))
    pieces = [first, bound(x, (2, 14)), bound(x, (16, 1)), bound(x, (17, 34), dropped=[2])]
    bound(x, (51, 3))
    return torch.cat([*pieces, bound(x, (51, 3))])


def test_a_convolution_goes_on_from_its_pages(kernels):
    x, taps, bias = torch.randn(54, 130), torch.randn(130, 1, 4), torch.randn(130)
    op = ops.Convolve("c", ops.Vector.of("taps", 130, 1, 4), ops.Vector.of("bias", 130), SILU)
    convolve = Bound(kernels, op, 130, source=vectors(taps=taps, bias=bias), length=54)
    got, sums = in_pieces(convolve, x), torch.conv1d(x.T, taps, bias, padding=3, groups=130)
    assert_near(got, (sums * sums.sigmoid()).T[:54])
    assert not kernels.keeps_bits or torch.equal(got, convolve(x, (0, 54)))


@pytest.mark.parametrize("rule, value_size", [("delta", 20), ("mamba2", 3)])
def test_a_scan_goes_on_from_its_pages(kernels, rule, value_size):
    given = {
        "rate": torch.tensor([-3.0, 0]),
        "bias": torch.tensor([-6.0, 1]),
        "skip": torch.randn(2),
    }
    op = ops.Scan("s", rule, 2, 1, 70, value_size, *(ops.Vector.of(name, 2) for name in given))
    x = torch.randn(54, 140 + 2 * value_size + 2 * op.gates)
    state, wanted = torch.zeros(2, 70, value_size).double(), []
    for q, k, v, gates in (row.split([70, 70, 2 * value_size, 2 * op.gates]) for row in x.double()):
        step, v = (gates[:2] + given["bias"]).exp().log1p()[:, None], v.view(2, -1)
        state, update = state * (-given["rate"].exp()[:, None] * step).exp()[..., None], step * v
        if rule == "delta":
            q, k = q / (q @ q + 1e-6).sqrt() / 70**0.5, k / (k @ k + 1e-6).sqrt()
            update = gates[2:, None].sigmoid() * (v - k @ state)
        state = state + k[:, None] * update[:, None]
        wanted.append((q @ state + given["skip"][:, None] * v).flatten())
    widths = 140 + 2 * value_size, 2 * op.gates
    scan = Bound(kernels, op, *widths, source=vectors(**given), length=54)
    got = in_pieces(scan, x)
    assert_near(got, torch.stack(wanted))
    assert not kernels.keeps_bits or torch.equal(got, scan(x, (0, 54), dropped=range(4)))
