"""The models that benchmarks run: real small ones, and random ones with real widths."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from stanchion.hub import model_folder
from stanchion.models import build_model
from stanchion.ops.census import Census

REAL = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}

COMMON = {"num_hidden_layers": 2, "rms_norm_eps": 1e-5, "bos_token_id": 1, "eos_token_id": 2}
QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4}
DUAL_CHUNK = ("chunk_size", "local_size", "original_max_position_embeddings")

RANDOM: dict[str, dict[str, Any]] = {
    "7B-widths": QWEN_7B
    | {"architectures": ["LlamaForCausalLM"], "vocab_size": 49152, "rope_theta": 1e5}
    | {"max_position_embeddings": 8192},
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
        shapes = Census(build_model(config)).tensors()
        torch.manual_seed(0)
        tensors = {key: _random(shape) for key, shape in shapes.items()}
        save_file(tensors, folder / "model.safetensors")
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(folder_of("135M") / file, folder / file)
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def _random(shape: tuple[int, ...]) -> torch.Tensor:
    bound = (3 / shape[-1]) ** 0.5 if len(shape) == 2 else 1
    return torch.empty(shape, dtype=torch.bfloat16).uniform_(-bound, bound)
