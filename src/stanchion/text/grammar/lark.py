"""Builds a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stanchion.types import limits

ANY_TEXT = "/(?s:.*)/"
# The lexer sees at once that nothing is outside this. For ANY_TEXT, it must try every length.
ANY_BYTES = r"(~/[^\s\S]/)"
# Room to indent, but none to run on.
INDENTED = {"whitespace_pattern": r"\x20|\x0A\x20{0,20}"}
# As chat templates write calls.
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class TooLargeError(Exception):
    """The grammar has outgrown its limit."""


class Effort:
    """Bounds the writing of one grammar, in characters handled. A few references, or keys that
    share a value, can make a small schema expand without end.
    """

    def __init__(self) -> None:
        self._left = 16 * limits.MAX_GRAMMAR_BYTES

    def spend(self, characters: int) -> None:
        self._left -= characters
        if self._left < 0:
            raise TooLargeError


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(options: Iterable[str]) -> str:
    return "(" + " | ".join(dict.fromkeys(options)) + ")"


def without(text: str, forbidden: str) -> str:
    """For a terminal: the matches of `text` that do not contain `forbidden`."""
    return f"(({text}) & ~({ANY_BYTES} {literal(forbidden)} {ANY_BYTES}))"


def schema_text(schema: Mapping[str, Any], spacing: Mapping[str, object]) -> str:
    return json.dumps({**schema, "x-guidance": spacing}, ensure_ascii=False, allow_nan=False)


class Lark:
    """Each method defines something, once, and returns its name.

    The lexer is greedy and never steps back. Text that must be told from other text by more than
    its next character therefore belongs in one terminal.
    """

    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._lines: list[str] = []
        self.effort = Effort()

    def rule(self, body: str) -> str:
        return self.recursive(body, lambda: body)

    def recursive(self, key: object, build: Callable[[], str]) -> str:
        """A rule whose body may ask for the same key again."""
        return self._define(key, "rule", "", build)

    def terminal(self, body: str) -> str:
        return self._define(("terminal", body), "TEXT", "", lambda: body)

    def shortest(self, body: str) -> str:
        """A terminal that ends at its first match."""
        return self._define(("lazy", body), "rule", "[lazy]", lambda: body)

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(f"%json {schema_text(schema, ONE_LINE)}")

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _define(self, key: object, stem: str, options: str, build: Callable[[], str]) -> str:
        self.effort.spend(len(str(key)))
        if key not in self._names:
            name = self._names[key] = f"{stem}_{len(self._names)}"
            self._lines.append(f"{name}{options}: {build()}")
        return self._names[key]
