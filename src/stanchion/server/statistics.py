"""The periodic line of statistics, worded as vLLM's so that log parsers read it."""

import asyncio
import logging
import time
from collections import Counter
from typing import NoReturn

from stanchion.api.service import Service
from stanchion.engine.status import ReplicaStatus

log = logging.getLogger(__name__)


async def log_statistics(service: Service, seconds: float) -> NoReturn:
    """A line for each replica that is not idle. Each figure covers the time since the last."""
    engine = service.engine
    memory = "CPU" if engine.device.backend == "native" else "GPU"
    before, since = engine.status(), time.monotonic()
    while True:
        await asyncio.sleep(seconds)
        status, now = engine.status(), time.monotonic()
        for index, replica in enumerate(status.replicas):
            change = _totals(replica) - _totals(before.replicas[index])
            waiting = status.waiting_on(index, len(service.budget.waiting))
            if change or replica.running or waiting:
                load = _load(replica, waiting, memory, change, now - since)
                log.info("Engine %03d: %s", index, load)
            if change["drafts"]:
                log.info(
                    "SpecDecoding metrics: Mean acceptance length: %.2f, Accepted: %d tokens, "
                    "Drafted: %d tokens",
                    1 + change["accepted"] / change["drafts"],
                    change["accepted"],
                    change["drafted"],
                )
        before, since = status, now


def _totals(replica: ReplicaStatus) -> Counter[str]:
    stats = replica.stats
    return Counter(
        prompt=replica.served.prompt_tokens,
        generated=replica.served.generated_tokens,
        queries=stats.prefix_queries,
        hits=stats.prefix_hits,
        preemptions=stats.preemptions,
        drafts=stats.drafts,
        drafted=stats.draft_tokens,
        accepted=stats.accepted_tokens,
    )


def _load(
    replica: ReplicaStatus, waiting: int, memory: str, change: Counter[str], seconds: float
) -> str:
    preemptions = f"Preemptions: {change['preemptions']}, " if change["preemptions"] else ""
    return (
        f"Avg prompt throughput: {change['prompt'] / seconds:.1f} tokens/s, "
        f"Avg generation throughput: {change['generated'] / seconds:.1f} tokens/s, "
        f"Running: {replica.running} reqs, Waiting: {waiting} reqs, "
        f"{preemptions}{memory} KV cache usage: {replica.cache_usage:.1%}, "
        f"Prefix cache hit rate: {change['hits'] / (change['queries'] or 1):.1%}"
    )
