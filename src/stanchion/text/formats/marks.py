"""The marks that set a reply's parts off, and a cursor that finds them in a stream."""

from collections.abc import Callable, Generator, Sequence
from functools import cached_property
from string import Formatter
from typing import TypeVar

import regex

from stanchion.text.grammar.lark import either, literal

T = TypeVar("T")
Match = regex.Match[str]
Pattern = regex.Pattern[str]
# A function that reads is a generator. It yields when it cannot go on without more text.
Reading = Generator[None, None, T]

# Bounded, like every part of a mark, since text that may become one is searched again and again.
SPACE = r"\s{0,64}"
FIELD_PATTERNS = {
    "name": r"""[^\s<>\[\](){}"]{1,1024}""",
    "key": r"""[^\n<>"]{1,1024}""",
    "index": "[0-9]{1,6}",
    "id": "[a-zA-Z0-9]{9}",
    "is_string": "true|false",
}
TAG = regex.compile(r"</?[^<>\s={]+>|\[/?[A-Z_]+\]")


class Mark:
    """Text as a model writes it, in one or more spellings, with fields such as {name}.

    A grammar allows exactly the spellings. A reader also takes other white space within them and
    none at their ends, or else whatever `pattern` matches.
    """

    def __init__(self, *spellings: str, pattern: str | None = None) -> None:
        self.spellings = spellings
        self.pattern = "|".join(map(_pattern, spellings)) if pattern is None else pattern

    @cached_property
    def regex(self) -> Pattern:
        return regex.compile(self.pattern, regex.DOTALL)

    @cached_property
    def unsettled(self) -> Pattern:
        """Never matches, but matches partially wherever more text could change the outcome."""
        return regex.compile(f"(?:{self.pattern})(*FAIL)", regex.DOTALL)

    @property
    def lead(self) -> str:
        """The start that gives it away: its first tag, or else all before its first field."""
        if not self.spellings:
            raise ValueError("the model's response_template does not show how to write a reply")
        fixed = next((text for text, *_ in Formatter().parse(self.spellings[0])), "")
        return tag[0] if (tag := TAG.match(fixed)) else fixed

    def write(self, **fields: object) -> str:
        return self.spellings[0].format(**fields)

    def reads(self, **fields: object) -> bool:
        """Whether these fields, once written, would be read back as they are."""
        found = self.regex.match(self.write(**fields))
        read = found.groupdict().items() if found else ()
        return bool(found) and all(value in (None, str(fields.get(key))) for key, value in read)

    def lark(self, after: str = "", **fields: str) -> str:
        """What is left after the text `after`. A field is Lark too, by default its pattern."""

        def parts(spelling: str) -> str:
            return " ".join(
                part
                for text, field, _, _ in Formatter().parse(spelling.removeprefix(verbatim(after)))
                for part in (
                    literal(text),
                    field and fields.get(field, f"/{FIELD_PATTERNS[field]}/"),
                )
                if part
            )

        return either(parts(spelling) or '""' for spelling in self.spellings)


def _pattern(spelling: str) -> str:
    core = spelling.strip()
    before, _, after = spelling.partition(core) if core else (spelling, "", "")
    inner = "".join(
        SPACE.join(map(regex.escape, regex.split(r"\s+", text)))
        + (f"(?P<{field}>{FIELD_PATTERNS[field]})" if field else "")
        for text, field, _, _ in Formatter().parse(core)
    )
    return f"(?:{regex.escape(before)})?{inner}(?:{regex.escape(after)})?".replace("(?:)?", "")


def verbatim(text: str) -> str:
    """As a spelling without fields."""
    return text.replace("{", "{{").replace("}", "}}")


NOTHING = Mark("")
NOT_BLANK = Mark(pattern=r"\S")


class Cursor:
    """A place in a growing text. No result depends on the pieces in which the text arrives."""

    def __init__(self) -> None:
        self.rest = ""
        self.is_whole = False
        self._passed: list[str] | None = None

    def peek(self, mark: Mark) -> Reading[Match | None]:
        while not self.is_whole and mark.unsettled.match(self.rest, partial=True):
            yield
        return mark.regex.match(self.rest)

    def take(self, mark: Mark) -> Reading[Match | None]:
        if found := (yield from self.peek(mark)):
            self.advance(found.end())
        return found

    def until(self, marks: Sequence[Mark], emit: Callable[[str], object]) -> Reading[Mark | None]:
        """Passes on the text before the first of the marks. None if the text ends first."""
        while True:
            text, first = self.rest, None
            settled = len(text)
            for mark in () if self.is_whole else marks:
                if partial := mark.unsettled.search(text, partial=True):
                    settled = min(settled, partial.start())
            for mark in marks if settled else ():
                if (found := mark.regex.search(text)) and found.start() < settled:
                    settled, first = found.start(), mark
            if settled:
                emit(self.advance(settled))
            if first or self.is_whole:
                return first
            yield

    def skip_blank(self) -> Reading[None]:
        yield from self.until([NOT_BLANK], len)

    def advance(self, count: int) -> str:
        passed, self.rest = self.rest[:count], self.rest[count:]
        if self._passed is not None:
            self._passed.append(passed)
        return passed

    def record(self) -> None:
        """Keep what is passed from here on, in case it is not the call that it seems."""
        self._passed = []

    def recorded(self) -> str:
        passed, self._passed = self._passed or [], None
        return "".join(passed)


def read_whole(text: str, read: Callable[[Cursor], Reading[T]]) -> T:
    cursor = Cursor()
    cursor.rest, cursor.is_whole = text, True
    try:
        next(read(cursor))
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a reader waited for text after the end")
