"""Every kind of model that the shared tests run."""

import torch

from tests.support.dual_chunk import dual_chunk_scores
from tests.support.quantised import QUANTISED, quantise
from tests.support.tiny import VOCAB_SIZE, make_checkpoint, reference_scores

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
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 12,
}
GATED_SHARED = EXPERTS | {"num_experts": 7, "shared_expert_intermediate_size": 24}
WINDOWS = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 40,
    "head_dim": 20,
}
GEMMA4 = WINDOWS | {
    "kind": "gemma4_text",
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "final_logit_softcapping": 3.0,
}
LOCAL_EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3}
# With many heads, no two positions that matter tie at a score of zero.
INDEXED = LATENT | GROUPED | {"index_n_heads": 24, "index_head_dim": 20, "index_topk": 70}
MAMBA = EXPERTS | {
    "kind": "nemotron_h",
    "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp", "linear_attention"],
    "num_hidden_layers": 5,
    "head_dim": 20,
    "ssm_state_size": 20,
    "mamba_num_heads": 6,
    "mamba_head_dim": 12,
    "n_groups": 2,
    "moe_shared_expert_intermediate_size": 24,
    "routed_scaling_factor": 2.5,
}
CONVOLVED = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.1, 1.2],
    "long_factor": [1.5, 4.0, 9.0],
}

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
    "qwen3.5": DELTA_NET | {"kind": "qwen3_5_text"},
    "qwen3.5-moe": DELTA_NET | GATED_SHARED | {"kind": "qwen3_5_moe_text"},
    "qwen3-next": DELTA_NET | GATED_SHARED | {"kind": "qwen3_next"},
    "gemma3": WINDOWS | {"kind": "gemma3_text", "query_pre_attn_scalar": 30},
    "gemma4-edge": GEMMA4
    | {"hidden_size_per_layer_input": 12, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4-moe": GEMMA4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
    | {"num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 40},
    # A limit that small weights reach.
    "gpt-oss": WINDOWS | LOCAL_EXPERTS | {"kind": "gpt_oss", "swiglu_limit": 1.5},
    "deepseek-v3.2": INDEXED | {"kind": "deepseek_v32"},
    "glm5": INDEXED
    | {"kind": "glm_moe_dsa", "num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    "glm4-moe": EXPERTS
    | {"kind": "glm4_moe", "n_routed_experts": 7, "head_dim": 20, "use_qk_norm": True}
    | {"attention_bias": True},
    "glm4-moe-lite": LATENT | {"kind": "glm4_moe_lite"},
    "minimax-m2": LOCAL_EXPERTS | {"kind": "minimax_m2", "head_dim": 20, "rotary_dim": 8},
    "nemotron-h": MAMBA,
    "nemotron-h-latent": MAMBA | {"moe_latent_size": 28},
    "lfm2": CONVOLVED | {"kind": "lfm2", "block_multiple_of": 8, "conv_bias": True},
    "lfm2-moe": CONVOLVED | EXPERTS | {"kind": "lfm2_moe", "num_experts": 7, "num_dense_layers": 1},
    "ministral3": {
        "kind": "ministral3",
        "head_dim": 20,
        "rope_parameters": STRETCHED | {"rope_type": "yarn", "llama_4_scaling_beta": 0.1},
    },
    "mixtral": LOCAL_EXPERTS | {"kind": "mixtral"},
    "phi3": {"kind": "phi3", "sliding_window": 40},
    "phi3-longrope": {"kind": "phi3", "rope_parameters": LONGROPE}
    | {"original_max_position_embeddings": 64},
    "gpt2": {"kind": "gpt2"},
}

# Between them, every op, kind of cache and format that takes its own path through the kernels.
DISTINCT = [
    *("llama", "danube", "mistral", "qwen2", "qwen3", "qwen3-moe", "dual-chunk"),
    *("deepseek-v2-lite", "deepseek-v3", "awq-64-deepseek", "fp8-deepseek", "ascend"),
    *("qwen3.5-moe", "gemma4-edge", "glm5", "nemotron-h-latent", "gpt2"),
    *("gptq-desc-act-experts", "compressed-nvfp4-experts", "mxfp4-gpt-oss"),
]
# With those, every architecture.
ARCHITECTURES = [
    *DISTINCT,
    *("qwen3.5", "qwen3-next", "gemma3", "gemma4-moe", "deepseek-v3.2", "glm4-moe"),
    *("glm4-moe-lite", "minimax-m2", "lfm2", "lfm2-moe", "ministral3", "mixtral", "phi3"),
]


def make_family(name, folder):
    """The checkpoint's folder, and a function that gives the reference's scores for token ids."""
    if name in QUANTISED:
        family, how, widths = QUANTISED[name]
        twin = make_checkpoint(folder / "twin", **FAMILIES[family] | WIDE | widths)
        return quantise(twin, folder / "quantised", **how), lambda ids: reference_scores(twin, ids)
    make_checkpoint(folder, **FAMILIES[name])
    oracle = dual_chunk_scores if name == "dual-chunk" else reference_scores
    return folder, lambda ids: oracle(folder, ids)
