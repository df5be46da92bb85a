"""Attention: grouped, latent (MLA), and the indexer that makes the latter sparse.

Each op stores its rows' keys and values first, and then reads only the cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from stanchion.ops.linear import Linear
from stanchion.ops.ranges import consecutive
from stanchion.ops.rows import Norm, Vector
from stanchion.ops.trace import Cache, Op, Weight


@dataclass(frozen=True, slots=True)
class Rope:
    """Rotary embedding: turns pair t by position * frequencies[t].

    Pair t is dimensions t and t + len(frequencies), or 2t and 2t + 1 if interleaved.
    With `axes`, pair t is turned by the row's coordinate on axes[t], and not by its position.
    """

    frequencies: tuple[float, ...]
    magnitude: float = 1.0
    interleaved: bool = False
    axes: tuple[int, ...] = ()

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)


NO_ROPE = Rope(())


@dataclass(frozen=True, slots=True)
class DualChunk:
    """Keys are rotated at position % length. With r the same for a query, it is rotated at r for
    keys in its own chunk, at min(r + length, farthest) for those in the chunk before, and at
    min(2 * length - 1, farthest) for the rest.
    """

    length: int
    farthest: int
    trained: int  # past this many tokens, scores are sharpened; 0 never does


@dataclass(frozen=True, slots=True)
class ScoreScale:
    """Scores are multiplied by `factor`, and by 1 + growth * ln(1 + position // period)."""

    factor: float
    growth: float = 0.0
    period: int = 1


@dataclass(frozen=True, slots=True)
class Attention(Op):
    """(qkv): every query head, then every key head, then every value head.

    One that does not store takes (queries) alone, and reads the cache of an earlier op of the same
    name. A head is normalised, and then its first `rope.width` dimensions are rotated.
    """

    name: str  # of its cache
    heads: int
    kv_heads: int
    head_size: int
    scale: ScoreScale
    rope: Rope
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    window: int | None = None  # keys that a query sees, its own included
    dual_chunk: DualChunk | None = None
    sinks: Vector | None = None  # for each head, a score that joins the softmax with no value
    stores: bool = True
    joins: bool = False  # a row in a joined range also sees the later rows of that range

    def output_width(self, inputs: Sequence[int]) -> int:
        assert inputs == [(self.heads + 2 * self.kv_heads * self.stores) * self.head_size]
        return self.heads * self.head_size

    @property
    def weights(self) -> Sequence[Weight | None]:
        return self.query_norm, self.key_norm, self.value_norm, self.sinks

    @property
    def cache(self) -> Cache:
        # At least one: a row that runs ahead finds its token by the slot of the row before it.
        reach = None if self.window is None else max(1, self.window - 1)
        extra = self.kv_heads * (2 + self.head_size % 2)
        return Cache(self.name, 2 * self.kv_heads * self.head_size, reach, int16_extra=extra)

    def attention_flops(self, context: int) -> int:
        return 4 * self.heads * self.head_size * min(context, self.window or context)


@dataclass(frozen=True, slots=True)
class LatentAttention(Op):
    """Every head's keys and values are linear in one cached latent, so only that is attended.

    It takes (queries, latent, selection=None). Each query head, and the latent, ends with the part
    to rotate. With an Indexer's selection, a row sees only the positions that it lists.
    """

    name: str
    heads: int
    plain_size: int  # of a query head's part that is not rotated
    value_size: int
    scale: ScoreScale
    rope: Rope
    latent_norm: Norm
    expand: Linear  # for each head: plain_size rows that give its key, then value_size rows

    @property
    def latent_size(self) -> int:
        return self.latent_norm.width

    @property
    def head_linears(self) -> tuple[tuple[Linear, ...], tuple[Linear, ...]]:
        """From each head's query to the latent, and from the latent to each head's value."""
        return _by_head(self.expand, self.heads, self.plain_size, self.value_size)

    def output_width(self, inputs: Sequence[int]) -> int:
        queries = self.heads * (self.plain_size + self.rope.width)
        assert inputs[:2] == [queries, self.cache.row_values]
        return self.heads * self.value_size

    @property
    def weights(self) -> Sequence[Weight]:
        return self.latent_norm, self.expand

    @property
    def cache(self) -> Cache:
        return Cache(self.name, self.latent_size + self.rope.width)

    @property
    def flops(self) -> int:
        return self.expand.flops

    def attention_flops(self, context: int) -> int:
        return 2 * self.heads * (self.cache.row_values + self.latent_size) * context


@cache  # a large model has thousands, and each adapter that is loaded asks for them
def _by_head(
    expand: Linear, heads: int, plain_size: int, value_size: int
) -> tuple[tuple[Linear, ...], tuple[Linear, ...]]:
    shares = tuple(map(expand.narrowed, consecutive(*[plain_size, value_size] * heads)))
    return tuple(key.transpose() for key in shares[::2]), shares[1::2]


@dataclass(frozen=True, slots=True)
class Indexer(Op):
    """Picks the `top` positions for a row to attend to: (queries, key, head weights).

    The key is normalised, and the first `rope.width` dimensions of it and of each query head are
    rotated. Position j scores the sum over heads of weight * max(query . key j, 0). Ties go to the
    lower position. The output lists the best positions up to the row's own in ascending order, as
    floats, and then -1 for each that a short context lacks.
    """

    name: str
    heads: int
    head_size: int
    top: int
    rope: Rope
    key_norm: Norm

    def output_width(self, inputs: Sequence[int]) -> int:
        assert inputs == [self.heads * self.head_size, self.head_size, self.heads]
        return self.top

    @property
    def weights(self) -> Sequence[Weight]:
        return (self.key_norm,)

    @property
    def cache(self) -> Cache:
        return Cache(self.name, self.head_size)

    def attention_flops(self, context: int) -> int:
        return 2 * self.heads * self.head_size * context
