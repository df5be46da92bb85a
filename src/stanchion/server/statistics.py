"""The periodic line of statistics, worded as vLLM's so that log parsers read it."""

import asyncio
import logging
import time
from collections import Counter
from typing import NoReturn

from stanchion.engine.engine import Engine

log = logging.getLogger(__name__)


async def log_statistics(engine: Engine, seconds: float) -> NoReturn:
    """Each figure covers the time since the last line. An idle engine logs nothing."""
    before, since = _totals(engine), time.monotonic()
    while True:
        await asyncio.sleep(seconds)
        totals, now = _totals(engine), time.monotonic()
        if (change := totals - before) or engine.unfinished:
            log.info(_load_line(engine, change, now - since))
        if change["drafts"]:
            log.info(
                "SpecDecoding metrics: Mean acceptance length: %.2f, Accepted: %d tokens, "
                "Drafted: %d tokens",
                1 + change["accepted"] / change["drafts"],
                change["accepted"],
                change["drafted"],
            )
        before, since = totals, now


def _totals(engine: Engine) -> Counter[str]:
    stats = engine.scheduler.stats
    return Counter(
        prompt=engine.prompt_tokens_computed,
        generated=engine.tokens_generated,
        queries=stats.prefix_queries,
        hits=stats.prefix_hits,
        preemptions=stats.preemptions,
        drafts=stats.drafts,
        drafted=stats.draft_tokens,
        accepted=stats.accepted_tokens,
    )


def _load_line(engine: Engine, change: Counter[str], seconds: float) -> str:
    scheduler = engine.scheduler
    preemptions = f"Preemptions: {change['preemptions']}, " if change["preemptions"] else ""
    return (
        f"Engine 000: Avg prompt throughput: {change['prompt'] / seconds:.1f} tokens/s, "
        f"Avg generation throughput: {change['generated'] / seconds:.1f} tokens/s, "
        f"Running: {len(scheduler.running)} reqs, Waiting: {len(scheduler.waiting)} reqs, "
        f"{preemptions}{'CPU' if engine.device.backend == 'native' else 'GPU'} "
        f"KV cache usage: {scheduler.pool.used / scheduler.pool.size:.1%}, "
        f"Prefix cache hit rate: {change['hits'] / (change['queries'] or 1):.1%}"
    )
