"""Qwen3-VL: Qwen3, with each rotary pair turned by one of a token's three coordinates."""

from stanchion.models.qwen3 import Qwen3, Qwen3Moe


class Qwen3Vl(Qwen3):
    defaults = {**Qwen3.defaults, "mrope_section": [24, 20, 20], "rope_theta": 5e5}


class Qwen3VlMoe(Qwen3Moe):
    defaults = {"mrope_section": [24, 20, 20], "rope_theta": 5e5, "norm_topk_prob": True}
