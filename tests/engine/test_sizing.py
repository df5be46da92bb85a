import pytest

from stanchion.engine.sizing import plan_cache, wanted_length
from stanchion.types.config import CacheShape, Device, EngineConfig
from stanchion.types.errors import StartupError

DEVICE = Device("native", "", 0, 100, cache_bytes=160_000, step_tokens=64, balance_rows=8)


@pytest.mark.parametrize(
    "settings, shape",
    [
        ({}, CacheShape(100, 16, 1000)),
        ({"kv_cache_memory_bytes": 320_000, "block_size": 32}, CacheShape(100, 32, 1000)),
        ({"num_gpu_blocks_override": 10}, CacheShape(10, 16, 160)),
    ],
)
def test_the_pool_follows_the_flags_and_bounds_the_context(settings, shape):
    assert plan_cache(EngineConfig(model="m", **settings), 1000, DEVICE) == shape


def test_the_models_limit_can_be_lifted(monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert wanted_length(EngineConfig(model="m", max_model_len=2000), 1024) == 2000


def test_a_context_that_was_asked_for_is_never_cut_silently():
    config = EngineConfig(model="m", max_model_len=2000)
    with pytest.raises(StartupError, match=r"room for 1600 tokens.*bytes to 200000"):
        plan_cache(config, 2000, DEVICE)
    with pytest.raises(StartupError, match="above the model's limit of 1024"):
        wanted_length(config, 1024)
