"""Runs a forward pass on widths alone, to learn what a model reads and what it costs."""

import math

from stanchion.ops.protocol import (
    Attention,
    LatentAttention,
    Linear,
    Model,
    Norm,
    Router,
    Transfer,
    hidden_states,
)


class Census:
    def __init__(self, model: Model) -> None:
        self.linears: dict[Linear, None] = {}
        self.latents: dict[LatentAttention, None] = {}
        self.norms: dict[Norm, None] = {}
        self.vectors: dict[str, int] = {}  # other tensors, with their lengths
        self.cache_values_per_token = 0
        self.flops_per_token = 0
        self.flops_per_key = 0
        x = hidden_states(model, self)
        body_flops = self.flops_per_token
        assert model.logits(self, x) == model.vocab_size
        self.flops_per_draw = self.flops_per_token - body_flops
        self.flops_per_token = body_flops  # few of a prompt's rows reach the head

    def modules(self) -> list[Linear]:
        """Every linear module, whichever op reads it."""
        return [*self.linears, *(attention.expand for attention in self.latents)]

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each tensor in a checkpoint that is not quantised."""
        shapes: dict[str, tuple[int, ...]] = {f"{n.name}.weight": (n.width,) for n in self.norms}
        shapes |= {name: (length,) for name, length in self.vectors.items()}
        for linear in self.modules():
            for part in linear.parts:
                shapes[f"{part.name}.weight"] = (part.outputs, linear.inputs)
                if linear.bias:
                    shapes[f"{part.name}.bias"] = (part.outputs,)
        return shapes

    def parameters(self) -> int:
        return sum(map(math.prod, self.tensors().values()))

    def embed(self, table: Linear) -> int:
        self.linears[table] = None
        return table.inputs

    def norm(self, x: int, norm: Norm) -> int:
        assert x == norm.width
        self.norms[norm] = None
        return x

    def linear(self, x: int, linear: Linear, residual: int | None = None) -> int:
        assert x == linear.inputs and residual in (None, linear.outputs)
        self.linears[linear] = None
        self.flops_per_token += _flops(linear)
        return linear.outputs

    def attend(self, qkv: int, attention: Attention) -> int:
        assert qkv == (attention.heads + 2 * attention.kv_heads) * attention.head_size
        for norm in filter(None, (attention.query_norm, attention.key_norm)):
            self.norm(attention.head_size, norm)
        self.cache_values_per_token += 2 * attention.kv_heads * attention.head_size
        self.flops_per_key += 4 * attention.heads * attention.head_size
        return attention.heads * attention.head_size

    def attend_latent(self, queries: int, latent: int, attention: LatentAttention) -> int:
        assert queries == attention.heads * (attention.plain_size + attention.rope.width)
        self.norm(latent - attention.rope.width, attention.latent_norm)
        self.latents[attention] = None
        self.cache_values_per_token += latent
        self.flops_per_token += _flops(attention.expand)
        self.flops_per_key += 2 * attention.heads * (latent + attention.latent_size)
        return attention.heads * attention.value_size

    def route(self, logits: int, router: Router) -> int:
        assert logits == router.experts
        if router.bias:
            self.vectors[router.bias] = router.experts
        return 2 * router.chosen

    def expert_linear(self, x: int, routes: int, experts: tuple[Linear, ...]) -> int:
        assert x == experts[0].inputs
        self.linears |= dict.fromkeys(experts)
        self.flops_per_token += routes // 2 * _flops(experts[0])
        return routes // 2 * experts[0].outputs

    def mix_experts(
        self, hidden: int, routes: int, experts: tuple[Linear, ...], residual: int
    ) -> int:
        assert residual == experts[0].outputs
        self.expert_linear(hidden // (routes // 2), routes, experts)
        return residual

    def exchange(self, transfer: Transfer, x: int | None, width: int) -> int:
        return width


def _flops(linear: Linear) -> int:
    return 2 * linear.inputs * linear.stored_rows
