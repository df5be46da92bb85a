"""What a back end on PyTorch tensors supplies."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from stanchion.backends.device.batch import Batch
from stanchion.backends.device.layers import AttentionLayer, ConvolutionLayer, KeyLayer, ScanLayer
from stanchion.backends.device.weights import Matrices, NormWeights
from stanchion.ops import Router, Scale

INDEXED_VALUES = 1 << 26  # scores that an indexer's kernel may hold at once
LARGEST_SCORE = 1e30  # any positive penalty is valid, and must leave the scores finite


class DrawSettings(NamedTuple):
    """One entry for each row to draw from. The fields are those of stanchion.types.step."""

    target: Tensor  # int32
    inverse_temperature: Tensor  # 0 takes the best
    top_k: Tensor  # int32, at most the vocabulary's size
    top_p: Tensor
    min_p: Tensor  # above 0
    noise_key: Tensor  # int64


class Penalties(NamedTuple):
    """The history of each row to draw from. One with no history has a length of 0."""

    sent: Tensor  # the histories, in which LAST_SAMPLED stands for the row's input
    inputs: Tensor
    histories: Tensor  # int32: its origin in `sent`, its length, and its prompt's
    factors: Tensor  # the repetition, frequency and presence penalties
    tokens: int  # in all the histories


class Picks(NamedTuple):
    tokens: Tensor  # int32; NOT_FINITE or NO_TOKEN where there is none
    ranks: Tensor  # int32
    normalisers: Tensor  # a logprob is its logit less this


class Deltas(NamedTuple):
    """What adapters add to a matrix's sums, before the activation."""

    values: Tensor  # [rows, matrices or chosen, stored rows]
    slots: Tensor  # a row with NO_SLOT must keep its bits, and its values may be anything


class Kernels(Protocol):
    """What a matmul reads has the activations' type, and all else is float32.

    A result is worked out in float32, and rounded once if it is asked for in another `dtype`. Any
    tensor may have no rows. Rows that pad a batch may hold anything, NaN included. No kernel may
    wait for the device.
    """

    keeps_bits: bool  # a row's results do not depend on the other rows; checked at start-up
    # Its launches follow `Tiles.on_host`. A graph then holds only decodes, up to some length, and
    # is padded with copies of a real row. Otherwise they depend on the number of rows alone.
    reads_tiles_on_host: bool

    def tile_limits(self, group: int, key_size: int, value_size: int) -> tuple[int, int]:
        """The `height` and `partials` of the Tiling, for this many query heads to a KV head."""

    def embed(self, ids: Tensor, table: Matrices) -> Tensor: ...

    def norm(self, x: Tensor, norm: NormWeights, dtype: torch.dtype) -> Tensor: ...

    def scale(self, x: Tensor, op: Scale, weight: Tensor | None, dtype: torch.dtype) -> Tensor: ...

    def linear(
        self,
        x: Tensor,
        matrices: Matrices,
        dtype: torch.dtype,
        residual: Tensor | None = None,
        deltas: Deltas | None = None,
    ) -> Tensor:
        """[rows, matrices, inputs] to [rows, matrices, outputs]."""

    def attend(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        layer: AttentionLayer,
        batch: Batch,
        dtype: torch.dtype,
        selection: Tensor | None = None,
    ) -> Tensor:
        """Normalise, rotate, store, and attend from the cache. All are [rows, heads, size].

        A selection may hold anything while a later stage warms up, so it must be clamped.
        """

    def select(
        self,
        queries: Tensor,
        keys: Tensor,
        weights: Tensor,
        layer: KeyLayer,
        batch: Batch,
        top: int,
    ) -> Tensor:
        """As `ops.Indexer`, from [rows, heads, size]."""

    def average(self, x: Tensor, batch: Batch) -> Tensor:
        """Each row becomes the mean of its joined range."""

    def convolve(self, x: Tensor, layer: ConvolutionLayer, batch: Batch) -> Tensor: ...

    def scan(self, qkv: Tensor, gates: Tensor, layer: ScanLayer, batch: Batch) -> Tensor: ...

    def route(
        self, logits: Tensor, router: Router, bias: Tensor | None, scales: Tensor | None
    ) -> Tensor: ...

    def expert_linear(
        self,
        x: Tensor,
        routes: Tensor,
        experts: Matrices,
        dtype: torch.dtype,
        deltas: Deltas | None = None,
    ) -> Tensor:
        """[rows, 1 or chosen, inputs] to [rows, chosen, outputs].

        A negative expert may give anything. A tensor of routes is never written again, so what is
        worked out from it may be kept.
        """

    def mix(self, outputs: Tensor, routes: Tensor, residual: Tensor | None) -> Tensor:
        """The weighted sum of [rows, chosen, width], and then the residual."""

    def penalise(self, scores: Tensor, penalties: Penalties) -> Tensor:
        """New scores, by the rules of csrc/kernels/sample.cpp."""

    def pick(
        self, logits: Tensor, scores: Tensor, settings: DrawSettings, sampled: Tensor
    ) -> Picks:
        """Choose from `scores`, which hold the penalties and masks, and rank among `logits`.

        `sampled` lists the rows that have a temperature.
        """


# What an entry point names. It is given the device and the activations' type.
MakeKernels = Callable[[torch.device, torch.dtype], Kernels]
