from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stanchion.core.recovery import CANARY_PAGES
from stanchion.core.scheduler import Scheduler
from stanchion.engine import sizing
from stanchion.models import build_model
from stanchion.types.cache import CacheGroup, CacheShape
from stanchion.types.config import EngineConfig
from stanchion.types.errors import StartupError
from stanchion.types.worker import Device
from stanchion.worker.passes import with_spare_pages

GIB = 1 << 30
KEYS = (CacheGroup(16, 1600),)
GEMMA_4_31B = CacheGroup(16, 16 * 81_920), CacheGroup(16, 16 * 819_200, 1023)
STATES = CacheGroup(16, 31_457_280, 3, True), CacheGroup(16, 176_308_224, 1, True)
QWEN_3_5_27B = CacheGroup(16, 16 * 65_536), *STATES
MISTRAL_7B = (CacheGroup(16, 16 * 131_072, 4095),)


def device(groups, spare):
    return Device("native", "", 0, spare, step_tokens=64, balance_rows=8, cache_groups=groups)


def plan(groups, spare, length, **settings):
    return sizing.plan_cache(EngineConfig(model="m", **settings), length, device(groups, spare))


@pytest.mark.parametrize(
    "settings, pages, length",
    [
        ({}, 100, 1000),
        ({"kv_cache_memory_bytes": 320_000}, 200, 1000),
        ({"num_gpu_blocks_override": 10}, 10, 160),
    ],
)
def test_the_pool_follows_the_flags_and_bounds_the_context(settings, pages, length):
    assert plan(KEYS, 161_600, 1000, **settings) == CacheShape(KEYS, (pages,), length)


def test_the_models_limit_can_be_lifted(monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert sizing.wanted_length(EngineConfig(model="m", max_model_len=2000), 1024) == 2000


def test_a_context_that_was_asked_for_is_never_cut_silently():
    with pytest.raises(StartupError, match=r"room for 1600 tokens.*bytes to 200000"):
        plan(KEYS, 161_600, 2000, max_model_len=2000)
    with pytest.raises(StartupError, match=r"room for 160 tokens.*override to 125"):
        plan(KEYS, 161_600, 2000, max_model_len=2000, num_gpu_blocks_override=10)
    with pytest.raises(StartupError, match="above the model's limit of 1024"):
        sizing.wanted_length(EngineConfig(model="m", max_model_len=2000), 1024)


def test_a_window_costs_the_same_at_any_length():
    assert round(sizing.cache_bytes(sizing.smallest_cache(GEMMA_4_31B, 131_072)) / GIB) == 11
    assert plan(MISTRAL_7B, GIB, 1 << 20).max_length == 1 << 20


@pytest.mark.parametrize("groups", [GEMMA_4_31B, QWEN_3_5_27B, MISTRAL_7B])
def test_the_size_that_a_refusal_names_is_just_enough(groups):
    least = sizing.cache_bytes(sizing.smallest_cache(groups, 50_000))
    cache = plan(groups, 0, 50_000, max_model_len=50_000, kv_cache_memory_bytes=least)
    assert sizing.contexts_that_fit(cache) == 1
    with pytest.raises(StartupError, match=f"bytes to {least}"):
        plan(groups, 0, 50_000, max_model_len=50_000, kv_cache_memory_bytes=least - 1)


def test_a_context_that_nobody_asked_for_leaves_states_for_many_seats():
    config, gpu = EngineConfig(model="m"), device(QWEN_3_5_27B, 18 * GIB)
    cache = sizing.plan_cache(config, 262_144, gpu)
    assert 128_000 < cache.max_length < 262_144
    assert Scheduler(sizing.plan_steps(config, cache, gpu, 100, 1)).cache.seats >= 8


def test_the_override_counts_the_first_groups_pages_and_starves_no_other():
    cache = plan(QWEN_3_5_27B, 40 * GIB, 1024, num_gpu_blocks_override=100)
    assert cache.pages[0] == 100 and min(cache.pages[1:]) > 100


@given(
    st.sampled_from([GEMMA_4_31B, QWEN_3_5_27B, MISTRAL_7B, STATES]),
    st.integers(3 * GIB, 200 * GIB),
    st.integers(2, 1 << 20),
    st.sampled_from([1, 256]),
)
def test_everything_that_a_worker_allocates_fits_the_device(groups, spare, length, seats):
    cache = plan(groups, spare, length, max_num_seqs=seats)
    whole = with_spare_pages(replace(cache, pages=tuple(n + CANARY_PAGES for n in cache.pages)))
    assert sum(n * group.page_bytes for n, group in zip(whole.pages, groups, strict=True)) <= spare
    assert sizing.contexts_that_fit(cache) >= 1


def test_a_rows_cost_follows_the_models_arithmetic():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 1000}
    shape = {"num_hidden_layers": 1, "num_attention_heads": 4, "max_position_embeddings": 9000}
    model = build_model(
        {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **sizes, **shape}
    )
    shallow = 2 * (4 * 64 * 64 + 3 * 64 * 128) + 4 * 64 * 2048
    rows = sizing.row_costs(model, 9000)
    assert (rows.per_token, rows.scoring) == pytest.approx(
        (4 * 64 / shallow, 128_000 / shallow), 0.01
    )
