"""Typed access to config.json. A missing or malformed value is refused by name."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from stanchion.types.errors import StartupError

T = TypeVar("T")


class ModelConfig:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self._nulls = values.keys() - self._values.keys()

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Without a default, the key is required."""
        value = self._values.get(key, default)
        if value is None:
            raise StartupError(f"config.json lacks {key}")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise StartupError(f"config.json: {key} must be of type {kind.__name__}, got {value!r}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        return self._positive(key, self.get(key, int, default))

    def optional_size(self, key: str, default: int | None = None) -> int | None:
        """For keys in which null means none, and not the default."""
        if key in self._nulls or (key not in self and default is None):
            return None
        return self.size(key, default)

    def number(self, key: str, default: float | None = None) -> float:
        return self._positive(key, self.get(key, float, default))

    def expect(self, key: str, *supported: object) -> None:
        """Refuse a variant that is not built. The key may be absent."""
        if key in self and self._values[key] not in supported:
            raise StartupError(f"config.json: {key} = {self._values[key]!r} is not supported")

    def overlaid(self, values: Mapping[str, Any]) -> "ModelConfig":
        return ModelConfig(self._values | ModelConfig(values)._values)

    @staticmethod
    def _positive(key: str, value: T) -> T:
        if not 0 < value < math.inf:  # type: ignore[operator]
            raise StartupError(f"config.json: {key} must be positive, got {value}")
        return value
