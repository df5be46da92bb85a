"""Calls whose values are the literals of a language other than JSON: Python's, or Gemma's."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import regex

from stanchion.text.formats.marks import SPACE, Cursor, Mark, Reading
from stanchion.text.formats.regions import Arguments, CallSink
from stanchion.text.formats.syntaxes.json_text import escaped, to_json
from stanchion.text.grammar import values
from stanchion.text.grammar.lark import Lark, either, literal
from stanchion.text.grammar.schema import Schema, cases, standalone, string_patterns

WORD = r"""[^\s=:,(){}\[\]'"<]{1,1024}"""
KEY = rf"{WORD}(?: {WORD}){{0,63}}"  # templates quote none, even one with spaces
TOKEN = Mark(pattern=rf"(?P<key>{KEY}){SPACE}[=:]|(?P<word>{WORD})|(?P<sign>[\[\]{{}},:=])")
CONSTANTS = {"True": "true", "False": "false", "None": "null"}
ESCAPE = r"\\(?:U000[0-9a-fA-F]{5}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)"
QUOTED_ENDS = {quote: Mark(pattern=f"{quote}|{ESCAPE}") for quote in "'\""}
QUOTE = Mark(pattern="['\"]")
APOSTROPHE = literal("'")
SINGLE_QUOTED = r"""/([^'\\]|\\['"\\nrt])*/"""


@dataclass(frozen=True)
class Literals:
    """The members of the arguments. The call's opener and closer hold their brackets.

    JSON is read too, and is what the grammar asks for where only llguidance knows a keyword.
    """

    assign: str  # after an argument's name
    comma: str
    raw_quotes: tuple[str, str] | None = None  # around text without escapes; keys are then bare
    is_sorted: bool = False

    needs_closer: ClassVar[bool] = True

    @cached_property
    def marks(self) -> tuple[Mark, ...]:
        return tuple(Mark(pattern=regex.escape(quote)) for quote in self.raw_quotes or ())

    def read(self, cursor: Cursor, call: CallSink) -> Reading[bool]:
        call.begin(call.fields["name"])
        return (yield from self.translate(cursor, call.write))

    def translate(self, cursor: Cursor, emit: Callable[[str], object]) -> Reading[bool]:
        """Into a JSON object, word by word. Only the brackets are checked."""
        emit("{")
        depth, comma = 0, ""
        while True:
            yield from cursor.skip_blank()
            token = yield from cursor.peek(TOKEN)
            if not depth and cursor.rest[:1] in (")", "}"):
                emit("}")
                return True
            sign = token["sign"] if token else None
            if sign not in ("]", "}"):  # Python allows a comma before these
                emit(comma)
            comma = ", " if sign == "," else ""
            if token is None:
                if not (yield from self._read_string(cursor, emit)):
                    return False
                continue
            cursor.advance(token.end())
            depth += (sign in ("[", "{")) - (sign in ("]", "}"))
            if token["key"]:
                emit(f"{to_json(token['key'])}: ")
            elif token["word"]:
                emit(CONSTANTS.get(token["word"], token["word"]))
            elif sign != ",":
                emit(": " if sign in (":", "=") else token["sign"])

    def _read_string(self, cursor: Cursor, emit: Callable[[str], object]) -> Reading[bool]:
        if self.marks and (yield from cursor.take(self.marks[0])):
            end = self.marks[1]
        elif quote := (yield from cursor.take(QUOTE)):
            end = QUOTED_ENDS[quote[0]]
        else:
            return False
        emit('"')
        while True:
            yield from cursor.until([end], lambda text: emit(escaped(text)))
            found = yield from cursor.take(end)
            if found is None:
                return False
            if end in self.marks or found[0][0] != "\\":
                emit('"')
                return True
            emit(_json_escape(found[0]))

    def write(self, name: str, arguments: Arguments) -> str:
        return self._write_members(arguments, is_nested=False)

    def _write_members(self, members: Arguments, is_nested: bool) -> str:
        keys = sorted(members, key=str.lower) if self.is_sorted else members
        return self.comma.join(self._keys(k, is_nested)[0] + self._write(members[k]) for k in keys)

    def _write(self, value: object) -> str:
        if isinstance(value, Mapping):
            return f"{{{self._write_members(value, is_nested=True)}}}"
        if isinstance(value, list):
            return f"[{self.comma.join(map(self._write, value))}]"
        if isinstance(value, str):
            return value.join(self.raw_quotes) if self.raw_quotes else to_json(value)
        return to_json(value) if self.raw_quotes else repr(value)

    def _keys(self, key: str, is_nested: bool) -> list[str]:
        """The ways to write a key, with the sign that follows it."""
        if is_nested and not self.raw_quotes:
            return [f"{spelling}: " for spelling in _quoted(key)]
        return [(key if regex.fullmatch(KEY, key) else to_json(key)) + self.assign]

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        member = self._member_rule(lark, schema, is_nested=False)
        return values.arguments(lark, schema, member, literal(self.comma), self.is_sorted)

    def _member_rule(self, lark: Lark, root: Schema, is_nested: bool) -> values.Member:
        def member(key: str | None, spelled: str, value: object) -> str:
            if key is not None:
                head = either(map(literal, self._keys(key, is_nested)))
            elif is_nested and not self.raw_quotes:
                head = either(f'{quote} {spelled} {quote} ": "' for quote in map(literal, "\"'"))
            else:
                head = f"{spelled} {literal(self.assign)}"
            return f"{lark.terminal(head)} {self._value_rule(lark, value, root)}"

        return member

    def _value_rule(self, lark: Lark, schema: object, root: Schema) -> str:
        def build() -> str:
            if not (options := cases(schema, root, lark.effort)):
                raise ValueError("no value fits one of its parameters")
            return either(self._case_rule(lark, case, root) for case in options)

        return lark.recursive((id(root), to_json(schema)), build)

    def _case_rule(self, lark: Lark, case: Schema, root: Schema) -> str:
        kind, comma = case["type"], literal(self.comma)
        is_known = not values.unknown_keywords(case)
        if kind == "boolean" or kind == "null":
            case = {"enum": [True, False] if kind == "boolean" else [None], **case}
        if is_known and "enum" in case:
            spellings = (text for value in case["enum"] for text in self._spellings(value))
            return lark.terminal(either(map(literal, spellings)))
        if is_known and kind == "string" and self.raw_quotes:
            opener, closer = self.raw_quotes
            text = values.bare_string(case, closer)
            return lark.terminal(f"{literal(opener)} {text} {literal(closer)}")
        if is_known and kind == "object":
            member = self._member_rule(lark, root, is_nested=True)
            return f'"{{" {values.members(lark, case, member, comma, self.is_sorted)} "}}"'
        items, most = case.get("items", {}), case.get("maxItems")
        if is_known and kind == "array" and isinstance(items, Mapping) and most not in (0, 1):
            item, least = self._value_rule(lark, items, root), case.get("minItems", 0)
            more = f"({comma} {item}){{{max(least - 1, 0)},{most - 1 if most else ''}}}"
            return f'"[" ({item} {more}){"" if least else "?"} "]"'
        as_json = lark.json(standalone(case, root))
        if not is_known or kind != "string":
            return as_json
        text = values.bare_string(case, "'") + r" & /[^\\]*/"
        text = text if string_patterns(case) else SINGLE_QUOTED
        return either([as_json, lark.terminal(f"{APOSTROPHE} ({text}) {APOSTROPHE}")])

    def _spellings(self, value: object) -> list[str]:
        if isinstance(value, str) and not self.raw_quotes:
            return _quoted(value)
        is_constant = value is None or isinstance(value, bool)
        return [to_json(value), repr(value)] if is_constant else [self._write(value)]


def _quoted(text: str) -> list[str]:
    return [to_json(text), repr(text)] if text.isprintable() else [to_json(text)]


def _json_escape(escape: str) -> str:
    if escape[1] in '"\\/bfnrt' or (escape[1], len(escape)) == ("u", 6):
        return escape
    if len(escape) > 2:
        return json.dumps(chr(int(escape[2:], 16)))[1:-1]
    return "'" if escape == "\\'" else escaped(escape)
