"""Qwen3-MoE: Qwen3 with routed experts in place of most MLPs."""

from stanchion.models.layers import Experts, Sublayer
from stanchion.models.qwen2 import sliding_window
from stanchion.models.qwen3 import Qwen3
from stanchion.ops.protocol import Router


class Qwen3Moe(Qwen3):
    default_head_size = None

    def window(self, index: int) -> int | None:
        return sliding_window(self.config)

    def mlp(self, index: int, name: str) -> Sublayer:
        config = self.config
        is_between = (index + 1) % config.size("decoder_sparse_step", 1)
        if is_between or index in config.get("mlp_only_layers", list, []):
            return super().mlp(index, name)
        router = Router(
            experts=config.size("num_experts", config.optional_size("num_local_experts")),
            chosen=config.size("num_experts_per_tok"),
            normalise=config.get("norm_topk_prob", bool, False),
        )
        return Experts.named(name, self.hidden_size, config.size("moe_intermediate_size"), router)
