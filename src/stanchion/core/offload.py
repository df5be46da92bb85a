"""Decides what the worker copies between the cache and its stores, and when.

A transfer is sent ahead of the step that was scheduled with it, and the worker does both in order.
So a page is saved before any step can reuse it, without being held meanwhile.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from stanchion.core.cache import CacheManager
from stanchion.core.config import SchedulerConfig
from stanchion.core.restore import Dialogue, Question, Restore
from stanchion.core.sequence import Sequence
from stanchion.types.transfer import PageCopy, Receipt, Transfer

SAVE_PAGES = 64  # go together, since reading pages makes a device that runs ahead wait


@dataclass(slots=True)
class OffloadStats:
    queries: int = 0  # prompt tokens that the prefix cache lacked
    hits: int = 0  # those of them that were restored
    saved_bytes: int = 0
    restored_bytes: int = 0
    failures: int = 0


@dataclass(eq=False, slots=True)
class Restoring:
    restore: Restore
    dialogue: Dialogue
    question: Question


class Offload:
    """Tells `restored` of each sequence whose restore is over, and of the length that it shares."""

    def __init__(
        self,
        config: SchedulerConfig,
        cache: CacheManager,
        restored: Callable[[Sequence, int], None],
    ) -> None:
        self._config, self._cache, self._restored = config, cache, restored
        self.stats = OffloadStats()
        self.restoring: dict[Sequence, Restoring] = {}  # they hold seats, and get no rows yet
        self._sent: deque[list[tuple[Sequence, Restoring]]] = deque()  # who asked, in each transfer
        self._is_due = self._must_clear = False

    def begin(self, sequence: Sequence) -> bool:
        """Start to restore a seated sequence, unless there is too little to gain."""
        if not self._config.offloads:
            return False
        restore = Restore(self._cache, sequence, self._config.transfer_bytes)
        if restore.shared - sequence.computed <= self._config.checkpoint_margin:
            return False
        dialogue = restore.run()
        self.restoring[sequence] = Restoring(restore, dialogue, next(dialogue))
        return True

    def stop(self, sequence: Sequence) -> None:
        self._is_due = True  # the server may now go idle
        if restoring := self.restoring.pop(sequence, None):
            restoring.dialogue.close()

    def clear(self) -> None:
        """Empty the stores with the next transfer."""
        self._cache.unsaved.clear()
        self._must_clear = self._config.offloads

    def next_transfer(self, is_last: bool = False) -> Transfer | None:
        """Ask after each call of `schedule`, and send the answer before that call's work."""
        cache, askers = self._cache, self._askers()
        is_due = self._is_due or len(cache.unsaved) >= SAVE_PAGES or self._is_overwriting()
        has_drops = self._must_clear or cache.spoilt
        if not (askers or has_drops or (cache.unsaved and is_due) or is_last):
            return None
        lookups, restores = [], []
        # The answer comes in the same order: every lookup, and then every restore.
        askers.sort(key=lambda asker: bool(asker[1].question.restores))
        for _, restoring in askers:
            lookups += restoring.question.lookups
            restores += restoring.question.restores
        saves = [PageCopy(*item) for item in cache.unsaved.items()]
        transfer = Transfer(self._must_clear, cache.spoilt, saves, lookups, restores, is_last)
        cache.spoilt, cache.unsaved = [], {}
        self._is_due = self._must_clear = False
        self._sent.append(askers)
        return transfer

    def _is_overwriting(self) -> bool:
        pools, unsaved = self._cache.pools, self._cache.unsaved.items()
        return any(pools[group].page_of(key) != page for (group, key), page in unsaved)

    def _askers(self) -> list[tuple[Sequence, Restoring]]:
        """They take turns, in one transfer at a time, so that steps run between transfers."""
        if any(self._sent):
            return []
        askers, room, groups = [], self._config.transfer_bytes, self._config.cache.groups
        for sequence, restoring in self.restoring.items():
            if room > 0 or not restoring.question.restores:
                askers.append((sequence, restoring))
                room -= sum(
                    groups[name.group].page_bytes for name, _ in restoring.question.restores
                )
        for sequence, _ in askers:
            self.restoring[sequence] = self.restoring.pop(sequence)
        return askers

    def transferred(self, receipt: Receipt) -> None:
        """The worker's answer to the oldest transfer."""
        self.stats.saved_bytes += receipt.saved_bytes
        self.stats.restored_bytes += receipt.restored_bytes
        self.stats.failures += receipt.failures
        end = 0
        for sequence, restoring in self._sent.popleft():
            lookups, restores = restoring.question
            start, end = end, end + len(lookups) + len(restores)
            if self.restoring.get(sequence) is restoring:
                try:
                    restoring.question = restoring.dialogue.send(receipt.found[start:end])
                except StopIteration:
                    del self.restoring[sequence]
                    self._restored(sequence, restoring.restore.shared)

    @property
    def is_waiting(self) -> bool:
        """For the answer to a transfer."""
        return bool(self._sent)

    def forget(self) -> None:
        """The worker is gone, with its pages. A folder may still have some that must be dropped."""
        self._sent.clear()
        self._cache.unsaved.clear()
