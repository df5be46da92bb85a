"""Runs a forward pass on widths alone, to learn what a model reads and what it costs."""

from stanchion.ops.protocol import Attention, Linear, Model, Norm, hidden_states


class Census:
    def __init__(self, model: Model) -> None:
        self.linears: dict[Linear, None] = {}
        self.norms: dict[Norm, None] = {}
        self.cache_values_per_token = 0
        self.flops_per_token = 0
        self.flops_per_key = 0
        x = hidden_states(model, self)
        body_flops = self.flops_per_token
        assert model.logits(self, x) == model.vocab_size
        self.flops_per_token = body_flops  # few of a prompt's rows reach the head

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each tensor that the model reads."""
        shapes: dict[str, tuple[int, ...]] = {f"{n.name}.weight": (n.width,) for n in self.norms}
        for linear in self.linears:
            for name, width in linear.parts:
                shapes[f"{name}.weight"] = (width, linear.inputs)
                if linear.bias:
                    shapes[f"{name}.bias"] = (width,)
        return shapes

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
        self.flops_per_token += 2 * linear.inputs * linear.stored_rows
        return linear.outputs

    def attend(self, qkv: int, attention: Attention) -> int:
        assert qkv == (attention.heads + 2 * attention.kv_heads) * attention.head_size
        self.cache_values_per_token += 2 * attention.kv_heads * attention.head_size
        self.flops_per_key += 4 * attention.heads * attention.head_size
        return attention.heads * attention.head_size
