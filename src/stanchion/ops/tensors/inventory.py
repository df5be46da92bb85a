"""Loads what a model reads, and works out the memory that its passes will need."""

from stanchion.ops.census import Census
from stanchion.ops.protocol import Attention, LatentAttention, Linear, Model, Norm, Router, Transfer
from stanchion.ops.rotations import rotated_positions
from stanchion.ops.tensors.weights import Weights

LIVE_STREAMS = 6  # rows as wide as the residual that a block holds at once
LIVE_LOGITS = 8  # copies of the logits that a draw holds at once


class Inventory(Census):
    def __init__(self, model: Model, weights: Weights) -> None:
        self._model, self._weights = model, weights
        self.attentions: list[Attention | LatentAttention] = []  # in the order of their calls
        self._widths = [0]  # of each op's inputs and outputs together
        super().__init__(model)

    def working_bytes(self, rows: int, draws: int) -> int:
        """A generous estimate for the activations and the tables, at four bytes a value."""
        model, tables = self._model, {}
        for attention in self.attentions:
            dual_chunk = attention.dual_chunk if isinstance(attention, Attention) else None
            positions = rotated_positions(dual_chunk, model.max_length)
            tables[attention.rope] = positions * attention.rope.width + model.max_length
        row = LIVE_STREAMS * model.hidden_size + 2 * max(self._widths)
        return 4 * (rows * row + draws * LIVE_LOGITS * model.vocab_size + sum(tables.values()))

    def embed(self, table: Linear) -> int:
        self._weights.linear(table)
        return super().embed(table)

    def norm(self, x: int, norm: Norm) -> int:
        self._weights.norm(norm)
        return super().norm(x, norm)

    def linear(self, x: int, linear: Linear, residual: int | None = None) -> int:
        self._weights.linear(linear)
        self._note(x, linear.outputs, linear.parts[0].outputs)
        return super().linear(x, linear, residual)

    def attend(self, qkv: int, attention: Attention) -> int:
        self.attentions.append(attention)
        self._widths.append(3 * qkv)
        return super().attend(qkv, attention)

    def attend_latent(self, queries: int, latent: int, attention: LatentAttention) -> int:
        self._weights.latent(attention)
        self.attentions.append(attention)
        self._widths.append(queries + 2 * attention.heads * latent)
        return super().attend_latent(queries, latent, attention)

    def route(self, logits: int, router: Router) -> int:
        if router.bias:
            self._weights.vector(router.bias)
        return super().route(logits, router)

    def expert_linear(self, x: int, routes: int, experts: tuple[Linear, ...]) -> int:
        self._weights.experts(experts)
        self._widths.append(routes // 2 * (x + experts[0].outputs))
        return super().expert_linear(x, routes, experts)

    def exchange(self, transfer: Transfer, x: int | None, width: int) -> int:
        self._note(x or 0, width, width)
        return super().exchange(transfer, x, width)

    def _note(self, inputs: int, outputs: int, whole_outputs: int) -> None:
        if whole_outputs != self._model.vocab_size:  # only the rows to draw from reach the head
            self._widths.append(inputs + outputs)
