"""Tensor parallelism: each rank computes some output columns of every op, and they are gathered.

No sum is ever split, so every value has the bits that it has in one process.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from stanchion import ops
from stanchion.ops import Trace, Value
from stanchion.ops.ranges import Ranges, count
from stanchion.parallel.gathers import Split, find_companions, needs_float32, places_after_gather
from stanchion.parallel.peers import Peers
from stanchion.types.worker import Rank

# Shares of a matrix start at multiples of this many outputs, which keeps kernels' tiles full.
COLUMN_UNIT = 16

ByHeads = ops.Attention | ops.LatentAttention | ops.Scan
# Ops that can compute any of their columns alone.
ByColumns = ops.Linear | ops.MixExperts | ops.Combine | ops.Scale | ops.Convolve


def shard(trace: Trace, rank: Rank, peers: Peers) -> Trace:
    """One rank's share. Its input and its output are whole."""
    if rank.grid.tensor_size == 1:
        return trace
    return Trace(Sharding(trace, rank, peers).forward, trace.input.width)


class Sharding:
    """Computes a value only when it is read, because the reader picks the split.

    Every rank makes the same choices, and so the same gathers. One that owns nothing of an op
    skips it, and brings a value without columns to the gather.
    """

    def __init__(self, trace: Trace, rank: Rank, peers: Peers) -> None:
        self._trace, self._peers = trace, peers
        self._shard, self._ways = rank.shard, rank.grid.tensor_size
        self._makers = {call.output: call for call in trace.calls}
        self._readers = Counter(value for call in trace.calls for value in call.inputs)
        self._unrounded, self._companions = needs_float32(trace), find_companions(trace)
        self._gathered: Callable[[tuple[Value, ...]], list[Value]] = cache(self._all_gather)
        self._split: Callable[[Value], Split | None] = cache(self._choose)
        self._whole: Callable[[Value], Value] = cache(self._gather)
        self._part: Callable[[Value, Split], Value] = cache(self._take)

    def forward(self, x: Value) -> Value:
        self._input, self._nothing = x, Value(0, x.trace)
        for value in self._makers:
            if self._readers[value] > 1:  # no one reader can pick, and recursion stays shallow
                self._part(value, self._split(value) or self._everywhere(value))
        return self._whole(self._trace.output)

    def _choose(self, value: Value) -> Split | None:
        """How a value is split unless its reader says otherwise. None: every rank computes it."""
        if value not in self._makers:
            return None
        call = self._makers[value]
        match call.op:
            case ops.Linear(replicated=False) | ops.MixExperts():
                return tuple((own,) for own in split(value.width, self._ways, COLUMN_UNIT))
            case ops.Attention() | ops.LatentAttention() | ops.Scan() as op:
                size = value.width // op.heads
                return tuple((_scaled(heads, size),) for heads in self._heads(op))
            case ops.Combine() | ops.Scale() | ops.Convolve():
                return self._split(call.inputs[0])
            case ops.Norm(width=size) if size < value.width:
                shares = self._split(call.inputs[0]) or ()
                is_by_heads = all(run.start % size == 0 for share in shares for run in share)
                return shares if shares and is_by_heads else None
        return None

    def _gather(self, value: Value) -> Value:
        """All its columns, on every rank."""
        if value not in self._makers:
            return self._input if value is self._trace.input else self._nothing
        call = self._makers[value]
        if self._split(value) or isinstance(call.op, ops.ExpertLinear):
            together = self._companions.get(value, (value,))
            return self._gathered(together)[together.index(value)]
        match call.op:
            case ops.Embed(table=table, by_position=False):
                # Split as the head is, so that a tied table is held once.
                own = split(table.outputs, self._ways, COLUMN_UNIT)[self._shard]
                held = ops.Embed(table.narrowed(own))(self._nothing) if own else self._nothing
                return ops.Exchange(self._peers.overlay, value.width)(held)
            case ops.Router() | ops.Indexer():
                return call.op(*map(self._repeated, call.inputs))
        return call.op(*map(self._whole, call.inputs))

    def _take(self, value: Value, shares: Split) -> Value:
        """This rank's columns of it."""
        call, own = self._makers.get(value), shares[self._shard]
        if call and shares == self._split(value) and isinstance(call.op, ByHeads):
            return self._by_heads(call.op, call.inputs)
        is_free = call and self._readers[value] <= 1 and isinstance(call.op, ByColumns)
        if call and (is_free or shares == self._split(value)):
            return self._by_columns(call, shares)
        whole = self._whole(value)
        if own == (range(value.width),):
            return whole
        return ops.Columns(own)(whole) if count(own) else self._nothing

    def _by_columns(self, call: ops.Call, shares: Split) -> Value:
        op, own, width = call.op, shares[self._shard], call.output.width
        summed_over = {ops.Linear: 1, ops.MixExperts: 2}.get(type(op), 0)
        inputs = [self._whole(x) for x in call.inputs[:summed_over]]
        for x in call.inputs[summed_over:]:
            inputs.append(self._part(x, shares) if x.width == width else self._repeated(x))
        if not count(own):
            return self._nothing
        match op:
            case ops.Linear():
                op = op.narrowed(*own)
            case ops.MixExperts():
                op = replace(op, experts=tuple(expert.narrowed(*own) for expert in op.experts))
            case ops.Scale(weight=ops.Vector() as weight) if weight.size > 1:
                op = replace(op, weight=weight.narrowed(*own))
            case ops.Convolve():
                op = replace(op, taps=op.taps.narrowed(*own), bias=_narrowed(op.bias, *own))
        return op(*inputs)

    def _by_heads(self, op: ByHeads, inputs: Sequence[Value]) -> Value:
        shares = self._heads(op)
        columns = zip(*(_head_columns(op, heads) for heads in shares), strict=True)
        parts = [self._part(x, split) for x, split in zip(inputs, columns, strict=False)]
        parts += map(self._repeated, inputs[len(parts) :])
        heads = shares[self._shard]
        return _narrowed_to_heads(op, heads)(*parts) if heads else self._nothing

    def _heads(self, op: ByHeads) -> list[range]:
        return split_heads(op.heads, op.heads // _group_size(op), self._ways)

    def _repeated(self, value: Value) -> Value:
        """For a narrow value, which costs less to compute on every rank than to gather."""
        return self._part(value, self._everywhere(value))

    def _everywhere(self, value: Value) -> Split:
        return ((range(value.width),),) * self._ways

    def _all_gather(self, values: tuple[Value, ...]) -> list[Value]:
        """In one exchange."""
        parts, splits = zip(*map(self._share, values), strict=True)
        own = [part for part in parts if part.width] or [self._nothing]
        widths = [sum(map(count, shares)) for shares in zip(*splits, strict=True)]
        transfer, is_rounded = partial(self._peers.gather, widths), values[0] not in self._unrounded
        exchange = ops.Exchange(transfer, sum(widths), is_rounded)
        whole = exchange(ops.join(*own) if own[1:] else own[0])
        return [
            whole if runs == (range(whole.width),) else ops.Columns(runs)(whole)
            for runs in places_after_gather(splits)
        ]

    def _share(self, value: Value) -> tuple[Value, Split]:
        """This rank's columns of a value to gather, and which columns each rank has."""
        if shares := self._split(value):
            return self._part(value, shares), shares
        op, (x, routes) = self._makers[value].op, map(self._whole, self._makers[value].inputs)
        assert isinstance(op, ops.ExpertLinear)
        size = op.experts[0].outputs
        columns = split(size, self._ways, COLUMN_UNIT)
        shares = tuple(_packed(*[(own, size, 1)] * op.chosen) for own in columns)
        if not (own := columns[self._shard]):
            return self._nothing, shares
        narrowed = tuple(expert.narrowed(own) for expert in op.experts)
        return replace(op, experts=narrowed)(x, routes), shares


def _group_size(op: ByHeads) -> int:
    """How many heads share a key head."""
    if isinstance(op, ops.LatentAttention):
        return 1  # each rank holds the whole latent
    return op.heads // (op.kv_heads if isinstance(op, ops.Attention) else op.key_heads)


def _key_heads(op: ByHeads, heads: range) -> range:
    group = _group_size(op)
    return range(heads.start // group, -(-heads.stop // group)) if heads else heads[:0]


def _head_columns(op: ByHeads, heads: range) -> list[Ranges]:
    """What these heads read of the op's first inputs. They read all of any other."""
    keys = _key_heads(op, heads)
    match op:
        case ops.Attention(head_size=size):
            stored = [(keys, op.kv_heads, size)] * 2 if op.stores else []
            return [_packed((heads, op.heads, size), *stored)]
        case ops.LatentAttention():
            return [_packed((heads, op.heads, op.plain_size + op.rope.width))]
        case ops.Scan():
            key = keys, op.key_heads, op.key_size
            qkv = _packed(key, key, (heads, op.heads, op.value_size))
            return [qkv, _packed(*[(heads, op.heads, 1)] * op.gates)]


def _narrowed_to_heads(op: ByHeads, heads: range) -> ByHeads:
    keys = len(_key_heads(op, heads))
    match op:
        case ops.Attention():
            return replace(op, heads=len(heads), kv_heads=keys, sinks=_narrowed(op.sinks, heads))
        case ops.LatentAttention():
            expand = op.expand.narrowed(_scaled(heads, op.plain_size + op.value_size))
            return replace(op, heads=len(heads), expand=expand)
        case ops.Scan():
            return replace(
                op,
                heads=len(heads),
                key_heads=keys,
                log_rate=op.log_rate.narrowed(heads),
                step_bias=op.step_bias.narrowed(heads),
                skip=_narrowed(op.skip, heads),
            )


def _packed(*fields: tuple[range, int, int]) -> Ranges:
    """Columns of fields that lie side by side. Each is: which heads, of how many, how wide."""
    ranges, first = [], 0
    for taken, heads, size in fields:
        ranges.append(range(first + taken.start * size, first + taken.stop * size))
        first += heads * size
    return tuple(ranges)


def _scaled(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)


def _narrowed(vector: ops.Vector | None, *rows: range) -> ops.Vector | None:
    return vector and vector.narrowed(*rows)


def split(total: int, ways: int, unit: int = 1) -> list[range]:
    """Consecutive ranges that are as even as whole units allow. The first are the longest."""
    each, extra = divmod(-(-total // unit), ways)
    ends = [min(total, unit * (each * way + min(way, extra))) for way in range(ways + 1)]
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
