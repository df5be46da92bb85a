"""What one request's reply may hold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stanchion.text.formats.regions import ReplyFormat
from stanchion.text.grammar.schema import Schema

# Where a prompt leaves off: inside a region, or outside them all.
Start = Literal["before reasoning", "reasoning", "after reasoning", "content"]


class Tool(NamedTuple):
    parameters: Schema
    is_strict: bool = False


@dataclass(frozen=True, slots=True)
class Calls:
    tools: Mapping[str, Tool]
    is_required: bool = False
    is_parallel: bool = True
    is_enforced: bool = False  # optional calls follow a grammar, and strict ones their schema
    may_answer: bool = False  # in a response format, and not call

    @property
    def has_grammar(self) -> bool:
        return self.is_required or self.is_enforced


@dataclass(frozen=True, slots=True)
class ReplyPlan:
    format: ReplyFormat = ReplyFormat()  # noqa: RUF009 (it is frozen)
    start: Start = "content"
    is_new_turn: bool = False  # the reply is a text of its own, and continues nothing
    calls: Calls | None = None
    thinking_budget: int | None = None

    @property
    def has_marks(self) -> bool:
        return bool(self.calls or self.format.regions)


PLAIN = ReplyPlan()
