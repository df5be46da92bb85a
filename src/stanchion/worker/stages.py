"""Pipeline parallelism: some consecutive layers of a model, as a model of their own."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stanchion.ops.census import Census
from stanchion.ops.protocol import Model, Ops, Rows
from stanchion.types.config import Rank
from stanchion.worker.peers import Peers

# Stages are balanced for decoding on a context of this many tokens.
TYPICAL_CONTEXT = 1024


class Stage:
    """Each stage but the last ends in an extra block, which hands its rows on."""

    def __init__(self, model: Model, rank: Rank, peers: Peers) -> None:
        self._model, self._peers = model, peers
        self._layers = stage_layers(model, rank.grid.stages)[rank.stage]
        self.is_first, self.is_last = rank.stage == 0, rank.stage == rank.grid.stages - 1
        self.vocab_size, self.hidden_size = model.vocab_size, model.hidden_size
        self.layer_count = len(self._layers) + (not self.is_last)
        self.max_length = model.max_length

    @contextmanager
    def passing(self, rows: int) -> Iterator[None]:
        """Surrounds each forward pass."""
        if not self.is_first:
            self._peers.receive(rows)
        yield
        if not self.is_last:
            self._peers.send(rows)

    def embed(self, ops: Ops[Rows]) -> Rows:
        if self.is_first:
            return self._model.embed(ops)
        return ops.exchange(self._peers.read_mailbox, None, self.hidden_size)

    def block(self, ops: Ops[Rows], index: int, x: Rows) -> Rows:
        if index < len(self._layers):
            return self._model.block(ops, self._layers[index], x)
        ops.exchange(self._peers.write_mailbox, x, 0)
        return x

    def logits(self, ops: Ops[Rows], x: Rows) -> Rows:
        if self.is_last:
            return self._model.logits(ops, x)
        return ops.exchange(lambda x, out: None, x, self.vocab_size)  # never drawn from

    def ignores(self, tensor: str) -> bool:
        return self._model.ignores(tensor)


def stage_layers(model: Model, stages: int) -> list[range]:
    """The split whose slowest stage is fastest. With few layers, a stage may have none."""
    if stages == 1:
        return [range(model.layer_count)]
    census = Census(model)

    def spent() -> int:
        return census.flops_per_token + TYPICAL_CONTEXT * census.flops_per_key

    totals = [spent()]
    for index in range(model.layer_count):
        model.block(census, index, model.hidden_size)
        totals.append(spent())
    model.logits(census, model.hidden_size)
    costs = [after - before for before, after in itertools.pairwise([*totals, spent()])]
    ends = [0, *balanced_ends(costs, stages)[:-1], model.layer_count]
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def balanced_ends(costs: Sequence[int], parts: int) -> list[int]:
    """Where each part ends. The last item, which is the head, stays in the last part."""
    before = [0, *itertools.accumulate(costs)]
    # For each number of items: the costs of its best split so far, dearest first, and the ends.
    best = [([total], [count]) for count, total in enumerate(before)]
    for _ in range(parts - 1):
        best = [
            min(
                (sorted([*totals, before[end] - before[start]], reverse=True), [*ends, end])
                for start, (totals, ends) in enumerate(best[: min(end + 1, len(costs))])
            )
            for end in range(len(before))
        ]
    return best[-1][1]
