"""Typed access to config.json. A missing or malformed value is refused by name."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from stanchion.types.errors import StartupError

T = TypeVar("T")


class ModelConfig:
    def __init__(self, values: Mapping[str, Any], file: str = "config.json") -> None:
        self._file = file
        self._values = {key: value for key, value in values.items() if value is not None}
        self._nulls = values.keys() - self._values.keys()

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Without a default, the key is required."""
        value = self._values.get(key, default)
        if value is None:
            raise StartupError(f"{self._file} lacks {key}")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise StartupError(
                f"{self._file}: {key} must be of type {kind.__name__}, got {value!r}"
            )
        return value

    def has_entry(self, key: str, entry: str) -> bool:
        """Whether the key holds an object with that entry. It refuses nothing."""
        value = self._values.get(key)
        return isinstance(value, dict) and entry in value

    def one_or_more(self, key: str) -> list[Any]:
        return (
            self.get(key, list) if isinstance(self._values.get(key), list) else [self.get(key, str)]
        )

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
            raise StartupError(f"{self._file}: {key} = {self._values[key]!r} is not supported")

    def each_layer(self, key: str, supported: Sequence[str], default: Sequence[str]) -> list[str]:
        """A list that names one kind for each layer. The default tells how many there are."""
        kinds = self.get(key, list, list(default))[: len(default)]
        for index in range(len(default)):
            if index >= len(kinds) or kinds[index] not in supported:
                raise StartupError(f"{self._file}: {key} has no supported type for layer {index}")
        return kinds

    def with_defaults(self, defaults: Mapping[str, Any]) -> "ModelConfig":
        return ModelConfig({**defaults, **dict.fromkeys(self._nulls), **self._values})

    def renamed(self, names: Mapping[str, str]) -> "ModelConfig":
        """A key that is present stands for its new name."""
        return self.overlaid({new: self._values.get(old) for old, new in names.items()})

    def overlaid(self, values: Mapping[str, Any]) -> "ModelConfig":
        given = ModelConfig(values)._values
        return ModelConfig(dict.fromkeys(self._nulls) | self._values | given)

    def _positive(self, key: str, value: T) -> T:
        if not 0 < value < math.inf:  # type: ignore[operator]
            raise StartupError(f"{self._file}: {key} must be positive, got {value}")
        return value
