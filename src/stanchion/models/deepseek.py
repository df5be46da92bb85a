"""DeepSeek-V2, V3, R1 and V3.2, and Kimi K2: latent attention (MLA), and routed experts."""

from stanchion.models import mlp
from stanchion.models.decoder import Decoder
from stanchion.models.rope import RopeConfig
from stanchion.ops import Indexer, LatentAttention, Linear, Norm, Router, Value, project

INNER_EPSILON = 1e-6  # the norms inside attention ignore rms_norm_eps


class DeepseekV2(Decoder):
    renames = {"num_mtp_layers": "num_nextn_predict_layers"}
    defaults = {"q_lora_rank": 1536, "n_shared_experts": 2}

    def attention(self, x: Value, residual: Value, index: int, name: str) -> Value:
        config = self.config
        config.expect("dual_chunk_attention_config")
        heads, rank = config.size("num_attention_heads"), config.size("kv_lora_rank")
        plain, turned = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
        value, bias = config.size("v_head_dim"), config.get("attention_bias", bool, False)
        rope = RopeConfig(config)
        attention = LatentAttention(
            name=name,
            heads=heads,
            plain_size=plain,
            value_size=value,
            scale=rope.score_scale(rope.score_gain * (plain + turned) ** -0.5),
            rope=rope.whole_rope(turned, config.get("rope_interleave", bool, True)),
            latent_norm=Norm(f"{name}.kv_a_layernorm", rank, INNER_EPSILON),
            expand=Linear.of({f"{name}.kv_b_proj": heads * (plain + value)}, rank, min_bits=16),
        )
        latent = project(x, f"{name}.kv_a_proj_with_mqa", rank + turned, bias=bias)
        source, module = x, f"{name}.q_proj"
        if narrow := config.optional_size("q_lora_rank"):
            norm = Norm(f"{name}.q_a_layernorm", narrow, INNER_EPSILON)
            source, module = (
                norm(project(x, f"{name}.q_a_proj", narrow, bias=bias, replicated=True)),
                f"{name}.q_b_proj",
            )
        queries = project(source, module, heads * (plain + turned))
        mixed = attention(queries, latent, self.select(x, source, index, f"{name}.indexer"))
        return project(mixed, f"{name}.o_proj", x.width, residual, bias=bias)

    def select(self, x: Value, query_latent: Value, index: int, name: str) -> Value | None:
        """The positions to attend to, if not all."""
        return None

    def mlp(self, x: Value, residual: Value, index: int, name: str) -> Value:
        config = self.config
        period, dense = (
            config.size("moe_layer_freq", 1),
            config.get("first_k_dense_replace", int, 0),
        )
        implied = [
            "dense" if i % period or i < dense else "sparse" for i in range(self.layer_count)
        ]
        if config.each_layer("mlp_layer_types", ("dense", "sparse"), implied)[index] == "dense":
            return super().mlp(x, residual, index, name)
        inner = config.size("moe_intermediate_size")
        if shared := config.optional_size("n_shared_experts"):  # stored as one wide MLP
            residual = mlp.gated(f"{name}.shared_experts", x.width, inner * shared)(x, residual)
        return mlp.experts(x, residual, name, inner, self.router(name))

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


class DeepseekV3(DeepseekV2):
    defaults = {
        "q_lora_rank": 1536,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
        "num_nextn_predict_layers": 1,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    }

    def router(self, name: str) -> Router:
        return mlp.biased_router(self.config, name)


class DeepseekV32(DeepseekV3):
    """DeepSeek Sparse Attention: an indexer picks the positions that each row attends to."""

    def select(self, x: Value, query_latent: Value, index: int, name: str) -> Value | None:
        config = self.config
        heads, size = config.size("index_n_heads"), config.size("index_head_dim")
        interleaved = config.get("indexer_rope_interleave", bool, False)
        indexer = Indexer(
            name=name,
            heads=heads,
            head_size=size,
            top=config.size("index_topk"),
            rope=RopeConfig(config).whole_rope(config.size("qk_rope_head_dim"), interleaved),
            key_norm=Norm(f"{name}.k_norm", size, INNER_EPSILON, centred=True, bias=True),
        )
        return indexer(
            project(query_latent, f"{name}.wq_b", heads * size),
            project(x, f"{name}.wk", size),
            project(x, f"{name}.weights_proj", heads, min_bits=16),
        )
