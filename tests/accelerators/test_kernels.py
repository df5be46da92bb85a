"""Single kernels against float64 arithmetic, at sizes that the small models do not reach."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stanchion.ops.formats import Format, Slice
from stanchion.ops.protocol import Attention, Linear, Rope, Router
from stanchion.ops.tensors.batch import WHOLE, Layout
from stanchion.ops.tensors.cache import make_layers
from stanchion.ops.tensors.weights import Weights
from stanchion.ops.triton import matmul
from stanchion.ops.triton.chip import Chip
from stanchion.ops.triton.kernels import TritonKernels
from stanchion.types.config import CacheShape
from stanchion.types.step import Span
from tests.accelerators.support import CPU

FORMATS = [Format("float32"), Format("int8", 96), Format("int4", 32), Format("fp8", 128)]


def random_rows(format, rows, inputs, rng):
    """Stored rows, and the weights that they mean."""
    if format.is_float:
        values = rng.normal(size=(rows, inputs)).astype(np.float32)
        return Slice.of_floats(values), values
    top, groups = 16 if format.kind == "int4" else 256, (rows, -(-inputs // format.group))
    values, zeros = (rng.integers(top, size=s, dtype=np.uint8) for s in ((rows, inputs), groups))
    scales, levels = (rng.uniform(1, 2, groups) / top).astype(np.float16).astype(np.float32), values
    if format.kind == "fp8":
        values[values & 127 == 127], zeros = 0, 0 * zeros  # NaN is refused at load
        levels = torch.from_numpy(values).view(torch.float8_e4m3fn).float().numpy()
    zero, scale = (x.repeat(format.group, 1)[:, :inputs].astype(float) for x in (zeros, scales))
    return Slice(format, values, scales, zeros), (levels - zero) * scale


def load(formats, outputs, inputs, gated=False, dtype=torch.float32):
    """A matrix in each format, as one stack, and their weights and biases in float64."""
    rng, stored = np.random.default_rng(0), outputs * (1 + gated)
    names = [[f"{index}.gate", f"{index}.up"][: 1 + gated] for index in range(len(formats))]
    linears = tuple(Linear.of(dict.fromkeys(own, outputs), inputs, gated=gated) for own in names)
    slices, weights = zip(*(random_rows(f, stored, inputs, rng) for f in formats), strict=True)
    biases = rng.normal(size=(len(formats), stored)).astype(np.float32)
    source = SimpleNamespace(
        format=lambda linear: formats[linears.index(linear)],
        slices=lambda linear: [slices[linears.index(linear)]],
        bias=lambda linear: biases[linears.index(linear)],
    )
    matrices = Weights(source, CPU, dtype, lambda: None).experts(linears)
    return matrices, torch.tensor(np.array(weights)).double(), torch.tensor(biases).double()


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
    assert_near(kernels.linear(x, matrix, residual), x.double() @ weights.T + bias + residual)
    assert_near(kernels.embed(torch.tensor([outputs - 1, 0]).int(), matrix), weights[[-1, 0]])
    matrix, (weights,), (bias,) = load([format], outputs, inputs, gated=True)
    assert_near(kernels.linear(x, matrix), gate(x.double() @ weights.T + bias))


def test_fp8_gives_the_same_weights_by_conversion_as_from_bytes():
    matrix, (weights,), _ = load([Format("fp8", 128)], 16, 256)
    for capability in (80, 89):
        kernels = TritonKernels(CPU, torch.float32, Chip(capability, 1, 99 << 10))
        assert torch.equal(kernels.embed(torch.arange(16).int(), matrix), weights.float())


def test_segments_side_by_side_give_the_bits_of_segments_in_turn(monkeypatch):
    kernels, (matrix, _, _) = TritonKernels(CPU, torch.float32), load(FORMATS[:1], 9, 2101)
    x, residual = torch.randn(5, 1, 2101), torch.randn(5, 1, 9)
    side_by_side = kernels.linear(x, matrix, residual)
    monkeypatch.setattr(matmul, "SPLIT_ROWS", 0)
    assert torch.equal(kernels.linear(x, matrix, residual), side_by_side)
    monkeypatch.setattr(matmul, "SEGMENTS", 1)
    assert not torch.equal(kernels.linear(x, matrix, residual), side_by_side)


def test_the_tallest_tiles():
    matrix, (weights,), (bias,) = load(FORMATS[2:3], 130, 70, dtype=torch.float16)
    x = torch.randn(131, 1, 70).half()
    got = TritonKernels(CPU, torch.float16).linear(x, matrix)
    assert_near(got, x.double() @ weights.half().double().T + bias)


@pytest.mark.parametrize("formats", [FORMATS[2:3] * 4, FORMATS], ids=["alike", "unlike"])
def test_experts_with_many_rows_and_with_none(kernels, formats):
    matrices, weights, biases = load(formats, 7, 33, gated=True)
    x, chosen = torch.randn(530, 1, 33), torch.tensor([[0, 3]] * 529 + [[2, 3]])
    routes = torch.cat([chosen, torch.rand(530, 2)], 1)
    wanted = gate(torch.einsum("ri,rcoi->rco", x[:, 0].double(), weights[chosen]) + biases[chosen])
    assert_near(kernels.expert_linear(x, routes, matrices), wanted)


def test_routes_break_ties_downwards_and_stay_valid_with_nan(kernels):
    router = Router(12, 3, "sigmoid", groups=3, chosen_groups=2, group_top=2, normalise=True)
    logits = torch.zeros(3, 12)
    logits[1, [3, 6, 7, 10, 11]] = torch.tensor([2.0, 1, 1, 1, 1])
    logits[2] = torch.nan
    level, grouped, broken = kernels.route(logits, router, torch.zeros(12)).tolist()
    assert level == pytest.approx([0, 1, 2, 1 / 3, 1 / 3, 1 / 3])
    assert grouped[:3] == [6, 7, 10]  # the best single expert is in the worst group
    assert len(set(broken[:3]) & set(range(12))) == 3


def attend_on_context(kernels, heads, window, spans, has_room=True):
    """Attention over a random cache, what it should be, and the tiles. Nothing is rotated."""
    torch.manual_seed(0)
    cache, size = CacheShape(240, 5, 1200), 6
    attention = Attention(heads, 1, size, 0.5, Rope((0.0,) * 3), window=window)
    (layer,) = make_layers([attention], cache, Weights(None, CPU, torch.float32, None), kernels)
    layer = replace(layer, tiling=replace(layer.tiling, partials=layer.tiling.partials * has_room))
    pages, x = torch.randperm(240), torch.randn(1200, heads + 2, size)
    slots = (pages[:, None] * 5 + torch.arange(5)).flatten()
    layer.keys[slots], layer.values[slots] = x[:, -2:-1], x[:, -1:]
    layer.keys[slots[max(map(sum, spans)) :]] = layer.values[slots[max(map(sum, spans)) :]] = np.nan
    rows = [position for start, count in spans for position in range(start, start + count)]
    layout = Layout(len(rows), [layer.tiling], cache)
    integers, listed = layout.pack([Span(at, [0] * n, pages.tolist(), 0) for at, n in spans], 1)
    batch = layout.view(torch.from_numpy(integers), listed)
    got = kernels.attend(*x[rows].split([heads, 1, 1], 1), layer, batch)
    seen = [x[max(0, row + 1 - (window or 1200)) : row + 1].double() for row in rows]
    wanted = [(0.5 * own[-1, :-2] @ own[:, -2].T).softmax(-1) @ own[:, -1] for own in seen]
    return got, torch.stack(wanted), listed[layer.tiling]


@pytest.mark.parametrize("heads, window", [(7, None), (7, 600), (70, 3)])
def test_attention_across_segments(kernels, heads, window):
    got, wanted, _ = attend_on_context(kernels, heads, window, [(1100, 1), (509, 5), (1018, 12)])
    assert_near(got, wanted)


def test_attention_split_by_segments_gives_the_bits_of_whole_tiles():
    kernels = TritonKernels(CPU, torch.float32)
    split, _, tiles = attend_on_context(kernels, 7, 600, [(1022, 4), (1026, 1)])
    assert len(tiles) == 6 and all(tile.partial != WHOLE for tile in tiles)
    whole, _, tiles = attend_on_context(kernels, 7, 600, [(1020, 7)], has_room=False)
    assert len(tiles) == 1 and torch.equal(whole[2:], split)
