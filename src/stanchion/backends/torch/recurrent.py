"""The short convolution, and the scan in its chunked form, on [spans, heads, rows, size]."""

import torch
from torch import Tensor
from torch.nn import functional

from stanchion.backends.device.batch import Batch
from stanchion.backends.device.layers import ConvolutionLayer, ScanLayer
from stanchion.backends.device.tiles import SPANS
from stanchion.backends.torch.rows import activate
from stanchion.backends.torch.tiles import Stack, stacks
from stanchion.ops import RECURRENT_PAGE_SIZE as PAGE_SIZE
from stanchion.types.cache import NO_PAGE
from stanchion.types.moves import NO_SLOT


def convolve(x: Tensor, layer: ConvolutionLayer, batch: Batch) -> Tensor:
    tables, rows = batch.tables[layer.group], torch.arange(len(x), device=x.device)[:, None]
    behind = torch.arange(layer.taps.shape[1] - 1, -1, -1, device=x.device)
    positions = batch.positions[:, None] - behind
    cached = layer.rows[tables.find(rows, positions.clamp(min=0))]
    is_in_span = (behind <= batch.offsets[:, None])[..., None]
    inputs = torch.where(is_in_span, x[(rows - behind).clamp(min=0)], cached)
    out = (inputs.masked_fill(positions[..., None] < 0, 0) * layer.taps.T).sum(1)
    layer.rows[tables.slots.long()] = x
    return activate(out if layer.bias is None else out + layer.bias, layer.activation)


def scan(qkv: Tensor, gates: Tensor, layer: ScanLayer, batch: Batch) -> Tensor:
    op, slots = layer.op, batch.tables[layer.group].slots.long()
    keys_end = 2 * op.key_heads * op.key_size
    queries, keys = torch.unflatten(qkv[:, :keys_end], 1, (2, -1, op.key_size)).unbind(1)
    values = torch.unflatten(qkv[:, keys_end:], 1, (op.heads, -1))
    strengths = functional.softplus(gates[:, : op.heads] + layer.step_bias)
    log_decays = -layer.log_rate.exp() * strengths
    if op.rule == "delta":
        queries, keys = _unit(queries) * op.key_size**-0.5, _unit(keys)
        strengths = gates[:, op.heads :].sigmoid()
    layer.keys[slots], layer.log_decays[slots] = keys, log_decays
    inputs = _spread(queries, layer), _spread(keys, layer), values, strengths, log_decays
    out = values.new_empty((len(qkv) + 1, *values.shape[1:]))
    for stack in stacks(batch.tiles[SPANS]):
        stack.scatter(_scan_stack(inputs, stack, layer, batch), out)
    return (out[:-1] if layer.skip is None else out[:-1] + layer.skip[:, None] * values).flatten(1)


def _scan_stack(inputs: tuple[Tensor, ...], stack: Stack, layer: ScanLayer, batch: Batch) -> Tensor:
    """A chunk is no longer than a page, so at most one page starts in it."""
    state, outputs = _resume(stack.rows[:, :1], layer, batch), []
    all_slots = batch.tables[layer.group].slots.long()
    for first in range(0, stack.rows.shape[1], PAGE_SIZE):
        rows, is_real = (x[:, first : first + PAGE_SIZE] for x in (stack.rows, stack.is_real))
        queries, keys, values, strengths, log_decays = (x[rows].transpose(1, 2) for x in inputs)
        strengths, log_decays = (
            x.masked_fill(~is_real[:, None], 0) for x in (strengths, log_decays)
        )
        faded = log_decays.cumsum(2)[..., None]
        between = (faded - faded.mT).clamp(max=0).exp().tril()  # the decay from row j to row r
        updates = strengths[..., None] * values
        if layer.op.rule == "delta":
            updates = updates - strengths[..., None] * faded.exp() * (keys @ state.mT)
            overlaps = strengths[..., None] * between * (keys @ keys.mT)
            for row in range(1, rows.shape[1]):
                earlier = overlaps[:, :, row : row + 1, :row] @ updates[:, :, :row]
                updates[:, :, row : row + 1] -= earlier
        outputs.append(faded.exp() * (queries @ state.mT) + between * (queries @ keys.mT) @ updates)

        slots = all_slots[rows].masked_fill(~is_real, NO_SLOT)
        layer.updates[slots] = updates.transpose(1, 2)
        is_header = (slots != NO_SLOT) & (slots % PAGE_SIZE == 0)
        page = (slots // PAGE_SIZE).masked_fill(~is_header, NO_PAGE).amax(1)
        layer.states[page] = _fold(state, keys, updates, log_decays, is_header.cumsum(1) == 0)
        if first + PAGE_SIZE < stack.rows.shape[1]:
            state = _fold(state, keys, updates, log_decays, is_real)
    return torch.cat(outputs, 2).transpose(1, 2)


def _resume(rows: Tensor, layer: ScanLayer, batch: Batch) -> Tensor:
    """The state before these rows: the header of the page before them, with its rows folded in."""
    last = batch.positions[rows].long() - 1
    places = torch.arange(PAGE_SIZE, device=rows.device)
    slots = batch.tables[layer.group].find(rows, last.clamp(min=0))
    pages = slots // PAGE_SIZE
    header = layer.states[pages[:, 0]].masked_fill(last[..., None, None] < 0, 0)
    keys, updates, log_decays = (
        cache[pages * PAGE_SIZE + places] for cache in (layer.keys, layer.updates, layer.log_decays)
    )
    keys, updates, logs = (x.transpose(1, 2) for x in (_spread(keys, layer), updates, log_decays))
    return _fold(header, keys, updates, logs, (places <= slots % PAGE_SIZE) & (last >= 0))


def _fold(state: Tensor, keys: Tensor, updates: Tensor, logs: Tensor, is_taken: Tensor) -> Tensor:
    """The state after the rows that are taken. The others may hold NaN."""
    is_left = ~is_taken[:, None, :, None]
    faded = logs[..., None].masked_fill(is_left, 0).cumsum(2)
    weighed = updates.masked_fill(is_left, 0) * (faded[:, :, -1:] - faded).exp()
    return state * faded[:, :, -1:].exp() + weighed.mT @ keys.masked_fill(is_left, 0)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _spread(keys: Tensor, layer: ScanLayer) -> Tensor:
    """From one for each key head to one for each head."""
    return keys.repeat_interleave(layer.op.heads // layer.op.key_heads, -2)
