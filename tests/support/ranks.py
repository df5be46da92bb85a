"""The ranks of a grid as threads, which start far faster than processes that import PyTorch."""

import queue
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace

from stanchion.cluster.merge import merge_devices
from stanchion.parallel.collectives import Collectives
from stanchion.types.worker import Rank
from stanchion.worker.runner import Runner

PATIENCE = 60  # only keeps a failure finite


class QueuedCollectives(Collectives):
    """Only the carrying of bytes is replaced."""

    def __init__(self, rank, queues):
        super().__init__(rank)
        self._queues = queues

    def _connect(self, device):
        pass

    def wait_for_all(self):
        pass

    def _all_gather(self, shares):
        first = self._rank.index - self._rank.shard
        others = [shard for shard in range(len(shares)) if shard != self._rank.shard]
        for shard in others:
            self._send(shares[self._rank.shard], first + shard)
        for shard in others:
            self._receive(shares[shard], first + shard)

    def _send(self, rows, target):
        self._queues[self._rank.index, target].put(rows)

    def _receive(self, rows, source):
        sent = self._queues[source, self._rank.index].get(timeout=PATIENCE)
        assert sent.shape == rows.shape
        rows.copy_(sent)


class ThreadRanks:
    """Stands in for one Runner."""

    def __init__(self, config, grid):
        ranks = [Rank(grid, index, 0, grid.ranks) for index in range(grid.ranks)]
        queues = {(a.index, b.index): queue.SimpleQueue() for a in ranks for b in ranks}
        self.runners = [
            Runner(replace(config, rank=rank), QueuedCollectives(rank, queues)) for rank in ranks
        ]
        self._threads, self._grid = ThreadPoolExecutor(grid.ranks), grid

    def _each(self, method, *arguments):
        calls = [self._threads.submit(method, runner, *arguments) for runner in self.runners]
        for call in as_completed(calls):
            call.result()  # the first error is the cause of the rest
        return [call.result() for call in calls]

    def load(self):
        return merge_devices(self._each(Runner.load))

    def allocate(self, cache):
        self._each(Runner.allocate, cache)

    def execute(self, step):
        results = self._each(Runner.execute, step)[-self._grid.tensor_size :]
        # Only the ranks that hold the draft have guesses.
        first, *others = ([drawn._replace(guesses=()) for drawn in own] for own in results)
        assert all(own == first for own in others)
        return results[-1]
