"""Every kind of model that the shared tests run."""

import torch

from tests.support.dual_chunk import dual_chunk_scores
from tests.support.quantised import quantise
from tests.support.tiny import make_checkpoint, reference_scores

STRETCHED = {"rope_theta": 10000.0, "factor": 16.0, "original_max_position_embeddings": 64}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 40}
GROUPED = {"n_group": 4, "topk_group": 2}
LATENT = EXPERTS | {
    "num_key_value_heads": 6,
    "q_lora_rank": 24,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "rope_parameters": STRETCHED | {"rope_type": "yarn", "mscale": 0.7, "mscale_all_dim": 0.7},
}
DUAL_CHUNK = {"chunk_size": 50, "local_size": 13, "original_max_position_embeddings": 60}
# More than one group or block in each direction, and a short one at the end.
WIDE = {"hidden_size": 144, "intermediate_size": 200, "initializer_range": 0.1}

FAMILIES = {
    "llama": {},
    "llama-tied-float16": {"tie_word_embeddings": True, "dtype": torch.float16},
    "llama-sharded-float32": {"shard_size": "100KB", "dtype": torch.float32},
    "llama-biased": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6},
    "danube": {"head_dim": 120},
    "rope-linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    "rope-llama3": {
        "rope_parameters": STRETCHED
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "rope-yarn": {"rope_parameters": STRETCHED | {"rope_type": "yarn"}},
    "rope-yarn-tuned": {
        "rope_parameters": STRETCHED
        | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 8.0}
        | {"truncate": False}
    },
    "mistral": {"kind": "mistral", "sliding_window": 40},
    "mistral-narrow": {"kind": "mistral", "sliding_window": 1},
    "mistral-unwindowed": {"kind": "mistral", "sliding_window": None},
    "qwen2": {"kind": "qwen2"},
    "qwen2-windowed": {"kind": "qwen2", "use_sliding_window": True, "sliding_window": 270}
    | {"max_window_layers": 1},
    "qwen3": {"kind": "qwen3", "head_dim": 20},
    "qwen3-moe": {"kind": "qwen3_moe", "num_experts": 7, "norm_topk_prob": True} | EXPERTS,
    "qwen3-moe-sparse": {"kind": "qwen3_moe", "num_experts": 5, "mlp_only_layers": [0]} | EXPERTS,
    "deepseek-v2-lite": LATENT | {"kind": "deepseek_v2", "q_lora_rank": None},
    "deepseek-v2": LATENT
    | GROUPED
    | {"kind": "deepseek_v2", "topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0},
    # The last layer's MLP runs with the head, so here the first has experts too.
    "deepseek-v3": LATENT | GROUPED | {"kind": "deepseek_v3", "first_k_dense_replace": 0},
    "deepseek-v3-half-split": LATENT | GROUPED | {"kind": "deepseek_v3", "rope_interleave": False},
    "dual-chunk": {"kind": "qwen2", "dual_chunk_attention_config": DUAL_CHUNK},
}

# A family, and how its checkpoint is quantised.
QUANTISED = {
    "awq-32": ("qwen2", {"method": "awq", "group": 32}),
    "awq-64-deepseek": ("deepseek-v3", {"method": "awq", "group": 64}),
    "awq-128": ("llama", {"method": "awq", "group": 128}),
    "gptq": ("qwen2", {"method": "gptq", "group": 64}),
    "gptq-8-bit-whole-rows": ("llama", {"method": "gptq", "group": -1, "bits": 8}),
    "fp8-deepseek": ("deepseek-v3", {"method": "fp8"}),
    "ascend": ("qwen3", {"method": "ascend"}),
}

# Every architecture, and every format that takes its own path through the kernels.
DISTINCT = [
    *("llama", "danube", "mistral", "qwen2", "qwen3", "qwen3-moe", "dual-chunk"),
    *("deepseek-v2-lite", "deepseek-v3", "awq-64-deepseek", "fp8-deepseek", "ascend"),
]


def make_family(name, folder):
    """The checkpoint's folder, and a function that gives the reference's scores for token ids."""
    if name in QUANTISED:
        family, how = QUANTISED[name]
        twin = make_checkpoint(folder / "twin", **FAMILIES[family] | WIDE)
        return quantise(twin, folder / "quantised", **how), lambda ids: reference_scores(twin, ids)
    make_checkpoint(folder, **FAMILIES[name])
    oracle = dual_chunk_scores if name == "dual-chunk" else reference_scores
    return folder, lambda ids: oracle(folder, ids)
