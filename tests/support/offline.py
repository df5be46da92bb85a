"""Drives the real scheduler and kernels in this process, with no worker or text between."""

from collections import defaultdict

import numpy as np

from stanchion.core.scheduler import Scheduler
from stanchion.types.config import CacheShape, SchedulerConfig, WorkerConfig
from stanchion.types.request import Request
from stanchion.types.step import GREEDY, Step
from stanchion.worker.runner import Runner
from tests.support.ranks import ThreadRanks
from tests.support.tiny import VOCAB_SIZE

MAX_LENGTH = 704


class Offline:
    def __init__(
        self,
        folder,
        dtype="float16",
        threads=2,
        page_size=16,
        tokens=8192,
        quantization=None,
        grid=None,
        **steps,
    ):
        cache = CacheShape(-(-tokens // page_size), page_size, min(tokens, MAX_LENGTH))
        config = WorkerConfig(str(folder), dtype, threads, quantization)
        self.runner = ThreadRanks(config, grid) if grid else Runner(config)
        self._runners = self.runner.runners if grid else [self.runner]
        self.device = self.runner.load()
        self.runner.allocate(cache)
        defaults = {"max_sequences": 64, "step_tokens": 4096, "balance_rows": 200}
        self.scheduler = Scheduler(
            SchedulerConfig(cache=cache, vocab_size=VOCAB_SIZE, **(defaults | steps))
        )
        self.stats = self.scheduler.stats

    def spoil_cache(self):
        """Fill every page with NaN, so that reading an unwritten slot shows."""
        for runner in self._runners:
            for memory in runner._backend.cache_memory:
                memory[:] = np.uint8(0xFF)

    def run(self, requests):
        """For each request, the Drawn of its scored prompt tokens and then of its own."""
        sequences = [self.scheduler.add(request) for request in requests]
        results = defaultdict(list)
        while works := self.scheduler.schedule():
            step = Step([work.span for work in works], [d for work in works for d in work.draws])
            drawn = iter(self.runner.execute(step))
            for work in works:
                self.scheduler.commit(work, [next(drawn) for _ in work.draws])
            for update in self.scheduler.take_updates():
                assert update.error is None, update.error
                results[update.sequence] += update.prompt_scores + update.tokens
        assert all(sequence.ended for sequence in sequences)
        return [results[sequence] for sequence in sequences]

    def scores(self, ids):
        """The logprob of each token after the first."""
        (drawn,) = self.run([Request(ids, GREEDY, max_tokens=0, prompt_logprobs=0)])
        return [row.logprob for row in drawn]
