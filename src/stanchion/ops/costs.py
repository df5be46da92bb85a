"""What a list of calls reads, keeps and costs."""

import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

from stanchion.ops.attention import LatentAttention
from stanchion.ops.experts import Routed
from stanchion.ops.linear import Linear
from stanchion.ops.recurrent import RECURRENT_PAGE_SIZE
from stanchion.ops.rows import Norm, Vector
from stanchion.ops.trace import Cache, Call, Weight
from stanchion.types.cache import VALUE_BYTES, CacheGroup

W = TypeVar("W", bound=Weight)

RECURRENT_VALUE_BYTES = 4


def weights(calls: Iterable[Call], kind: type[W]) -> list[W]:
    """Each of this kind once, in the order of first use."""
    found = (weight for call in calls for weight in call.op.weights if isinstance(weight, kind))
    return list(dict.fromkeys(found))


def stacks(calls: Iterable[Call]) -> list[tuple[Linear, ...]]:
    """The matrices of each matmul: a single one, a layer's experts, or one for each head."""
    found: list[tuple[Linear, ...]] = []
    for call in calls:
        match call.op:
            case Linear() as linear:
                found.append((linear,))
            case Routed(experts=experts):
                found.append(experts)
            case LatentAttention(head_linears=by_head):
                found += by_head
    return list(dict.fromkeys(found))


def tensor_shapes(calls: Sequence[Call]) -> dict[str, tuple[int, ...]]:
    """The name and shape of each tensor that they read, in a checkpoint that is not quantised."""
    shapes = {vector.name: vector.shape for vector in weights(calls, Vector)}
    for norm in weights(calls, Norm):
        for suffix in ("weight", "bias")[: 1 + norm.bias] if norm.name else ():
            shapes[f"{norm.name}.{suffix}"] = (norm.width,)
    for linear in weights(calls, Linear):
        for part in linear.parts:
            shape = part.outputs, linear.inputs
            shapes[f"{part.name}.weight"] = shape[::-1] if part.transposed else shape
            if linear.bias:
                shapes[f"{part.name}.bias"] = (part.outputs,)
    return shapes


def parameters(calls: Sequence[Call]) -> int:
    return sum(map(math.prod, tensor_shapes(calls).values()))


def flops(calls: Iterable[Call], context: int) -> int:
    """For one row, this many tokens in."""
    return sum(call.op.flops + call.op.attention_flops(context) for call in calls)


def caches(calls: Iterable[Call]) -> list[Cache]:
    return list(dict.fromkeys(cache for call in calls if (cache := call.op.cache)))


def cache_groups(
    model: Sequence[Call], held: Sequence[Call], block_size: int, cache_type: str
) -> tuple[CacheGroup, ...]:
    """The whole model's groups, with the bytes that the `held` calls keep in a page of each.

    The one that reaches farthest comes first.
    """

    def group(reach: int | None, is_recurrent: bool) -> CacheGroup:
        rows = RECURRENT_PAGE_SIZE if is_recurrent else block_size
        members = (c for c in caches(held) if (c.reach, c.is_recurrent) == (reach, is_recurrent))
        size = sum(_page_bytes(cache, rows, cache_type) for cache in members)
        return CacheGroup(rows, size, reach, is_recurrent)

    kinds = {(cache.reach, cache.is_recurrent) for cache in caches(model)}
    groups = (group(*kind) for kind in kinds)
    return tuple(
        sorted(groups, key=lambda g: (g.is_recurrent, -math.inf if g.reach is None else -g.reach))
    )


def _page_bytes(cache: Cache, rows: int, cache_type: str) -> int:
    row_values = cache.row_values
    if cache_type == "int16" and cache.int16_extra:
        rows, row_values = rows + rows % 2, row_values + cache.int16_extra  # rows lie in pairs
    size = RECURRENT_VALUE_BYTES if cache.is_recurrent else VALUE_BYTES[cache_type]
    return (cache.header_values + rows * row_values) * size
