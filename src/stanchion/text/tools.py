"""How models write tool calls, and a reader that finds them in a stream of text."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from stanchion.text.detokenizer import partial_match
from stanchion.text.pieces import Piece, merged


@dataclass(frozen=True, slots=True)
class ToolFormat:
    """A call is {"name": ..., arguments_key: {...}}, between an opener and a closer."""

    opener: str
    closer: str
    arguments_key: str
    is_bare: bool  # both marks are optional, so only the start of a reply can be a call
    template_signs: tuple[str, ...]


FORMATS = {
    "hermes": ToolFormat(
        "<tool_call>", "</tool_call>", "arguments", False, ("<tool_call>", '"arguments"')
    ),
    "llama3_json": ToolFormat(
        "<|python_tag|>", ";", "parameters", True, ("<|start_header_id|>", '"parameters"')
    ),
}


def format_of(templates: Iterable[str]) -> ToolFormat | None:
    """The format that a model's chat templates teach it."""
    source = "".join(templates).replace('\\"', '"')
    fitting = (f for f in FORMATS.values() if all(sign in source for sign in f.template_signs))
    return next(fitting, None)


@dataclass(frozen=True, slots=True)
class Calls:
    """The calls that a reply may hold."""

    format: ToolFormat
    schemas: Mapping[str, Mapping[str, Any]]  # by tool; empty unless a grammar enforces them
    is_required: bool = False
    is_parallel: bool = True


class WrittenCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


CALL_HEAD = re.compile(r'[^{]*\{"name": (".*"), "\w+": \{')


class CallReader:
    """Reads a character at a time, so where the tokens split cannot matter.

    A call that a grammar enforces is passed on as it is written. Any other is held until it is
    whole, since a stream cannot take back a call that turns out to be broken.
    """

    def __init__(self, calls: Calls) -> None:
        self._calls, self._format = calls, calls.format
        self._read: Callable[[str], None] = self._read_text
        self._pieces: list[Piece] = []
        self._count = 0
        self._in_prose = False  # since the last call
        self._blank: list[str] = []  # shown only if prose follows
        self._mark = ""  # text that may yet become an opener or a closer
        self._written: list[str] = []  # of a call that has not been announced
        self._depth, self._in_string, self._escaped = 0, False, False

    def feed(self, text: str) -> list[Piece]:
        for char in text:
            self._read(char)
        pieces, self._pieces = self._pieces, []
        return merged(pieces)

    def flush(self) -> list[Piece]:
        if not (self._follows_call and self._format.closer.startswith(self._mark)):
            self._prose(self._mark)
        self._give_up()
        if not self._count:
            self._pieces.append(Piece("content", "".join(self._blank)))
        return self.feed("")

    @property
    def _follows_call(self) -> bool:
        return self._count > 0 and not self._in_prose

    def _prose(self, text: str) -> None:
        if self._in_prose or text.strip():
            self._pieces.append(Piece("content", "".join(self._blank) + text))
            self._in_prose, self._blank = True, []
        else:
            self._blank.append(text)

    def _read_text(self, char: str) -> None:
        text, self._mark = self._mark + char, ""
        opener, closer = self._format.opener, self._format.closer
        if self._format.is_bare and self._in_prose:
            self._prose(text)
        elif self._format.is_bare and text == "{":
            self._read_opening(char)
        elif text == opener:
            self._written, self._read = [text], self._read_opening
        elif self._follows_call and text == closer:
            self._blank = []
        elif self._follows_call and closer.startswith(text):
            self._mark = text
        else:
            certain = partial_match(text, opener)
            self._prose(text[:certain])
            self._mark = text[certain:]

    def _read_opening(self, char: str) -> None:
        if char == "{":
            self._depth, self._read = 1, self._read_call
        elif not char.isspace():
            self._give_up()
            return self._read(char)
        return self._written.append(char)

    def _read_call(self, char: str) -> None:
        self._written.append(char)
        if not self._nests(char):
            return
        if self._depth == 0:
            self._take_whole("".join(self._written))
        elif self._calls.schemas and (char, self._depth) == ("{", 2):
            head = CALL_HEAD.fullmatch("".join(self._written))
            name = _string(head[1]) if head else None
            if name in self._calls.schemas:
                self._announce(str(name), char)
                self._read = self._read_arguments

    def _read_arguments(self, char: str) -> None:
        if self._depth > 1:
            self._add_to_call(Piece("arguments", char))
        if self._nests(char) and self._depth == 0:
            self._read = self._read_text

    def _nests(self, char: str) -> bool:
        """Follow JSON's strings and braces. True if the depth changed."""
        if self._escaped:
            self._escaped = False
        elif char == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = char == "\\"
        elif char in "{}":
            self._depth += 1 if char == "{" else -1
            return True
        return False

    def _take_whole(self, written: str) -> None:
        if call := _parse(written[written.index("{") :], needs_arguments=self._format.is_bare):
            self._announce(*call)
        self._give_up()

    def _announce(self, name: str, arguments: str) -> None:
        self._count += 1
        self._in_prose, self._blank, self._written = False, [], []
        self._add_to_call(Piece("call", name), Piece("arguments", arguments))

    def _add_to_call(self, *pieces: Piece) -> None:
        if self._calls.is_parallel or self._count == 1:
            self._pieces += pieces

    def _give_up(self) -> None:
        """What looked like a call is prose."""
        self._prose("".join(self._written))
        self._written, self._read = [], self._read_text


def _string(literal: str) -> str | None:
    try:
        return msgspec.json.decode(literal, type=str)
    except msgspec.MsgspecError:
        return None


def _parse(written: str, needs_arguments: bool) -> tuple[str, str] | None:
    """A call's name, and its arguments as they were written."""
    try:
        call = msgspec.json.decode(written, type=WrittenCall)
        arguments = (bytes(call.arguments) or bytes(call.parameters)).decode()
        if not arguments and not needs_arguments:
            arguments = "{}"
        arguments = _string(arguments) or arguments  # some models write them as a string
        is_sound = call.name and isinstance(json.loads(arguments), dict)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return None
    return (call.name, arguments) if is_sound else None
