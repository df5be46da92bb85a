"""A reply's format: the regions that it may hold, each with its opener and closer."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol

from stanchion.text.formats.marks import NOTHING, SPACE, Cursor, Mark, Reading
from stanchion.text.grammar.lark import Lark
from stanchion.text.grammar.schema import Schema

Arguments = Mapping[str, Any]


class CallSink(Protocol):
    """Where a syntax puts the call that it is reading."""

    fields: Mapping[str, str]  # of its opener
    tools: Container[str]
    schema: Schema  # of its tool, once it has begun
    is_live: bool  # a grammar vouches for it, so it is passed on as it comes

    def begin(self, name: str) -> None: ...

    def write(self, arguments: str) -> None:
        """More of its arguments, in JSON."""


class Syntax(Protocol):
    """How the text between a call's opener and closer is read, written and enforced."""

    needs_closer: ClassVar[bool]  # without it, a whole call cannot be told from a cut one

    @property
    def marks(self) -> Sequence[Mark]: ...

    def read(self, cursor: Cursor, call: CallSink) -> Reading[bool]:
        """False if the text is not a call after all."""

    def write(self, name: str, arguments: Arguments) -> str: ...

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        """Raises ValueError if the schema cannot be enforced."""


@dataclass(frozen=True, slots=True)
class Region:
    opener: Mark
    closer: Mark


@dataclass(frozen=True)
class Reasoning:
    region: Region
    is_implied: bool = False  # a reply starts inside it, with or without the opener

    @cached_property
    def leading_opener(self) -> Mark:
        return Mark(pattern=f"{SPACE}(?:{self.region.opener.pattern})")


@dataclass(frozen=True)
class CallFormat:
    opener: Mark
    syntax: Syntax
    closer: Mark = NOTHING
    separator: Mark | None = NOTHING  # None if a reply ends with its first call
    section: Region | None = None  # around all of a reply's calls
    is_bare: bool = False  # ordinary text may look the same, so prose ends the search
    ids: Mark | None = None  # the form of call ids, where the model was trained on one
    signs: tuple[str, ...] = ()  # that together betray the format in a model's files

    @property
    def first_mark(self) -> Mark:
        return self.section.opener if self.section else self.opener

    @property
    def marked(self) -> "CallFormat":
        """Without a start that is no text at all, which an answer in JSON has too."""
        if self.section is None or "" not in self.section.opener.spellings:
            return self
        opener = Mark(*filter(None, self.section.opener.spellings))
        return replace(self, section=Region(opener, self.section.closer))

    @property
    def marks(self) -> list[Mark]:
        around = [self.section.opener, self.section.closer] if self.section else []
        return [*around, self.opener, *self.syntax.marks, self.closer]

    def write(self, calls: Sequence[tuple[str, Arguments]]) -> str:
        written = (
            (self.separator or NOTHING)
            .write()
            .join(
                self.opener.write(name=name, index=index)
                + self.syntax.write(name, arguments)
                + self.closer.write()
                for index, (name, arguments) in enumerate(calls)
            )
        )
        if self.section is None:
            return written
        return self.section.opener.write() + written + self.section.closer.write()


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    calls: tuple[CallFormat, ...] = ()  # all are read; the first is the one that is written
    reasoning: Reasoning | None = None
    content: Region | None = None
    stop_tokens: tuple[str, ...] = ()  # end a reply, though the model's files may not say so
    drops_loose_text: bool = False  # otherwise text outside every region is content

    @property
    def regions(self) -> list[Region]:
        """Those that hold text."""
        thought = self.reasoning.region if self.reasoning else None
        return [region for region in (thought, self.content) if region]

    @property
    def marks(self) -> list[Mark]:
        around = [mark for region in self.regions for mark in (region.opener, region.closer)]
        return [*around, *(mark for format_ in self.calls for mark in format_.marks)]
