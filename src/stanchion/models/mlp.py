"""MLPs, alone and as routed experts."""

from collections.abc import Sequence
from typing import NamedTuple

from stanchion.models.config import ModelConfig
from stanchion.ops import (
    SILU,
    Activation,
    ExpertLinear,
    Linear,
    MixExperts,
    Router,
    Value,
    Vector,
    project,
)
from stanchion.types.errors import StartupError

GATE_UP_DOWN = "gate_proj", "up_proj", "down_proj"
W1_W3_W2 = "w1", "w3", "w2"


class Mlp(NamedTuple):
    up: Linear
    down: Linear

    def __call__(self, x: Value, residual: Value | None = None) -> Value:
        return self.down(self.up(x), residual)


def gated(
    name: str,
    hidden: int,
    inner: int,
    activation: Activation = SILU,
    bias: bool = False,
    modules: tuple[str, str, str] = GATE_UP_DOWN,
) -> Mlp:
    gate, up, down = (f"{name}.{module}" for module in modules)
    return Mlp(
        Linear.of({gate: inner, up: inner}, hidden, bias=bias, activation=activation, gated=True),
        Linear.of({down: hidden}, inner, bias=bias),
    )


def route(x: Value, gate: str, router: Router, bias: bool = False) -> Value:
    group, rest = divmod(router.experts, router.groups)
    if rest or router.chosen_groups > router.groups or router.group_top > group:
        raise StartupError("config.json: n_group and topk_group do not fit the experts")
    if router.chosen > group * router.chosen_groups:
        raise StartupError("config.json: num_experts_per_tok exceeds the experts to choose from")
    return router(project(x, gate, router.experts, bias=bias, min_bits=16))


def mix(x: Value, routes: Value, experts: Sequence[Mlp], residual: Value | None = None) -> Value:
    chosen, (up, down) = routes.width // 2, zip(*experts, strict=True)
    return MixExperts(down, chosen)(ExpertLinear(up, chosen)(x, routes), routes, residual)


def experts(
    x: Value,
    residual: Value | None,
    name: str,
    inner: int,
    router: Router,
    modules: tuple[str, str, str] = GATE_UP_DOWN,
) -> Value:
    """Gated ones, under the usual names."""
    names = (f"{name}.experts.{index}" for index in range(router.experts))
    each = [gated(own, x.width, inner, modules=modules) for own in names]
    return mix(x, route(x, f"{name}.gate", router), each, residual)


def biased_router(config: ModelConfig, name: str) -> Router:
    """DeepSeek-V3's, which others share: sigmoid scores, and a bias that only sways the choice."""
    config.expect("scoring_func", "sigmoid")
    config.expect("topk_method", "noaux_tc")
    count = config.size("n_routed_experts")
    return Router(
        experts=count,
        chosen=config.size("num_experts_per_tok"),
        scoring="sigmoid",
        bias=Vector.of(f"{name}.gate.e_score_correction_bias", count),
        groups=config.size("n_group", 1),
        chosen_groups=config.size("topk_group", 1),
        group_top=2,
        normalise=config.get("norm_topk_prob", bool, True),
        scale=config.number("routed_scaling_factor", 1.0),
    )
