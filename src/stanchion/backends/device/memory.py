"""The memory that a program's passes will need, besides its weights and its cache."""

from stanchion import ops
from stanchion.backends.device.kernels import INDEXED_VALUES, Kernels
from stanchion.backends.rotations import rotated_positions
from stanchion.ops import costs

LIVE_STREAMS = 6  # rows as wide as the residual that a block holds at once
LIVE_LOGITS = 8  # copies of the logits that a draw holds at once


def working_bytes(program: ops.Program, kernels: Kernels, rows: int, draws: int) -> int:
    """A generous estimate, at four bytes a value."""
    calls = program.body.calls
    logits = draws * LIVE_LOGITS * program.head.output.width if program.head else 0
    busiest = max(2 * rows * _row_values(call) + _scratch(call.op, kernels) for call in calls)
    given = sum(call.op.width for call in calls if isinstance(call.op, ops.Given))
    streams = rows * (LIVE_STREAMS * program.body.output.width + given)
    spare_pages = sum(
        cache.header_values + ops.RECURRENT_PAGE_SIZE * cache.row_values
        for cache in costs.caches(calls)
        if cache.is_recurrent
    )
    return 4 * (busiest + streams + logits + spare_pages + _table_values(program))


def _row_values(call: ops.Call) -> int:
    """All that a call holds for one row."""
    x = call.inputs[0].width
    match call.op:
        case ops.Linear(stored_rows=stored):
            return x + stored  # as wide as an adapter's deltas
        case ops.Attention() | ops.Scan():
            return 3 * x
        case ops.LatentAttention(heads=heads):
            return x + 2 * heads * call.inputs[1].width
        case ops.ExpertLinear(experts=experts) | ops.MixExperts(experts=experts):
            return call.op.chosen * (experts[0].inputs + experts[0].outputs)
    return x + call.output.width


def _scratch(op: ops.Op, kernels: Kernels) -> int:
    """What it holds whatever the number of rows: attention's partial sums, an indexer's scores."""
    match op:
        case ops.Attention(head_size=size):
            return kernels.tile_limits(op.heads // op.kv_heads, size, size)[1] * op.heads * size
        case ops.LatentAttention(latent_size=size):
            return kernels.tile_limits(op.heads, op.cache.row_values, size)[1] * op.heads * size
    return INDEXED_VALUES if isinstance(op, ops.Indexer) else 0


def _table_values(program: ops.Program) -> int:
    tables, length = {}, program.max_length
    for op in (call.op for call in program.calls):
        if isinstance(op, ops.Attention | ops.LatentAttention | ops.Indexer):
            dual_chunk = op.dual_chunk if isinstance(op, ops.Attention) else None
            tables[op.rope] = rotated_positions(dual_chunk, length) * op.rope.width + length
    return sum(tables.values())
