"""Each spelling of a config must give the very calls of the one that transformers saves today."""

import json

import pytest

from stanchion.models import build_model
from stanchion.ops import Attention, ExpertLinear, MixExperts
from stanchion.types.errors import StartupError

FULL, SLIDING = "full_attention", "sliding_attention"


def saved(family, name):
    return json.loads((family(name)[0] / "config.json").read_text())


def calls(values):
    ops = (call.op for call in build_model(values).trace.calls)
    return [op.experts if isinstance(op, ExpertLinear | MixExperts) else op for op in ops]


def without(values, *keys):
    assert set(keys) <= set(values)
    return {key: value for key, value in values.items() if key not in keys}


def ropes(values):
    return [op.rope for op in calls(values) if isinstance(op, Attention)]


def test_gemma3s_older_rope_scaling_is_for_its_full_layers_alone(family):
    linear = {"rope_type": "linear", "factor": 8.0}
    new = saved(family, "gemma3") | {
        "rope_parameters": {FULL: linear | {"rope_theta": 5e5}, SLIDING: {"rope_theta": 2e4}}
    }
    old = without(new, "rope_parameters", "layer_types") | {
        "rope_scaling": linear,
        "rope_theta": 5e5,
        "rope_local_base_freq": 2e4,
        "sliding_window_pattern": 2,
    }
    assert calls(old) == calls(new)
    assert build_model(old).max_length == build_model(new).max_length == 1024
    assert [rope.frequencies[0] for rope in ropes(old)] == [1, 1 / 8] * 2


@pytest.mark.parametrize(
    "name, dropped, added",
    [
        (
            "gemma4-moe",
            ["per_layer_config"],
            {"global_head_dim": 32, "num_global_key_value_heads": 1},
        ),
        ("gemma4-edge", ["per_layer_config", "rope_parameters"], {"global_head_dim": 32}),
        ("qwen3-next", ["layer_types"], {"full_attention_interval": 2}),
        ("nemotron-h", ["layers_block_type"], {"hybrid_override_pattern": "ME*-M"}),
        (
            "lfm2",
            ["layer_types", "intermediate_size"],
            {"full_attn_idxs": [1], "block_ff_dim": 100},
        ),
        ("minimax-m2", ["rope_parameters"], {"rotary_dim": 8, "rope_theta": 5e6}),
        ("glm5", ["indexer_types"], {"index_topk_freq": 2, "index_skip_topk_offset": 1}),
        ("gpt-oss", ["layer_types"], {}),
    ],
)
def test_published_keys_mean_what_the_saved_ones_do(family, name, dropped, added):
    new = saved(family, name)
    assert calls(without(new, *dropped) | added) == calls(new)


def test_rope_parameters_by_layer_type_reach_each_layer_of_any_family(family):
    nested = {FULL: {"rope_theta": 4096.0}, SLIDING: {"rope_theta": 64.0}}
    values = saved(family, "qwen2-windowed") | {"rope_parameters": nested}
    assert [rope.frequencies[3] for rope in ropes(values)] == [1 / 64, 1 / 8]
    with pytest.raises(StartupError, match="lacks sliding_attention"):
        build_model(values | {"rope_parameters": without(nested, SLIDING)})


def test_longrope_is_chosen_by_the_servers_context(family):
    values = saved(family, "phi3-longrope")
    short, long = (ropes(values | {"max_model_len": length})[0] for length in (64, 65))
    assert (short.frequencies[0], long.frequencies[0]) == (1, 1 / 1.5)
    assert ropes(values)[0] == long
    older = values["rope_parameters"] | {"rope_type": "su"}
    assert ropes(values | {"rope_parameters": older})[0] == long


@pytest.mark.parametrize(
    "name, change, cause",
    [
        ("gpt2", {"max_model_len": 2000}, "only 1024 positions"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4-edge", {"num_kv_shared_layers": 3}, "leaves layer 1 no cache"),
        ("qwen3.5", {"linear_num_key_heads": 4}, "linear_num_key_heads"),
        ("qwen3.5", {"layer_types": [FULL]}, "no supported type for layer 1"),
        ("nemotron-h", {"time_step_limit": [0.1, 1.0]}, "time_step_limit"),
        ("glm5", {"indexer_types": ["shared"] * 3}, "first layer no indexer"),
        ("ministral3", {"model_type": "mistral4"}, "mistral4"),
    ],
)
def test_a_variant_that_is_not_built_is_refused_by_name(family, name, change, cause):
    with pytest.raises(StartupError, match=cause):
        build_model(saved(family, name) | change)
