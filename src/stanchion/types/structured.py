"""The shape that a reply's text must have, under vLLM's names."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from stanchion.types import checks
from stanchion.types.errors import InvalidRequestError

FIELD = "structured_outputs"


@dataclass(kw_only=True, slots=True)
class StructuredOutputsParams:
    """Set exactly one field. docs/agents.md describes each."""

    json: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None

    def __post_init__(self) -> None:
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
        for key, value in given.items():
            if key not in KINDS and value not in (None, False):
                raise InvalidRequestError(f"{FIELD}.{key!s:.100} is not supported", FIELD)
        return cls(**{kind: given.get(kind) for kind in KINDS})


KINDS = tuple(field.name for field in dataclasses.fields(StructuredOutputsParams))


def _schema(given: object) -> Mapping[str, Any]:
    try:
        schema = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, Mapping):
        raise checks.refuse(FIELD, "a JSON schema, as an object or its text", given)
    return schema
