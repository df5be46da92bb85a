"""Who gets which layers, heads and columns, and what the ranks report together."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.gpu_shapes import SHAPES
from stanchion.cluster.merge import merge_devices, merge_reports
from stanchion.models import build_model
from stanchion.ops import Exchange, costs
from stanchion.parallel.cores import own_cpus
from stanchion.parallel.program import rank_program
from stanchion.parallel.sharding import split_heads
from stanchion.parallel.stages import balanced_ends
from stanchion.types.cache import CacheGroup
from stanchion.types.config import EngineConfig
from stanchion.types.errors import StartupError
from stanchion.types.worker import Device, Grid, Rank
from stanchion.worker import wire
from tests.support.offline import Offline

SMOLLM2_135M = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
}


def test_a_latent_layer_computes_its_query_bottleneck_in_place_of_gathering_it():
    config = SMOLLM2_135M | {"architectures": ["DeepseekV3ForCausalLM"], "q_lora_rank": 80}
    config |= dict.fromkeys(
        ["kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 32
    )
    model = build_model(config | {"num_hidden_layers": 2})
    calls = rank_program(model, Rank(Grid(3, 1))).calls
    gathered = {call.op.width for call in calls if isinstance(call.op, Exchange)}
    assert gathered == {288, 576, 1536, 49152}


@pytest.mark.parametrize(
    "name, layer",
    [
        ("Qwen2.5-7B", [3584, 3584, 18944, 3584]),
        (
            "DeepSeek-V3.2",
            [16384, 7168, 2048 + 8 * 2048, 7168],
        ),  # a shared expert, and eight routed
        ("Qwen3.5-35B", [4096, 2048, 512 + 8 * 512, 2048]),
        ("Gemma-4-26B", [8192, 2816, 2112 + 8 * 704, 2 * 2816]),  # a dense MLP beside the experts
    ],
)
def test_a_layer_has_four_gathers_on_every_rank(name, layer):
    model = build_model(SHAPES[name].config)
    for index in 0, 7:
        calls = rank_program(model, Rank(Grid(8, 1), index)).calls
        _embedding, *layers, _logits = (c.op for c in calls if isinstance(c.op, Exchange))
        assert len(layers) == 2 * 4 and [op.width for op in layers[4:]] == layer
        assert [op.feeds_matmuls for op in layers] == [True, False] * 4


def device(**fields):
    defaults = {"backend": "native", "description": "", "weight_bytes": 5, "rank_bytes": (5,)}
    sizes = {"cache_bytes": 1, "step_tokens": 1, "balance_rows": 1}
    return Device(**defaults | sizes | fields)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 40))
def test_a_rank_has_whole_kv_groups_or_a_part_of_one(kv_heads, group, ranks):
    shares = split_heads(kv_heads * group, kv_heads, ranks)
    assert len(shares) == ranks
    assert [head for share in shares for head in share] == list(range(kv_heads * group))
    for share in shares:
        groups = {head // group for head in share}
        assert len(groups) <= 1 or len(share) == len(groups) * group


@given(st.lists(st.integers(1, 50), min_size=1, max_size=7), st.integers(1, 5))
def test_no_other_split_has_a_faster_slowest_stage(flops, stages):
    def slowest(ends):
        return max(sum(flops[a:b]) for a, b in itertools.pairwise([0, *ends]))

    ends = balanced_ends(flops, stages)
    assert len(ends) == stages and ends == sorted(ends) and ends.count(len(flops)) == 1
    cuts = itertools.combinations_with_replacement(range(len(flops)), stages - 1)
    assert slowest(ends) == min(slowest([*cut, len(flops)]) for cut in cuts)


def layers_of_stages(model, stages):
    """How many attention layers each has."""
    ranks = (Rank(Grid(1, stages), index) for index in range(stages))
    return [len(costs.caches(rank_program(model, rank).calls)) for rank in ranks]


def test_the_stage_with_the_head_gets_fewer_layers():
    model = build_model(SMOLLM2_135M)
    assert layers_of_stages(model, 2) == [18, 12]
    assert layers_of_stages(model, 3) == [12, 12, 6]


def test_layers_that_share_a_cache_stay_in_one_stage(family):
    model = build_model(json.loads((family("gemma4-edge")[0] / "config.json").read_text()))
    assert sorted(layers_of_stages(model, 3)) == [0, 0, 2]


@pytest.mark.parametrize("name", ["llama-tied-float16", "qwen3-moe", "awq-64-deepseek"])
def test_tensor_ranks_hold_only_their_shares(family, name):
    folder, _ = family(name)
    whole, split = Offline(folder).device, Offline(folder, grid=Grid(2, 1)).device
    assert max(split.rank_bytes) < 0.7 * whole.weight_bytes


def test_the_ranks_of_a_host_share_its_cores_and_memory(tiny, monkeypatch):
    monkeypatch.setattr("stanchion.backends.host.available_cores", lambda: 6)
    monkeypatch.setattr("stanchion.backends.host.available_memory", lambda: 6 << 20)
    whole, split = (Offline(tiny, threads=None, grid=grid).device for grid in (None, Grid(2, 1)))
    assert (whole.description[:9], split.description[:9]) == ("6 threads", "3 threads")
    assert 2 * split.cache_bytes == whole.cache_bytes
    assert 2 * split.cache_groups[0].page_bytes == whole.cache_groups[0].page_bytes


def test_a_rank_keeps_to_cores_of_its_own_if_there_are_enough():
    cores = [[core, core + 5] for core in range(5)]
    ranks = [Rank(host_ranks=2, host_index=index) for index in range(2)]
    assert [own_cpus(cores, rank, threads=2) for rank in ranks] == [[0, 5, 1, 6], [2, 7, 3, 8]]
    assert own_cpus(cores, ranks[0], threads=3) == []


def test_the_most_crowded_rank_limits_the_cache():
    merged = merge_devices(
        [
            device(cache_groups=(CacheGroup(1, 10),), cache_bytes=1000),
            device(cache_groups=(CacheGroup(1, 4),), cache_bytes=200),
            device(cache_groups=(CacheGroup(1, 0),), cache_bytes=0),
        ]
    )
    assert merged.cache_bytes // merged.cache_groups[0].page_bytes == 50
    assert (merged.weight_bytes, merged.rank_bytes) == (15, (5, 5, 5))


def test_a_step_is_answered_by_the_last_rank_once_all_have_run_it():
    heard = []
    first, last = merge_reports(2, heard.append)
    last(wire.Executed(["a"]))
    last(wire.Executed(["b"]))
    first(wire.Working())
    first(wire.Executed([]))
    assert heard == [wire.Working(), wire.Executed(["a"])]


def test_ranks_on_different_back_ends_are_refused():
    heard = []
    first, last = merge_reports(2, heard.append)
    first(wire.Loaded(device()))
    last(wire.Loaded(device(backend="triton", kind="cuda")))
    assert "(native on cpu, triton on cuda)" in heard[0].reason


def test_one_process_cannot_hold_a_split_model():
    with pytest.raises(StartupError, match="mp or ray for a split model"):
        EngineConfig(model="", tensor_parallel_size=2, distributed_executor_backend="uni")
