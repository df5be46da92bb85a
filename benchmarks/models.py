"""The models that benchmarks run: real small ones, and random ones with real widths."""

import itertools
import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from stanchion.checkpoint.hub import model_folder
from stanchion.models import build_model
from stanchion.ops import costs

REAL = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}

RING = 1_000_003  # a prime, so that no two rows of a matrix are equal
SHARD_TENSORS = 32
COMMON = {"num_hidden_layers": 2, "rms_norm_eps": 1e-5, "bos_token_id": 1, "eos_token_id": 2}
QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4}
DUAL_CHUNK = ("chunk_size", "local_size", "original_max_position_embeddings")
QWEN_35 = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    | {"mrope_section": [11, 11, 10]},
}

RANDOM: dict[str, dict[str, Any]] = {
    "7B-widths": QWEN_7B
    | {"architectures": ["LlamaForCausalLM"], "vocab_size": 49152, "rope_theta": 1e5}
    | {"model_type": "llama", "max_position_embeddings": 8192},
    "Qwen2.5-7B-1M": QWEN_7B
    | {"architectures": ["Qwen2ForCausalLM"], "vocab_size": 152064, "rope_theta": 1e7}
    | {"max_position_embeddings": 1010000}
    | {"dual_chunk_attention_config": dict(zip(DUAL_CHUNK, (262144, 8192, 262144), strict=True))},
    "DeepSeek-V2-Lite": {
        "architectures": ["DeepseekV2ForCausalLM"],
        "vocab_size": 102400,
        "hidden_size": 2048,
        "intermediate_size": 10944,
        "num_attention_heads": 16,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 0,  # prompts skip the last layer's experts
        "moe_intermediate_size": 1408,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "max_position_embeddings": 163840,
        "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
        | {"mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "Qwen3.5-0.8B": QWEN_35
    | {"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 3584}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
    | {"tie_word_embeddings": True},
    "Qwen3.5-27B": QWEN_35
    | {"num_hidden_layers": 4, "hidden_size": 5120, "intermediate_size": 17408}
    | {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48},
    "Gemma-4-26B": {
        "architectures": ["Gemma4ForCausalLM"],
        "vocab_size": 262144,
        "tie_word_embeddings": True,
        "num_hidden_layers": 6,
        "layer_types": 5 * ["sliding_attention"] + ["full_attention"],
        "sliding_window": 1024,
        "hidden_size": 2816,
        "hidden_size_per_layer_input": 0,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "enable_moe_block": True,
        "moe_intermediate_size": 704,
        "num_experts": 128,
        "top_k_experts": 8,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6}
            | {"partial_rotary_factor": 0.25},
        },
    },
    "gpt-oss-20b": {
        "architectures": ["GptOssForCausalLM"],
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "max_position_embeddings": 131072,
        "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "truncate": False}
        | {"original_max_position_embeddings": 4096},
    },
    "minimal": {"architectures": ["LlamaForCausalLM"], "vocab_size": 512, "num_attention_heads": 1}
    | {"hidden_size": 16, "intermediate_size": 16},
    "tiny-dual-chunk": {
        "architectures": ["Qwen2ForCausalLM"],
        "vocab_size": 49152,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 32768,
        "dual_chunk_attention_config": dict(zip(DUAL_CHUNK, (32768, 1024, 32768), strict=True)),
    },
}


def folder_of(name: str) -> Path:
    """A random model is written to the temporary folder once, with SmolLM2's tokenizer."""
    if name in REAL:
        return model_folder(REAL[name], None, None)
    folder = Path(tempfile.gettempdir()) / "stanchion-benchmarks" / name
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        config = COMMON | RANDOM[name]
        shapes = costs.tensor_shapes(build_model(config).trace.calls)
        _write_shards(folder, _random_tensors(shapes))
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(folder_of("135M") / file, folder / file)
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def _random_tensors(shapes: dict[str, tuple[int, ...]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Cut from one ring of random numbers, since drawing billions would take minutes."""
    ring = torch.empty(RING).uniform_(-1, 1, generator=torch.Generator().manual_seed(0))
    used = 0
    for name, shape in shapes.items():
        size, bound = math.prod(shape), (3 / shape[-1]) ** 0.5 if len(shape) == 2 else 1
        turn = (ring.roll(used % RING)[:size] * bound).bfloat16()
        yield name, turn.repeat(-(-size // RING))[:size].view(shape)
        used += size


def _write_shards(folder: Path, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
    """A few tensors at a time, since the largest model would fill the memory."""
    files: dict[str, str] = {}
    while shard := dict(itertools.islice(tensors, SHARD_TENSORS)):
        file = f"model-{len(files):05}.safetensors"
        save_file(shard, folder / file)
        files |= dict.fromkeys(shard, file)
    index = {"metadata": {}, "weight_map": files}  # transformers needs both keys
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
