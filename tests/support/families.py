"""Every kind of model that the shared tests run."""

import torch

from tests.support.tiny import make_checkpoint, reference_scores

STRETCHED = {"rope_theta": 10000.0, "factor": 16.0, "original_max_position_embeddings": 64}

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
}

# One of each that takes a different path through the kernels.
DISTINCT = ["llama", "danube"]


def make_family(name, folder):
    """The checkpoint's folder, and a function that gives the reference's scores for token ids."""
    make_checkpoint(folder, **FAMILIES[name])
    return folder, lambda ids: reference_scores(folder, ids)
