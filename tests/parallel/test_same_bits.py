"""Split models, with ranks as threads, compared with one whole model by ==."""

import functools

import pytest

from stanchion.core.constraints import OnlyTokens
from stanchion.types.request import Request
from stanchion.types.speculation import Speculation
from stanchion.types.step import GREEDY, Sampler
from stanchion.types.worker import Grid
from tests.support.families import DISTINCT, FAMILIES, QUANTISED
from tests.support.offline import Offline
from tests.support.tiny import token_ids

STEM = token_ids(290)
# Few tokens make a random model repeat itself, so that drafts are accepted.
NARROW = (OnlyTokens([5, 6]),)
REQUESTS = [
    Request(STEM, GREEDY, 24, prompt_logprobs=0),  # more rows than one pass takes
    Request(STEM[:33], GREEDY, 24, constraints=NARROW, top_logprobs=2),
    Request(STEM[:40], Sampler(seed=1, temperature=1, top_p=0.9), 24, prompt_logprobs=1),
    Request(STEM[:47], Sampler(seed=2, temperature=1), 24, constraints=NARROW),
    Request(STEM[:18], Sampler(repetition_penalty=1.2, prompt_length=18), 24),
]


@functools.cache
def solo(folder, **settings):
    plain = Offline(folder, threads=1, prefix_caching=False, chunking=False, **settings)
    return [plain.run([request])[0] for request in REQUESTS]


def split(folder, grid, **settings):
    engine = Offline(folder, threads=1, grid=grid, **settings)
    assert len(engine.device.rank_bytes) == grid.ranks
    engine.spoil_cache()
    return engine


@pytest.mark.parametrize("name", [*FAMILIES, *QUANTISED])
def test_no_family_or_format_changes_a_bit_when_split_both_ways(family, name):
    folder, _ = family(name)
    assert split(folder, Grid(3, 2)).run(REQUESTS) == solo(folder)


# The models have 2 layers, 6 heads, 2 KV heads and 5 units of columns, so the larger grids leave
# some ranks with no layer, no head or no column.
@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.parametrize("grid", [Grid(2, 1), Grid(7, 1), Grid(1, 2), Grid(1, 5)], ids=str)
def test_no_grid_changes_a_bit_with_every_feature_on(family, name, grid):
    folder, _ = family(name)
    tight = {"tight": True, "tokens": 368, "page_size": 4, "step_tokens": 61}
    engine = split(folder, grid, speculation=Speculation(4, 1, 3), **tight)
    assert engine.run(REQUESTS) == solo(folder)
    stats = engine.stats
    assert stats.prefix_hits and stats.prefill_chunks and stats.accepted_tokens
    assert stats.preemptions


@pytest.mark.parametrize("name", ["llama-tied-float16", "deepseek-v3"])
@pytest.mark.parametrize(
    "settings",
    [
        {"quantization": "int8"},
        {"quantization": "int4"},
        {"dtype": "float32"},
        {"kv_cache_dtype": "fp8"},
    ],
    ids=str,
)
def test_no_number_format_changes_a_bit_when_split(family, name, settings):
    folder, _ = family(name)
    assert split(folder, Grid(3, 2), **settings).run(REQUESTS) == solo(folder, **settings)


@pytest.mark.parametrize("name", ["llama", "deepseek-v3"])
def test_float32_products_have_bits_of_their_own_that_nothing_changes(family, name):
    folder, _ = family(name)
    features = {"speculation": Speculation(4, 1, 3), "page_size": 4, "step_tokens": 61}
    engine = split(folder, Grid(3, 2), product_dtype="float32", **features)
    assert engine.run(REQUESTS) == solo(folder, product_dtype="float32")
    assert solo(folder, product_dtype="float32") != solo(folder)
