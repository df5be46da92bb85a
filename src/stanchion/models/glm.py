"""GLM-4.5 to 4.7 and GLM-5, which have DeepSeek-V3's experts."""

from functools import cached_property

from stanchion.models import attention
from stanchion.models.deepseek import DeepseekV3, DeepseekV32
from stanchion.ops import Value
from stanchion.types.errors import StartupError


class Glm4MoeLite(DeepseekV3):
    """GLM-4.7-Flash."""

    defaults = {
        "q_lora_rank": 768,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "num_nextn_predict_layers": 1,
        "rms_norm_eps": 1e-5,
    }


class Glm4Moe(Glm4MoeLite):
    defaults = {**Glm4MoeLite.defaults, "partial_rotary_factor": 0.5}
    rotates_in_part = True

    def attention(self, x: Value, residual: Value, index: int, name: str) -> Value:
        own = attention.grouped(self.config, name)
        if self.config.get("use_qk_norm", bool, False):
            own = attention.with_head_norms(own, self.norm)
        bias = self.config.get("attention_bias", bool, False)
        return attention.self_attention(x, residual, own, qkv_bias=bias)


class Glm5(DeepseekV32):
    """From 5.2 on, most layers reuse the selection of an earlier one."""

    defaults = {**Glm4MoeLite.defaults, "first_k_dense_replace": 3, "indexer_rope_interleave": True}

    @cached_property
    def indexer_types(self) -> list[str]:
        config = self.config
        period = config.size("index_topk_freq", 1)
        offset = config.get("index_skip_topk_offset", int, 2)
        if "indexer_types" not in config:
            config.expect("index_topk_pattern")
        skips = (max(0, index + 1 - offset) % period for index in range(self.layer_count))
        implied = ["shared" if skip else "full" for skip in skips]
        kinds = config.each_layer("indexer_types", ("full", "shared"), implied)
        if kinds[0] != "full":
            raise StartupError("config.json: indexer_types gives the first layer no indexer")
        return kinds

    def select(self, x: Value, query_latent: Value, index: int, name: str) -> Value | None:
        if self.indexer_types[index] == "full":
            self._selection = super().select(x, query_latent, index, name)
        return self._selection

    def ignores(self, tensor: str) -> bool:
        shared = (index for index, kind in enumerate(self.indexer_types) if kind == "shared")
        unused = tuple(f"{self.layers_name}.{index}.self_attn.indexer." for index in shared)
        return tensor.startswith(unused) or super().ignores(tensor)
