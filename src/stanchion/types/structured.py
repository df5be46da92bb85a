"""The shape that a reply's text must have, under vLLM's names."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from stanchion.types import checks
from stanchion.types.errors import InvalidRequestError

FIELD = "structured_outputs"
KINDS = ("json", "regex", "choice", "grammar", "json_object")
CONFIG = "structured_outputs_config"
ENGINE_KEYS = ("backend", "disable_fallback")  # without effect, since llguidance runs every grammar


@dataclass(frozen=True, slots=True)
class JsonStyle:
    """Rules out some of what a schema allows. A request can only add to the server's."""

    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self:
        """From --structured-outputs-config."""
        for key, value in config.items():
            if key not in (*STYLE_KEYS, *ENGINE_KEYS) and value not in (None, False, ""):
                advice = "; use --reasoning-parser" if key == "reasoning_parser" else ""
                raise InvalidRequestError(f"{CONFIG}.{key!s:.100} is not supported{advice}")
        return cls(**{key: _switch(CONFIG, key, config.get(key)) for key in STYLE_KEYS})

    def with_request(self, shape: "StructuredOutputsParams | None") -> Self:
        asked = {key: True for key in STYLE_KEYS if shape and getattr(shape, key)}
        return dataclasses.replace(self, **asked)


STYLE_KEYS = tuple(field.name for field in dataclasses.fields(JsonStyle))


@dataclass(kw_only=True, slots=True)
class StructuredOutputsParams:
    """Set exactly one of the first five fields. docs/agents.md describes each."""

    json: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False

    def __post_init__(self) -> None:
        for key in STYLE_KEYS:
            setattr(self, key, _switch(FIELD, key, getattr(self, key)))
        self.json_object = self.json_object or None
        if sum(getattr(self, kind) is not None for kind in KINDS) != 1:
            raise InvalidRequestError(f"{FIELD} needs exactly one of {', '.join(KINDS)}", FIELD)
        if self.json is not None:
            self.json = _schema(self.json)
        if self.choice is not None:
            self.choice = [checks.text(FIELD, text) for text in checks.items(FIELD, self.choice)]
            if not self.choice:
                raise checks.refuse(FIELD, "a choice of at least one string", [])
        for text in (self.regex, self.grammar):
            if text is not None:
                checks.text(FIELD, text)

    @classmethod
    def checked(cls, given: object) -> Self:
        """A copy of an instance, or of a mapping with the same keys."""
        if isinstance(given, cls):
            return dataclasses.replace(given)
        if not isinstance(given, Mapping):
            raise checks.refuse(FIELD, "an object", given)
        known = (*KINDS, *STYLE_KEYS)
        for key, value in given.items():
            if key not in known and value not in (None, False):
                raise InvalidRequestError(f"{FIELD}.{key!s:.100} is not supported", FIELD)
        return cls(**{key: given[key] for key in known if key in given})


def _switch(field: str, key: str, value: object) -> bool:
    if value not in (None, False, True):
        raise checks.refuse(field, f"given true or false for {key}", value)
    return bool(value)


def _schema(given: object) -> Mapping[str, Any]:
    try:
        schema = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, Mapping):
        raise checks.refuse(FIELD, "a JSON schema, as an object or its text", given)
    return schema
