"""Grouped-query attention, as most architectures have it."""

from collections.abc import Callable
from dataclasses import replace

from stanchion.models.config import ModelConfig
from stanchion.models.rope import FULL, SLIDING, RopeConfig
from stanchion.ops import Attention, DualChunk, Linear, Norm, Value, project
from stanchion.types.errors import StartupError


def grouped(config: ModelConfig, name: str, window: int | None = None) -> Attention:
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise StartupError("config.json: num_key_value_heads must divide num_attention_heads")
    size = config.size("head_dim", config.size("hidden_size") // heads)
    rope, dual_chunk = RopeConfig(config, SLIDING if window else FULL), _dual_chunk(config)
    if dual_chunk is not None and rope.kind != "default":
        raise StartupError(f"Dual Chunk Attention with {rope.kind} RoPE scaling is not supported")
    scale = rope.score_scale(size**-0.5)
    return Attention(
        name, heads, kv_heads, size, scale, rope.rope(size), window=window, dual_chunk=dual_chunk
    )


def with_head_norms(attention: Attention, norm: Callable[[str, int], Norm]) -> Attention:
    name, size = attention.name, attention.head_size
    return replace(
        attention, query_norm=norm(f"{name}.q_norm", size), key_norm=norm(f"{name}.k_norm", size)
    )


def _dual_chunk(config: ModelConfig) -> DualChunk | None:
    if "dual_chunk_attention_config" not in config:
        return None
    section = ModelConfig(config.get("dual_chunk_attention_config", dict))
    size, local = section.size("chunk_size", 8192), section.get("local_size", int, 1024)
    trained = section.get("original_max_position_embeddings", int, 0)
    if not 0 <= local < size or trained < 0:
        raise StartupError(
            "config.json: dual_chunk_attention_config needs 0 <= local_size < chunk_size, "
            "and an original_max_position_embeddings of 0 or more"
        )
    return DualChunk(size - local, size, trained)


def qkv(attention: Attention, hidden: int, bias: bool = False) -> Linear:
    name = attention.name
    queries, keys = (n * attention.head_size for n in (attention.heads, attention.kv_heads))
    modules = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
    return Linear.of(modules, hidden, bias=bias)


def self_attention(
    x: Value, residual: Value, attention: Attention, qkv_bias: bool = False, out_bias: bool = False
) -> Value:
    mixed = attention(qkv(attention, x.width, qkv_bias)(x))
    return project(mixed, f"{attention.name}.o_proj", x.width, residual, bias=out_bias)
