"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention, an MLP or experts."""

import math
from dataclasses import replace

from stanchion.models import attention, mlp
from stanchion.models.config import ModelConfig
from stanchion.models.decoder import Decoder
from stanchion.models.mlp import Mlp
from stanchion.ops import (
    NO_ROPE,
    RELU2,
    SILU,
    Convolve,
    Linear,
    Norm,
    Scan,
    Value,
    Vector,
    multiply,
    project,
)
from stanchion.ops.ranges import consecutive
from stanchion.types.errors import StartupError

LETTERS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
OLDER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}


class NemotronH(Decoder):
    renames = {"layer_norm_epsilon": "rms_norm_eps", "attention_head_dim": "head_dim"}
    defaults = {"rms_norm_eps": 1e-5, "head_dim": 128, "max_position_embeddings": 4096}
    embedding_name, layers_name = "backbone.embeddings", "backbone.layers"
    final_norm_name = "backbone.norm_f"

    def __init__(self, config: ModelConfig) -> None:
        pattern = config.get("hybrid_override_pattern", str, "")
        listed = config.get("layers_block_type", list, [LETTERS.get(c) for c in pattern] or None)
        self._kinds = [OLDER_TYPES.get(str(kind), kind) for kind in listed]
        super().__init__(config.overlaid({"num_hidden_layers": len(self._kinds)}))
        config.expect("mlp_hidden_act", "relu2")
        config.expect("mamba_hidden_act", "silu")
        config.expect("time_step_limit", [0, math.inf], [0, {"__float__": "Infinity"}])

    def layer(self, x: Value, index: int, name: str) -> Value:
        normed, name = self.normed(x, f"{name}.norm"), f"{name}.mixer"
        match self._kinds[index]:
            case "linear_attention":
                return self.mamba(normed, x, name)
            case "full_attention":
                unrotated = replace(attention.grouped(self.config, name), rope=NO_ROPE)
                return attention.self_attention(normed, x, unrotated)
            case "mlp":
                return self._squared(name, x.width, "intermediate_size")(normed, x)
            case "moe":
                return self.experts(normed, x, name)
        raise StartupError(f"config.json: layer {index} has no supported type")

    def mamba(self, x: Value, residual: Value, name: str) -> Value:
        config = self.config
        heads, groups = config.size("mamba_num_heads"), config.size("n_groups", 8)
        if heads % groups:
            raise StartupError("config.json: n_groups must divide mamba_num_heads")
        scan = Scan(
            name=name,
            rule="mamba2",
            heads=heads,
            key_heads=groups,
            key_size=config.size("ssm_state_size"),
            value_size=config.size("mamba_head_dim"),
            log_rate=Vector.of(f"{name}.A_log", heads),
            step_bias=Vector.of(f"{name}.dt_bias", heads),
            skip=Vector.of(f"{name}.D", heads),
        )
        inner, keys = heads * scan.value_size, groups * scan.key_size
        bias = config.get("use_bias", bool, False)
        z, values, b, c, step = consecutive(inner, inner, keys, keys, heads)
        stored = Linear.of({f"{name}.in_proj": step.stop}, x.width, bias=bias)
        # C, B and x are the scan's queries, keys and values.
        order, channels = consecutive(inner, keys, keys)[::-1], inner + 2 * keys
        taps = Vector.of(f"{name}.conv1d.weight", channels, 1, config.size("conv_kernel", 4))
        shifts = Vector.of(f"{name}.conv1d.bias", channels).narrowed(*order)
        has_shifts = config.get("use_conv_bias", bool, True)
        convolve = Convolve(
            f"{name}.conv1d", taps.narrowed(*order), shifts if has_shifts else None, SILU
        )
        mixed = scan(convolve(stored.rearranged(c, b, values)(x)), stored.rearranged(step)(x))
        gated = multiply(mixed, replace(stored.rearranged(z), activation=SILU)(x))
        normed = Norm(f"{name}.norm", inner, self.epsilon, groups=groups)(gated)
        return project(normed, f"{name}.out_proj", x.width, residual, bias=bias)

    def experts(self, x: Value, residual: Value, name: str) -> Value:
        shared = self._squared(
            f"{name}.shared_experts", x.width, "moe_shared_expert_intermediate_size"
        )
        residual, router = shared(x, residual), mlp.biased_router(self.config, name)
        routes = mlp.route(x, f"{name}.gate", router)
        latent = self.config.optional_size("moe_latent_size")
        names = (f"{name}.experts.{index}" for index in range(router.experts))
        experts = [self._squared(own, latent or x.width, "moe_intermediate_size") for own in names]
        if latent is None:
            return mlp.mix(x, routes, experts, residual)
        mixed = mlp.mix(project(x, f"{name}.fc1_latent_proj", latent), routes, experts)
        return project(mixed, f"{name}.fc2_latent_proj", x.width, residual)

    def _squared(self, name: str, width: int, inner_key: str) -> Mlp:
        self.config.expect("mlp_bias", False)
        inner = self.config.size(inner_key)
        return Mlp(
            Linear.of({f"{name}.up_proj": inner}, width, activation=RELU2),
            Linear.of({f"{name}.down_proj": width}, inner),
        )
