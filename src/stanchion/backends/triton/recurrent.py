"""The short convolution and the scan, on write-once pages.

The scan goes token by token, with a head's state in registers. To resume, it reads a page's header
and repeats the updates of that page's rows, by the very operations that made them. So a state has
the same bits wherever a span was cut, and a decode writes a state only once in a page.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor

from stanchion.backends.device.batch import Batch
from stanchion.backends.device.layers import ConvolutionLayer, ScanLayer
from stanchion.backends.device.tiles import SPANS
from stanchion.backends.triton.activations import activate, activation_arguments, sigmoid
from stanchion.backends.triton.chip import UNFUSED, Chip, blocks, padded

CONVOLVE_ROWS, CONVOLVE_CHANNELS = 16, 128
BLOCK_VALUES = 2048  # of a state or of heads, for one program
WAVES = 64  # of the scan's small programs, on each processor


def convolve(x: Tensor, layer: ConvolutionLayer, batch: Batch) -> Tensor:
    (rows, channels), tables, out = x.shape, batch.tables[layer.group], x.new_empty(x.shape)
    _convolve[blocks(rows, CONVOLVE_ROWS), blocks(channels, CONVOLVE_CHANNELS)](
        x.contiguous(), layer.rows, layer.taps, layer.bias, out,
        batch.positions, batch.offsets, tables.slots, tables.origins, tables.pages, rows,
        **activation_arguments(layer.activation),
        PAGE_SIZE=tables.size,
        CHANNELS=channels,
        KERNEL=layer.taps.shape[1],
        HEIGHT=CONVOLVE_ROWS,
        BLOCK=CONVOLVE_CHANNELS,
        **UNFUSED,
    )  # fmt: skip
    return out


def scan(chip: Chip, qkv: Tensor, gates: Tensor, layer: ScanLayer, batch: Batch) -> Tensor:
    op, rows, qkv = layer.op, len(qkv), qkv.contiguous()
    tables, spans, key_block = batch.tables[layer.group], batch.tiles[SPANS], padded(op.key_size)
    sizes = {"HEADS": op.heads, "KEY_HEADS": op.key_heads, "DELTA": op.rule == "delta"}
    sizes |= {"KEY_SIZE": op.key_size, "VALUE_SIZE": op.value_size, "KEY_BLOCK": key_block}
    pairs, steps = (
        qkv.new_empty((rows, 2 * op.key_heads, op.key_size)),
        qkv.new_empty((rows, op.heads, 2)),
    )
    height = max(1, BLOCK_VALUES // key_block)
    _prepare_scan[(blocks(rows * max(op.heads, 2 * op.key_heads), height),)](
        qkv, gates.contiguous(), layer.log_rate, layer.step_bias, pairs, steps,
        layer.keys, layer.log_decays, tables.slots, rows, **sizes, HEIGHT=height, **UNFUSED,
    )  # fmt: skip
    out = qkv.new_empty((rows, op.heads * op.value_size))
    value_block = min(padded(op.value_size), height)
    programs = op.heads * blocks(op.value_size, value_block)
    # The grid is fixed once it is captured, so programs stride over however many spans there are.
    _scan[programs, min(rows, blocks(WAVES * chip.processors, programs))](
        qkv, pairs, steps, layer.skip, out, layer.states, layer.keys, layer.updates,
        layer.log_decays, spans.used, spans.table,
        batch.positions, tables.slots, tables.origins, tables.pages,
        **sizes, PAGE_SIZE=tables.size, VALUE_BLOCK=value_block, num_warps=2, **UNFUSED,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["row_count"])
def _convolve(
    x: tl.tensor, cache: tl.tensor, taps: tl.tensor, bias: tl.tensor, out: tl.tensor,
    positions: tl.tensor, offsets: tl.tensor, slots: tl.tensor, origins: tl.tensor,
    pages: tl.tensor, row_count: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr,
    PAGE_SIZE: tl.constexpr, CHANNELS: tl.constexpr, KERNEL: tl.constexpr,
    HEIGHT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Rows of the span come from x, and only earlier ones from the cache, so no write is read."""
    rows = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    is_row, is_channel = rows < row_count, channels < CHANNELS
    position, offset = tl.load(positions + rows, is_row, 0), tl.load(offsets + rows, is_row, 0)
    own_pages = pages + tl.load(origins + rows, is_row, 0)
    total = tl.full((HEIGHT, BLOCK), 0, tl.float32)
    for tap in tl.static_range(KERNEL):
        at, is_in_span = position - (KERNEL - 1 - tap), offset >= KERNEL - 1 - tap
        page = tl.load(own_pages + at // PAGE_SIZE, (at >= 0) & ~is_in_span, -1).to(tl.int64)
        cached = cache + (page * PAGE_SIZE + at % PAGE_SIZE) * CHANNELS + channels
        given = x + (rows - (KERNEL - 1 - tap)) * CHANNELS + channels
        row = tl.load(given, is_row & is_in_span & is_channel, 0)
        row = tl.where(is_in_span, row, tl.load(cached, (page >= 0) & is_channel, 0))
        total += row * tl.load(taps + channels * KERNEL + tap, is_channel, 0)
    slot = tl.load(slots + rows, is_row, -1).to(tl.int64)
    tl.store(cache + slot * CHANNELS + channels, row, (slot >= 0) & is_channel)
    if bias is not None:
        total += tl.load(bias + channels, is_channel, 0)
    total = activate(total, ACTIVATION, LIMIT)
    tl.store(out + rows * CHANNELS + channels, total, is_row & is_channel)


@triton.jit(do_not_specialize=["row_count"])
def _prepare_scan(
    qkv: tl.tensor, gates: tl.tensor, log_rate: tl.tensor, step_bias: tl.tensor,
    pairs: tl.tensor, steps: tl.tensor, cached_keys: tl.tensor, log_decays: tl.tensor,
    slots: tl.tensor, row_count: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, DELTA: tl.constexpr, KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr, KEY_BLOCK: tl.constexpr, HEIGHT: tl.constexpr,
) -> None:  # fmt: skip
    """All that needs no state: queries and keys to `pairs`, decays and strengths to `steps`."""
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    lanes = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    at = tl.arange(0, KEY_BLOCK)[None, :]
    rows, heads = lanes // (2 * KEY_HEADS), lanes % (2 * KEY_HEADS)
    is_kept = (rows < row_count) & (at < KEY_SIZE)
    x = tl.load(qkv + rows * WIDTH + heads * KEY_SIZE + at, is_kept, 0)
    if DELTA:
        x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] + 1e-6)
        x = tl.where(heads < KEY_HEADS, x * KEY_SIZE**-0.5, x)
    tl.store(pairs + lanes * KEY_SIZE + at, x, is_kept)
    slot = tl.load(slots + rows, (rows < row_count) & (heads >= KEY_HEADS), -1).to(tl.int64)
    key = (slot * KEY_HEADS + heads - KEY_HEADS) * KEY_SIZE
    tl.store(cached_keys + key + at, x, (slot >= 0) & (at < KEY_SIZE))

    rows, heads = lanes // HEADS, lanes % HEADS
    is_row, gate = rows < row_count, gates + rows * (2 if DELTA else 1) * HEADS + heads
    step = _softplus(tl.load(gate, is_row, 0) + tl.load(step_bias + heads))
    log_decay = -tl.exp(tl.load(log_rate + heads)) * step
    tl.store(steps + 2 * lanes, log_decay, is_row)
    strength = sigmoid(tl.load(gate + HEADS, is_row, 0)) if DELTA else step
    tl.store(steps + 2 * lanes + 1, strength, is_row)
    slot = tl.load(slots + rows, is_row, -1).to(tl.int64)
    tl.store(log_decays + slot * HEADS + heads, log_decay, slot >= 0)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Slow heads have tiny steps, which 1 + small would round away."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.where(x < 0, 0, x) + tl.where(small < 1 / 32, series, tl.log(1 + small))


@triton.jit
def _scan(
    qkv: tl.tensor, pairs: tl.tensor, steps: tl.tensor, skip: tl.tensor, out: tl.tensor,
    states: tl.tensor, keys: tl.tensor, updates: tl.tensor, log_decays: tl.tensor,
    span_count: tl.tensor, spans: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, origins: tl.tensor, pages: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, DELTA: tl.constexpr, KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr, KEY_BLOCK: tl.constexpr, PAGE_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program has VALUE_BLOCK rows of one head's state, which no other rows affect."""
    VALUES_START: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE
    head, ks = tl.program_id(0) % HEADS, tl.arange(0, KEY_BLOCK)[None, :]
    vs = tl.program_id(0) // HEADS * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)[:, None]
    is_k, is_v = ks < KEY_SIZE, vs < VALUE_SIZE
    own_key, own_value = head // (HEADS // KEY_HEADS) * KEY_SIZE + ks, head * VALUE_SIZE + vs
    headers = states + own_value * KEY_SIZE + ks

    for index in range(tl.program_id(1), tl.load(span_count), tl.num_programs(1)):
        first = tl.load(spans + 5 * index)
        last = tl.load(positions + first) - 1
        own_pages = pages + tl.load(origins + first)
        page = tl.load(own_pages + last // PAGE_SIZE, last >= 0, -1).to(tl.int64)
        state = tl.load(
            headers + page * HEADS * VALUE_SIZE * KEY_SIZE, is_v & is_k & (page >= 0), 0
        )
        for place in tl.range(tl.where(page >= 0, last % PAGE_SIZE + 1, 0), num_stages=3):
            earlier = page * PAGE_SIZE + place
            state *= tl.exp(tl.load(log_decays + earlier * HEADS + head))
            key = tl.load(keys + earlier * KEY_HEADS * KEY_SIZE + own_key, is_k, 0)
            state += key * tl.load(updates + earlier * HEADS * VALUE_SIZE + own_value, is_v, 0)

        for row in tl.range(first, first + tl.load(spans + 5 * index + 1), num_stages=3):
            slot = tl.load(slots + row).to(tl.int64)
            if slot % PAGE_SIZE == 0:
                header = headers + slot // PAGE_SIZE * HEADS * VALUE_SIZE * KEY_SIZE
                tl.store(header, state, is_v & is_k)
            pair, step = pairs + row * VALUES_START + own_key, steps + 2 * (row * HEADS + head)
            query, key = tl.load(pair, is_k, 0), tl.load(pair + KEY_HEADS * KEY_SIZE, is_k, 0)
            values = qkv + row * (VALUES_START + HEADS * VALUE_SIZE) + VALUES_START
            value = tl.load(values + own_value, is_v, 0)
            state *= tl.exp(tl.load(step))
            update = value - tl.sum(state * key, 1)[:, None] if DELTA else value
            update *= tl.load(step + 1)
            state += key * update
            result = tl.sum(state * query, 1)[:, None]
            if skip is not None:
                result += tl.load(skip + head) * value
            tl.store(updates + slot * HEADS * VALUE_SIZE + own_value, update, is_v & (slot >= 0))
            tl.store(out + row * HEADS * VALUE_SIZE + own_value, result, is_v)
