"""What a back end on PyTorch tensors supplies, and what it is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from stanchion.ops.protocol import Router
from stanchion.ops.tensors.batch import Batch, Tiling
from stanchion.ops.tensors.weights import Matrices, NormWeights


@dataclass(frozen=True, slots=True)
class AttentionLayer:
    """One layer's cache, and how positions bear on it.

    A query or key ends with the part to rotate. A norm covers the start of a head: the part that
    is not rotated if there is one, and else all of it.
    """

    keys: Tensor  # [slots, KV heads, key size]
    values: Tensor  # [slots, KV heads, value size]; in latent attention, the start of `keys`
    rotations: Tensor  # [positions, cosines and sines, pairs]
    scales: Tensor  # of the scores, by the query's position
    interleaved: bool
    query_norm: NormWeights | None
    key_norm: NormWeights | None
    tiling: Tiling

    @property
    def rotation_count(self) -> int:
        """A query is rotated once for each distance in chunks: none, one, and more."""
        return min(3, -(-len(self.scales) // self.tiling.chunk))


class Settings(NamedTuple):
    """One entry for each row to draw from. The fields are those of stanchion.types.step."""

    target: Tensor  # int32
    sharpness: Tensor  # 1 / temperature, or 0 to take the best
    top_k: Tensor  # int32, at most the vocabulary's size
    top_p: Tensor
    min_p: Tensor  # above 0
    noise_key: Tensor  # int64


class Picks(NamedTuple):
    tokens: Tensor  # int32; NOT_FINITE or NO_TOKEN where there is none
    ranks: Tensor  # int32
    normalisers: Tensor  # a logprob is its logit less this


class Kernels(Protocol):
    """What a matmul reads has the activations' type. All else, the residual too, is float32.

    Any tensor may have no rows. Rows that pad a batch may hold anything, NaN included.
    """

    keeps_bits: bool  # a row's results do not depend on the other rows; checked at start-up
    can_be_captured: bool  # the launches depend on shapes alone, and never wait for the device

    def tile_limits(self, group: int, key_size: int) -> tuple[int, int]:
        """The `height` and `partials` of the Tiling, for this many query heads to a KV head."""

    def embed(self, tokens: Tensor, table: Matrices) -> Tensor: ...

    def norm(self, x: Tensor, norm: NormWeights) -> Tensor: ...

    def linear(self, x: Tensor, matrices: Matrices, residual: Tensor | None = None) -> Tensor:
        """[rows, matrices, inputs] to [rows, matrices, outputs]. Only gated results are narrow."""

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor | None,
        layer: AttentionLayer,
        batch: Batch,
    ) -> Tensor:
        """Normalise, rotate, store, and attend from the cache. All are [rows, heads, size]."""

    def route(self, logits: Tensor, router: Router, bias: Tensor | None) -> Tensor:
        """As `Ops.route`."""

    def expert_linear(self, x: Tensor, routes: Tensor, experts: Matrices) -> Tensor:
        """[rows, 1 or chosen, inputs] to [rows, chosen, outputs]."""

    def mix(self, outputs: Tensor, routes: Tensor, residual: Tensor) -> Tensor:
        """The residual plus the weighted sum of [rows, chosen, width]."""

    def pick(self, logits: Tensor, scores: Tensor, settings: Settings) -> Picks:
        """Sample from `scores`, which hold the penalties and masks, and rank among `logits`."""


# What an entry point names. It is given the device and the activations' type.
MakeKernels = Callable[[torch.device, torch.dtype], Kernels]
