"""Calls in JSON: the arguments alone, or an object that also holds the name."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import msgspec

from stanchion.text.formats.marks import Cursor, Mark, Reading
from stanchion.text.formats.regions import Arguments, CallSink
from stanchion.text.grammar.lark import Lark, literal
from stanchion.text.grammar.schema import Schema

OBJECT_START = Mark(pattern=r"\{")
STRUCTURE = Mark(pattern='["{}]')
STRING_END = Mark(pattern=r'"|\\.')
CALL_HEAD = Mark(pattern=r'\{"name": (?P<name>"(?:[^"\\\x00-\x1f]|\\["\\]){1,1024}"), "\w{1,16}": ')
CALL_ID = Mark(', "id": "{id}"')


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaped(text: str) -> str:
    """As part of a JSON string."""
    return to_json(text)[1:-1]


def read_object(cursor: Cursor, emit: Callable[[str], object], depth: int = 0) -> Reading[bool]:
    """Follows strings and braces to the object's end, and checks nothing else."""
    if not depth and not (yield from cursor.peek(OBJECT_START)):
        return False
    mark = STRUCTURE
    while (yield from cursor.until([mark], emit)):
        emit(sign := cursor.advance(2 if cursor.rest[0] == "\\" else 1))
        if sign == '"':
            mark = STRING_END if mark is STRUCTURE else STRUCTURE
        depth += (sign == "{") - (sign == "}")
        if not depth:
            return True
    return False


class JsonArguments:
    """{"city": "Oslo"}, after an opener that names the tool."""

    needs_closer: ClassVar[bool] = False
    marks = ()

    def read(self, cursor: Cursor, call: CallSink) -> Reading[bool]:
        call.begin(call.fields["name"])
        yield from cursor.skip_blank()
        return (yield from read_object(cursor, call.write))

    def write(self, name: str, arguments: Arguments) -> str:
        return to_json(arguments)

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        return lark.json(schema)


class WrittenCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


@dataclass(frozen=True, slots=True)
class JsonCall:
    """{"name": "f", "arguments": {"city": "Oslo"}}"""

    key: str = "arguments"
    needs_arguments: bool = False  # or any object with a name would pass for a call
    may_have_id: bool = False

    needs_closer: ClassVar[bool] = False
    marks: ClassVar[tuple[Mark, ...]] = ()

    def read(self, cursor: Cursor, call: CallSink) -> Reading[bool]:
        yield from cursor.skip_blank()
        head = (yield from cursor.peek(CALL_HEAD)) if call.is_live else None
        if head and (name := json.loads(head["name"])) in call.tools:
            cursor.advance(head.end())
            call.begin(name)
            has_arguments = yield from read_object(cursor, call.write)
            return has_arguments and (yield from read_object(cursor, len, depth=1))
        parts: list[str] = []
        return (yield from read_object(cursor, parts.append)) and self._parse("".join(parts), call)

    def _parse(self, text: str, call: CallSink) -> bool:
        try:
            written = msgspec.json.decode(text, type=WrittenCall)
            arguments = (bytes(written.arguments) or bytes(written.parameters)).decode()
            if arguments.startswith('"'):  # some models write them as a string
                arguments = msgspec.json.decode(arguments, type=str)
        except (msgspec.MsgspecError, RecursionError):
            return False
        if self.needs_arguments and not arguments:
            return False
        call.begin(written.name)
        call.write(arguments or "{}")
        return True

    def write(self, name: str, arguments: Arguments) -> str:
        return to_json({"name": name, self.key: arguments})

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        head = literal(f'{{"name": {to_json(name)}, "{self.key}": ')
        tail = f"{CALL_ID.lark()}?" if self.may_have_id else ""
        return f'{head} {lark.json(schema)} {tail} "}}"'
