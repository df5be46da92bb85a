"""Tensor parallelism: each rank computes some output columns of every op, and they are gathered.

No sum is ever split, so every value has the bits that it has in one process.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Generic

from stanchion.ops.protocol import (
    Attention,
    LatentAttention,
    Linear,
    Model,
    Norm,
    Ops,
    Router,
    Rows,
    Transfer,
)
from stanchion.types.config import Rank
from stanchion.worker.peers import Peers

# Shares of a matrix start at multiples of this many outputs, which keeps kernels' tiles full.
COLUMN_UNIT = 16


def shard_of(model: Model, rank: Rank, peers: Peers) -> Model:
    return model if rank.grid.tensor_size == 1 else Shard(model, rank, peers)


class Shard:
    """One rank's columns of a model. Between blocks, every rank has the whole residual."""

    def __init__(self, model: Model, rank: Rank, peers: Peers) -> None:
        self._model, self._rank, self._peers = model, rank, peers
        self.vocab_size, self.hidden_size = model.vocab_size, model.hidden_size
        self.layer_count, self.max_length = model.layer_count, model.max_length

    def _sharded(self, ops: Ops[Rows]) -> "ShardedOps[Rows]":
        return ShardedOps(ops, self._rank, self._peers)

    def embed(self, ops: Ops[Rows]) -> Rows:
        return self._model.embed(self._sharded(ops)).whole()

    def block(self, ops: Ops[Rows], index: int, x: Rows) -> Rows:
        return self._model.block(self._sharded(ops), index, Value.of(x)).whole()

    def logits(self, ops: Ops[Rows], x: Rows) -> Rows:
        return self._model.logits(self._sharded(ops), Value.of(x)).whole()

    def ignores(self, tensor: str) -> bool:
        return self._model.ignores(tensor)


@dataclass(frozen=True, slots=True)
class Value(Generic[Rows]):
    """Activations that are computed only when they are read, because the reader picks the split."""

    whole: Callable[[], Rows]
    share: Callable[[], Rows | None] | None = None  # this rank's columns, if those come first
    # From a linear: itself, and a way to run any narrower one on the same input.
    product: tuple[Linear, Callable[[Linear], Rows]] | None = None

    @staticmethod
    def of(rows: Rows) -> "Value[Rows]":
        return Value(lambda: rows)

    def outputs(self, *parts: range) -> Rows:
        """These outputs of each of the linear's modules."""
        assert self.product is not None
        linear, run = self.product
        return run(_narrowed(linear, *parts))

    def replicated(self) -> Rows:
        """For a narrow linear, which costs less to repeat on every rank than to gather."""
        assert self.product is not None
        linear, run = self.product
        return run(linear)


@dataclass(frozen=True, slots=True)
class Routes(Value[Rows]):
    chosen: int = 0  # experts for each row


class ShardedOps(Generic[Rows]):
    """A rank that owns nothing of an op skips it, and brings None to the gather."""

    def __init__(self, ops: Ops[Rows], rank: Rank, peers: Peers) -> None:
        self._ops, self._peers = ops, peers
        self._shard, self._shards = rank.shard, rank.grid.tensor_size

    def embed(self, table: Linear) -> Value[Rows]:
        # Split as the head is, so that a tied table is held once.
        tokens = self._own(table.outputs)
        held = self._ops.embed(_narrowed(table, tokens)) if tokens else None
        return Value.of(self._ops.exchange(self._peers.overlay, held, table.inputs))

    def norm(self, x: Value[Rows], norm: Norm) -> Value[Rows]:
        return Value.of(self._ops.norm(x.whole(), norm))

    def linear(
        self, x: Value[Rows], linear: Linear, residual: Value[Rows] | None = None
    ) -> Value[Rows]:
        run = partial(self._ops.linear, x.whole())
        added = None if residual is None else self._share(residual, linear.outputs)
        value = self._by_columns(linear.outputs, lambda own: run(_narrowed(linear, own), added))
        return value if residual else replace(value, product=(linear, run))

    def attend(self, qkv: Value[Rows], attention: Attention) -> Value[Rows]:
        size, group = attention.head_size, attention.heads // attention.kv_heads
        shares = split_heads(attention.heads, attention.kv_heads, self._shards)
        mixed = None
        if heads := shares[self._shard]:
            kv_heads = range(heads.start // group, -(-heads.stop // group))
            keys = _scaled(kv_heads, size)
            own = replace(attention, heads=len(heads), kv_heads=len(kv_heads))
            mixed = self._ops.attend(qkv.outputs(_scaled(heads, size), keys, keys), own)
        return Value.of(self._gather(mixed, [_scaled(share, size) for share in shares]))

    def attend_latent(
        self, queries: Value[Rows], latent: Value[Rows], attention: LatentAttention
    ) -> Value[Rows]:
        plain, size = attention.plain_size, attention.value_size
        shares, mixed = split(attention.heads, self._shards), None
        if heads := shares[self._shard]:
            expand = _narrowed(attention.expand, _scaled(heads, plain + size))
            mixed = self._ops.attend_latent(
                queries.outputs(_scaled(heads, plain + attention.rope.width)),
                latent.replicated(),
                replace(attention, heads=len(heads), expand=expand),
            )
        return Value.of(self._gather(mixed, [_scaled(share, size) for share in shares]))

    def route(self, logits: Value[Rows], router: Router) -> Value[Rows]:
        routes = self._ops.route(logits.replicated(), router)
        return Routes(lambda: routes, chosen=router.chosen)

    def expert_linear(
        self, x: Value[Rows], routes: Value[Rows], experts: tuple[Linear, ...]
    ) -> Value[Rows]:
        assert isinstance(routes, Routes)
        rows, width, hidden = x.whole(), experts[0].outputs, None
        if own := self._own(width):
            narrowed = tuple(_narrowed(expert, own) for expert in experts)
            hidden = self._ops.expert_linear(rows, routes.whole(), narrowed)
        return Value.of(self._gather(hidden, self._columns(width), routes.chosen))

    def mix_experts(
        self,
        hidden: Value[Rows],
        routes: Value[Rows],
        experts: tuple[Linear, ...],
        residual: Value[Rows],
    ) -> Value[Rows]:
        rows, added = hidden.whole(), self._share(residual, experts[0].outputs)

        def mix(own: range) -> Rows:
            assert added is not None
            narrowed = tuple(_narrowed(expert, own) for expert in experts)
            return self._ops.mix_experts(rows, routes.whole(), narrowed, added)

        return self._by_columns(experts[0].outputs, mix)

    def exchange(self, transfer: Transfer, x: Value[Rows] | None, width: int) -> Value[Rows]:
        return Value.of(self._ops.exchange(transfer, x.whole() if x else None, width))

    def _columns(self, width: int) -> list[range]:
        return split(width, self._shards, COLUMN_UNIT)

    def _own(self, width: int) -> range:
        return self._columns(width)[self._shard]

    def _by_columns(self, width: int, compute: Callable[[range], Rows]) -> Value[Rows]:
        own = self._own(width)
        share = cache(lambda: compute(own) if own else None)
        return Value(cache(lambda: self._gather(share(), self._columns(width))), share)

    def _share(self, x: Value[Rows], width: int) -> Rows | None:
        if x.share is not None:
            return x.share()
        own = self._own(width)
        return self._ops.exchange(partial(_take, own), x.whole(), len(own)) if own else None

    def _gather(self, x: Rows | None, shares: Sequence[range], slots: int = 1) -> Rows:
        widths = [len(share) for share in shares]
        transfer = partial(self._peers.gather, widths, slots)
        return self._ops.exchange(transfer, x, slots * sum(widths))


def split(count: int, ways: int, unit: int = 1) -> list[range]:
    """Consecutive ranges that are as even as whole units allow. The first are the longest."""
    each, extra = divmod(-(-count // unit), ways)
    ends = [min(count, unit * (each * way + min(way, extra))) for way in range(ways + 1)]
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def split_heads(heads: int, kv_heads: int, ways: int) -> list[range]:
    """Each rank gets whole KV groups or, where ranks outnumber those, a part of one."""
    group = heads // kv_heads
    if ways <= kv_heads:
        return split(heads, ways, group)
    return [
        range(kv_head * group + part.start, kv_head * group + part.stop)
        for kv_head, ranks in enumerate(split(ways, kv_heads))
        for part in split(group, len(ranks))
    ]


def _scaled(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)


def _narrowed(linear: Linear, *rows: range) -> Linear:
    """One range for each part, or one for them all."""
    ranges = rows * len(linear.parts) if len(rows) == 1 else rows
    parts = (replace(part, rows=own) for part, own in zip(linear.parts, ranges, strict=True))
    return replace(linear, parts=tuple(parts))


def _take(columns: range, x: Any, out: Any) -> None:
    out[:] = x[:, columns.start : columns.stop]
