"""Drives the real scheduler and kernels in this process, with no worker or text between."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from stanchion.checkpoint.identity import identify
from stanchion.core.config import SchedulerConfig
from stanchion.core.scheduler import Scheduler
from stanchion.core.work import make_step
from stanchion.engine.sizing import smallest_cache
from stanchion.types.cache import CacheShape
from stanchion.types.request import Request
from stanchion.types.step import GREEDY
from stanchion.types.transfer import merge_receipts
from stanchion.types.worker import WorkerConfig
from stanchion.worker.runner import Runner
from tests.support.ranks import ThreadRanks
from tests.support.tiny import VOCAB_SIZE

MAX_LENGTH = 704


class Offline:
    def __init__(
        self,
        folder,
        dtype="auto",
        threads=2,
        page_size=16,
        tokens=8192,
        quantization=None,
        grid=None,
        tight=False,
        kv_cache_dtype="auto",
        adapter_slots=0,
        product_dtype="int16",
        stores=None,
        draft=None,
        **steps,
    ):
        config = WorkerConfig(
            identify(folder),
            dtype,
            threads,
            quantization,
            block_size=page_size,
            kv_cache_dtype=kv_cache_dtype,
            adapter_slots=adapter_slots,
            product_dtype=product_dtype,
            stores=stores,
            draft=draft,
        )
        self.runner = ThreadRanks(config, grid) if grid else Runner(config)
        self._runners = self.runner.runners if grid else [self.runner]
        self.device = self.runner.load()
        groups = self.device.cache_groups
        pages = tuple(-(-tokens // group.page_size) for group in groups)
        cache = CacheShape(groups, pages, min(tokens, MAX_LENGTH))
        if tight:  # the first group has room for one context and no more
            least = smallest_cache(groups, cache.max_length).pages[0]
            cache = replace(cache, pages=(least, *pages[1:]))
        self.runner.allocate(cache)
        defaults = {"max_sequences": 64, "step_tokens": 4096, "balance_rows": 200}
        defaults |= {"adapter_slots": adapter_slots, "offloads": stores is not None}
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
        results, self.most_waiting = defaultdict(list), 0
        while works := self._schedule():
            self.most_waiting = max(self.most_waiting, len(self.scheduler.waiting))
            step = make_step(works)
            self.scheduler.commit(works, self.runner.execute(step))
            for update in self.scheduler.take_updates():
                assert update.error is None, update.error
                results[update.sequence] += update.prompt_scores + update.tokens
        assert all(sequence.ended for sequence in sequences)
        return [results[sequence] for sequence in sequences]

    def _schedule(self):
        while True:
            works = self.scheduler.schedule()
            if not self.transfer() or works:
                return works

    def transfer(self, is_last=False):
        if transfer := self.scheduler.offload.next_transfer(is_last):
            receipts = [runner.transfer(transfer) for runner in self._runners]
            self.scheduler.offload.transferred(merge_receipts(receipts))
        return transfer

    def scores(self, ids):
        """The logprob of each token after the first."""
        (drawn,) = self.run([Request(ids, GREEDY, max_tokens=0, prompt_logprobs=0)])
        return [row.logprob for row in drawn]
