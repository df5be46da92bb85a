"""The sublayers that architectures share. Each adds its output to the residual stream."""

from dataclasses import dataclass
from typing import Protocol, Self

from stanchion.models.config import ModelConfig
from stanchion.models.rope import RopeConfig
from stanchion.ops.protocol import Attention, DualChunk, Linear, Ops, Router, Rows
from stanchion.types.errors import StartupError


class Sublayer(Protocol):
    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows) -> Rows: ...


def grouped_attention(config: ModelConfig, head_size: int | None = None) -> Attention:
    """`head_size` is the default for configs that state none."""
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise StartupError("config.json: num_key_value_heads must divide num_attention_heads")
    size = config.size("head_dim", head_size or config.size("hidden_size") // heads)
    rope = RopeConfig(config)
    dual_chunk = _dual_chunk(config)
    if dual_chunk is not None and rope.kind != "default":
        raise StartupError(f"Dual Chunk Attention with {rope.kind} RoPE scaling is not supported")
    return Attention(heads, kv_heads, size, size**-0.5, rope.rope(size), dual_chunk=dual_chunk)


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


@dataclass(frozen=True, slots=True)
class SelfAttention:
    qkv: Linear
    attention: Attention
    out: Linear

    @classmethod
    def named(
        cls, name: str, hidden: int, attention: Attention, qkv_bias: bool, out_bias: bool
    ) -> Self:
        queries, keys = (n * attention.head_size for n in (attention.heads, attention.kv_heads))
        qkv = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        out = Linear.of({f"{name}.o_proj": hidden}, queries, bias=out_bias)
        return cls(Linear.of(qkv, hidden, bias=qkv_bias), attention, out)

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows) -> Rows:
        return ops.linear(ops.attend(ops.linear(x, self.qkv), self.attention), self.out, residual)


@dataclass(frozen=True, slots=True)
class Mlp:
    gate_up: Linear
    down: Linear

    @classmethod
    def named(cls, name: str, hidden: int, inner: int, bias: bool = False) -> Self:
        gate_up = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        down = Linear.of({f"{name}.down_proj": hidden}, inner, bias=bias)
        return cls(Linear.of(gate_up, hidden, bias=bias, gated=True), down)

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows) -> Rows:
        return ops.linear(ops.linear(x, self.gate_up), self.down, residual)


@dataclass(frozen=True, slots=True)
class Experts:
    gate: Linear
    router: Router
    gate_up: tuple[Linear, ...]
    down: tuple[Linear, ...]
    shared: Mlp | None

    @classmethod
    def named(cls, name: str, hidden: int, inner: int, router: Router, shared: int = 0) -> Self:
        """`shared` experts see every token, and are stored as one wide MLP."""
        group, rest = divmod(router.experts, router.groups)
        if rest or router.chosen_groups > router.groups or router.group_top > group:
            raise StartupError("config.json: n_group and topk_group do not fit the experts")
        if router.chosen > group * router.chosen_groups:
            raise StartupError(
                "config.json: num_experts_per_tok exceeds the experts to choose from"
            )
        experts = [Mlp.named(f"{name}.experts.{i}", hidden, inner) for i in range(router.experts)]
        return cls(
            Linear.of({f"{name}.gate": router.experts}, hidden, min_bits=16),
            router,
            tuple(expert.gate_up for expert in experts),
            tuple(expert.down for expert in experts),
            Mlp.named(f"{name}.shared_experts", hidden, inner * shared) if shared else None,
        )

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows) -> Rows:
        if self.shared is not None:
            residual = self.shared(ops, x, residual)
        routes = ops.route(ops.linear(x, self.gate), self.router)
        hidden = ops.expert_linear(x, routes, self.gate_up)
        return ops.mix_experts(hidden, routes, self.down, residual)
