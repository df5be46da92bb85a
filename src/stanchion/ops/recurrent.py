"""Recurrent layers: the short convolution, the gated delta rule and Mamba-2.

Their state is never updated in place. It lies in write-once pages, like keys and values, so a
repeated step or a rejected draft needs no rollback. A span's table may lack the pages in its
middle; the results are the same bits with or without them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stanchion.ops.linear import Activation
from stanchion.ops.rows import Vector
from stanchion.ops.trace import Cache, Op, Weight

# It sets where sums are rounded, so it is part of the arithmetic and no flag may change it.
RECURRENT_PAGE_SIZE = 16


@dataclass(frozen=True, slots=True)
class Convolve(Op):
    """A causal convolution of each column on its own, with zeros before the start: (x).

    A page holds its rows of x. The bias comes before the activation.
    """

    name: str
    taps: Vector  # [columns, 1, kernel]; the last tap meets the row itself
    bias: Vector | None = None
    activation: Activation | None = None

    @property
    def kernel(self) -> int:
        return self.taps.shape[-1]

    @property
    def channels(self) -> int:
        return self.taps.size // self.kernel

    def output_width(self, inputs: Sequence[int]) -> int:
        assert inputs == [self.channels]
        return self.channels

    @property
    def weights(self) -> Sequence[Weight | None]:
        return self.taps, self.bias

    @property
    def cache(self) -> Cache:
        return Cache(self.name, self.channels, reach=self.kernel - 1, is_recurrent=True)


@dataclass(frozen=True, slots=True)
class Scan(Op):
    """Linear attention with a decaying state S of [key size, value size] in each head.

    It takes (qkv, gates). qkv has `key_heads` queries, as many keys, and `heads` values; head h
    uses query and key h // (heads / key_heads). The gates are an `a` for each head and then, under
    the delta rule, a `b` for each. For each row, with step = softplus(a + step_bias):

        S <- exp(-exp(log_rate) * step) * S
        delta:  u = sigmoid(b) * (v - S'k)       mamba2:  u = step * v
        S <- S + k u'
        output = S'q, plus skip * v

    The delta rule first divides q and k by sqrt(their sum of squares + 1e-6), and q by
    sqrt(key_size) too.

    A page holds S as it was before the page's first row, and then each row's k, u and decay.
    """

    name: str
    rule: Literal["delta", "mamba2"]
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    log_rate: Vector  # these three have one value for each head
    step_bias: Vector
    skip: Vector | None = None

    @property
    def gates(self) -> int:
        """For each head."""
        return 2 if self.rule == "delta" else 1

    def output_width(self, inputs: Sequence[int]) -> int:
        values = self.heads * self.value_size
        assert inputs == [2 * self.key_heads * self.key_size + values, self.gates * self.heads]
        return values

    @property
    def weights(self) -> Sequence[Weight | None]:
        return self.log_rate, self.step_bias, self.skip

    @property
    def cache(self) -> Cache:
        row = self.key_heads * self.key_size + self.heads * (self.value_size + 1)
        state = self.heads * self.key_size * self.value_size
        return Cache(self.name, row, reach=1, is_recurrent=True, header_values=state)

    @property
    def flops(self) -> int:
        return 2 * (1 + self.gates) * self.cache.header_values
