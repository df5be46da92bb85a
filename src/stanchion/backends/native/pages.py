"""Each named cache's memory, and the tables by position that attention reads with it."""

import functools
import math
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stanchion.backends.native.memory import Arena
from stanchion.backends.rotations import rotated_positions, rotation_table, score_scales
from stanchion.ops import RECURRENT_PAGE_SIZE, Cache, DualChunk, Rope, ScoreScale
from stanchion.types.cache import CacheShape


class Pages:
    """In place of int16, latents and an indexer's keys are held as `float_type`."""

    def __init__(
        self, kernels: ModuleType, shape: CacheShape, cache_type: str, float_type: str = "float16"
    ) -> None:
        self._kernels, self._shape, self._type = kernels, shape, cache_type
        self._plain_type = float_type if cache_type == "int16" else cache_type
        self._arena = Arena()
        self._memory: dict[str, NDArray[np.uint8]] = {}
        self._by_group: list[list[NDArray[np.uint8]]] = [[] for _ in shape.groups]  # [pages, bytes]
        self._rotations = functools.cache(rotation_table)
        self._scales = functools.cache(score_scales)

    @property
    def memory(self) -> list[NDArray[np.uint8]]:
        return list(self._memory.values())

    def read(self, group: int, page: int) -> bytes:
        return b"".join(cache[page].data for cache in self._by_group[group])

    def write(self, group: int, page: int, contents: bytes) -> None:
        parts = [cache[page] for cache in self._by_group[group]]
        if len(contents) != (size := sum(map(len, parts))):
            raise ValueError(f"a page of group {group} has {size} bytes, not {len(contents)}")
        rest = np.frombuffer(contents, np.uint8)
        for part in parts:
            part[:], rest = rest[: len(part)], rest[len(part) :]

    def touch(self, group: int, pages: range) -> None:
        for cache in self._by_group[group]:
            self._arena.touch(cache[pages.start : pages.stop])

    def of_keys(
        self, cache: Cache, heads: int, key_size: int, value_size: int, values_in_keys: bool = False
    ) -> Any:
        layout = heads, key_size, value_size, values_in_keys
        kind = self._kernels.CacheType[self._type if cache.int16_extra else self._plain_type]
        return self._place(cache, self._kernels.Cache(kind, self._paging(cache), *layout))

    def recurrent(self, cache: Cache) -> Any:
        floats = cache.header_values + RECURRENT_PAGE_SIZE * cache.row_values
        return self._place(cache, self._kernels.RecurrentCache(self._paging(cache), floats))

    def positions(
        self,
        rope: Rope,
        scale: ScoreScale,
        window: int | None = None,
        dual_chunk: DualChunk | None = None,
    ) -> Any:
        length = self._shape.max_length
        return self._kernels.Positions(
            self._rotations(rope, rotated_positions(dual_chunk, length)),
            self._scales(scale, dual_chunk, length),
            rope.interleaved,
            window or length,
            dual_chunk.length if dual_chunk else length,
            np.array(rope.axes, np.int32),
        )

    def _paging(self, cache: Cache) -> Any:
        index = self._shape.group_index(cache.reach, cache.is_recurrent)
        return self._kernels.Paging(index, self._shape.pages[index], self._shape.groups[index])

    def _place(self, cache: Cache, layout: Any) -> Any:
        if cache.name not in self._memory:
            self._memory[cache.name] = memory = self._arena.take(layout.bytes)
            index = self._shape.group_index(cache.reach, cache.is_recurrent)
            shape = self._shape.pages[index], layout.page_bytes
            self._by_group[index].append(memory[: math.prod(shape)].reshape(shape))
        layout.place(self._memory[cache.name])
        return layout
