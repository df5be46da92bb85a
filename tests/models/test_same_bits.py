"""Generated steps through the real kernels, compared with solo runs by ==."""

import functools
import itertools
import random

import pytest

from stanchion.backends.native.kernels import instruction_sets
from stanchion.core.constraints import BadWords, MinTokens, OnlyTokens
from stanchion.types.request import Request
from stanchion.types.speculation import Speculation
from stanchion.types.step import GREEDY, Sampler
from tests.support.families import ARCHITECTURES, DISTINCT
from tests.support.offline import Offline
from tests.support.tiny import token_ids

FEATURES = ("cache", "chunks", "drafts", "tight")
COMBINATIONS = [c for n in range(5) for c in itertools.combinations(FEATURES, n)]


def make_requests():
    """Shared prefixes, lengths on both sides of a key segment, and every kind of sampling."""
    rng, stem, requests = random.Random(0), token_ids(530), []
    for seed, shared in enumerate([1, 16, 33, 33, 40, 64, 100, 250, 256, 530]):
        prompt = stem[:shared] + token_ids(seed % 3, seed)
        sampler = Sampler(
            seed=seed,
            temperature=rng.choice([0, 0.7, 1.5]),
            top_k=rng.choice([0, 20]),
            top_p=rng.choice([1, 0.9]),
            min_p=rng.choice([0, 0.02]),
            repetition_penalty=rng.choice([1, 1.2]),
            frequency_penalty=rng.choice([0, 0.05]),
            presence_penalty=rng.choice([0, 0.5]),
            prompt_length=len(prompt),
        )
        # Few tokens make a random model repeat itself, so that drafts are accepted.
        narrow = (OnlyTokens([5, 6, 7]), BadWords([[5, 6, 7]]), MinTokens(160, [7]))
        requests.append(
            Request(
                prompt,
                sampler,
                max_tokens=170,
                stop_tokens=frozenset([7]),
                constraints=narrow if seed % 2 else narrow[2:],
                top_logprobs=2,
                prompt_logprobs=1 if seed in (4, 7) else None,
            )
        )
    return requests


REQUESTS = make_requests()


@functools.cache
def solo(folder, **settings):
    plain = Offline(folder, threads=1, prefix_caching=False, chunking=False, **settings)
    return [plain.run([request])[0] for request in REQUESTS]


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("on", COMBINATIONS, ids=lambda on: "+".join(on) or "none")
def test_features_change_no_bit(family, name, on):
    folder, _ = family(name)
    engine = Offline(
        folder,
        tight="tight" in on,
        prefix_caching="cache" in on,
        chunking="chunks" in on,
        step_tokens=37,
        speculation=Speculation(4, 1, 3) if "drafts" in on else None,
    )
    engine.spoil_cache()
    assert engine.run(REQUESTS) == solo(folder)
    stats = engine.stats
    counts = [stats.prefix_hits, stats.prefill_chunks, stats.accepted_tokens, stats.preemptions]
    if "tight" in on and engine.device.cache_groups[0].reach:
        # A pool of windows alone forces chunks. And as a whole window is reserved at the start,
        # it holds requests back where another would preempt them.
        on = (*on, "chunks")
        counts[3] = stats.preemptions if "cache" in on else engine.most_waiting
    assert {f for f, count in zip(FEATURES, counts, strict=True) if count} == set(on)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-edge", "glm5"])
def test_features_change_no_bit_of_an_fp8_cache(family, name):
    folder, _ = family(name)
    alone = solo(folder, kv_cache_dtype="fp8")
    drafts = Speculation(4, 1, 3)
    engine = Offline(folder, kv_cache_dtype="fp8", tight=True, step_tokens=37, speculation=drafts)
    engine.spoil_cache()
    assert engine.run(REQUESTS) == alone != solo(folder)
    stats = engine.stats
    assert stats.prefix_hits and stats.prefill_chunks and stats.accepted_tokens
    assert stats.preemptions
    floats = Offline(folder, product_dtype="float32")  # an int16 cache has scales too
    half, whole = (run.device.cache_groups[0].page_bytes for run in (engine, floats))
    assert 2 * half == whole


@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.parametrize("threads, page_size", [(2, 1), (3, 24), (5, 128)])
def test_threads_and_page_size_change_no_bit(family, name, threads, page_size):
    folder, _ = family(name)
    engine = Offline(folder, threads=threads, page_size=page_size)
    engine.spoil_cache()
    assert engine.run(REQUESTS) == solo(folder)


@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.parametrize("instruction_set", instruction_sets()[1:])
def test_the_instruction_set_changes_no_bit(family, name, instruction_set, monkeypatch):
    folder, _ = family(name)
    wanted = solo(folder)
    monkeypatch.setenv("STANCHION_CPU_ISA", instruction_set)
    engine = Offline(folder)
    assert instruction_set in engine.device.description
    assert engine.run(REQUESTS[::3]) == wanted[::3]


@pytest.mark.parametrize("name", DISTINCT)
def test_rescoring_returns_the_sampled_logprobs(family, name):
    engine, prompt = Offline(family(name)[0]), token_ids(240)
    (sampled,) = engine.run([Request(prompt, Sampler(seed=1, temperature=1), 40)])
    ids = prompt + [drawn.token for drawn in sampled]
    assert engine.scores(ids)[-40:] == [drawn.logprob for drawn in sampled]
    assert sampled != engine.run([Request(prompt, GREEDY, 40)])[0]
