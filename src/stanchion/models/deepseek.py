"""DeepSeek-V2, V3 and R1: latent attention, and routed experts beside shared ones."""

from dataclasses import dataclass

from stanchion.models.decoder import Decoder
from stanchion.models.layers import Experts, Sublayer
from stanchion.models.rope import RopeConfig
from stanchion.ops.protocol import LatentAttention, Linear, Norm, Ops, Router, Rows

INNER_EPSILON = 1e-6  # the two norms inside attention ignore rms_norm_eps


@dataclass(frozen=True, slots=True)
class LatentSelfAttention:
    query_bottleneck: tuple[Linear, Norm] | None
    queries: Linear
    latent: Linear
    attention: LatentAttention
    out: Linear

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows) -> Rows:
        latent = ops.linear(x, self.latent)
        if self.query_bottleneck is not None:
            down, norm = self.query_bottleneck
            x = ops.norm(ops.linear(x, down), norm)
        mixed = ops.attend_latent(ops.linear(x, self.queries), latent, self.attention)
        return ops.linear(mixed, self.out, residual)


class DeepseekV2(Decoder):
    dense_layers, shared_experts, prediction_layers = 0, 2, 0  # if the config does not say

    def attention(self, index: int, name: str) -> Sublayer:
        config, hidden = self.config, self.hidden_size
        config.expect("dual_chunk_attention_config")
        heads, rank = config.size("num_attention_heads"), config.size("kv_lora_rank")
        plain, turned = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
        value, bias = config.size("v_head_dim"), config.get("attention_bias", bool, False)
        rope = RopeConfig(config)
        attention = LatentAttention(
            heads=heads,
            plain_size=plain,
            value_size=value,
            scale=rope.score_gain * (plain + turned) ** -0.5,
            rope=rope.rope(turned, config.get("rope_interleave", bool, True)),
            latent_norm=Norm(f"{name}.kv_a_layernorm", rank, INNER_EPSILON),
            expand=Linear.of({f"{name}.kv_b_proj": heads * (plain + value)}, rank, min_bits=16),
        )
        bottleneck, width = None, heads * (plain + turned)
        queries = Linear.of({f"{name}.q_proj": width}, hidden)
        if narrow := config.optional_size("q_lora_rank", 1536):
            down = Linear.of({f"{name}.q_a_proj": narrow}, hidden, bias=bias)
            bottleneck = down, Norm(f"{name}.q_a_layernorm", narrow, INNER_EPSILON)
            queries = Linear.of({f"{name}.q_b_proj": width}, narrow)
        latent = Linear.of({f"{name}.kv_a_proj_with_mqa": rank + turned}, hidden, bias=bias)
        out = Linear.of({f"{name}.o_proj": hidden}, heads * value, bias=bias)
        return LatentSelfAttention(bottleneck, queries, latent, attention, out)

    def mlp(self, index: int, name: str) -> Sublayer:
        config = self.config
        is_between = index % config.size("moe_layer_freq", 1)
        if is_between or index < config.get("first_k_dense_replace", int, self.dense_layers):
            return super().mlp(index, name)
        inner = config.size("moe_intermediate_size")
        shared = config.optional_size("n_shared_experts", self.shared_experts) or 0
        return Experts.named(name, self.hidden_size, inner, self.router(name), shared)

    def router(self, name: str) -> Router:
        config = self.config
        config.expect("scoring_func", "softmax")
        config.expect("topk_method", "greedy", "group_limited_greedy")
        is_grouped = config.get("topk_method", str, "greedy") != "greedy"
        return Router(
            experts=config.size("n_routed_experts"),
            chosen=config.size("num_experts_per_tok"),
            groups=config.size("n_group") if is_grouped else 1,
            chosen_groups=config.size("topk_group") if is_grouped else 1,
            normalise=config.get("norm_topk_prob", bool, False),
            scale=config.number("routed_scaling_factor", 1.0),
        )

    def ignores(self, tensor: str) -> bool:
        """The layers past the last one predict further tokens, which nothing here asks for."""
        count = self.config.get("num_mtp_layers", int, self.prediction_layers)
        count = self.config.get("num_nextn_predict_layers", int, count)
        skipped = tuple(f"model.layers.{self.layer_count + i}." for i in range(count))
        return tensor.startswith(skipped) or super().ignores(tensor)


class DeepseekV3(DeepseekV2):
    dense_layers, shared_experts, prediction_layers = 3, 1, 1

    def router(self, name: str) -> Router:
        config = self.config
        config.expect("scoring_func", "sigmoid")
        config.expect("topk_method", "noaux_tc")
        return Router(
            experts=config.size("n_routed_experts"),
            chosen=config.size("num_experts_per_tok"),
            scoring="sigmoid",
            bias=f"{name}.gate.e_score_correction_bias",
            groups=config.size("n_group", 8),
            chosen_groups=config.size("topk_group", 4),
            group_top=2,
            normalise=config.get("norm_topk_prob", bool, True),
            scale=config.number("routed_scaling_factor", 2.5),
        )
