"""Reads a checkpoint's `response_template`, transformers' description of a reply, as a format."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import regex

from stanchion.text.formats.marks import NOTHING, Cursor, Mark, Reading, read_whole, verbatim
from stanchion.text.formats.pieces import Piece
from stanchion.text.formats.plan import Calls, ReplyPlan
from stanchion.text.formats.reader import read_reply
from stanchion.text.formats.regions import (
    Arguments,
    CallFormat,
    CallSink,
    Reasoning,
    Region,
    ReplyFormat,
    Syntax,
)
from stanchion.text.formats.syntaxes.bare import ValueTypes
from stanchion.text.formats.syntaxes.json_text import JsonArguments, JsonCall, to_json
from stanchion.text.formats.syntaxes.literals import Literals
from stanchion.text.formats.syntaxes.tagged import Tagged
from stanchion.text.formats.table import PYTHONIC
from stanchion.text.grammar.lark import Lark
from stanchion.text.grammar.schema import Schema
from stanchion.types.errors import StartupError

Field = Mapping[str, Any]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
SELF_DELIMITED = ("json", "python-call-list")
CONTENT_KINDS = (*SELF_DELIMITED, "xml-inline", "kv-lines", "text", "int", "float", "bool")
PLACEHOLDER = regex.compile(r"\{(\w+(?:\.\w+)*)\}")
UNWRITABLE = "a response_template says how to read a call, and not how to write one"
NEVER = Mark(pattern="(*FAIL)")


def declared_format(template: Any) -> ReplyFormat:
    try:
        return _format(template)
    except (AttributeError, LookupError, TypeError, ValueError, regex.error) as error:
        problem = f"{type(error).__name__}: {error}"
        raise StartupError(f"cannot read the model's response_template: {problem}") from None


def _format(template: Field) -> ReplyFormat:
    if template.get("version", 1) != 1:
        raise ValueError(f"version {template['version']} is not supported")
    fields = template["fields"]
    format_ = ReplyFormat(drops_loose_text=all(_mark(f, "open") for f in fields.values()))
    if thought := next((fields[name] for name in REASONING_FIELDS if name in fields), None):
        reasoning = Reasoning(_region(thought), is_implied=not _mark(thought, "open"))
        format_ = replace(format_, reasoning=reasoning)
    if (content := fields.get("content")) and _mark(content, "open"):
        format_ = replace(format_, content=_region(content))
    elif content:
        format_ = replace(format_, stop_tokens=tuple(_literals(content.get("close", []))))
    if calls := fields.get("tool_calls"):
        if calls.get("content", "text") not in CONTENT_KINDS:
            raise ValueError(f"the content kind {calls['content']} is not supported")
        syntax = Declared(calls, _region(calls).closer)
        opener = _mark(calls, "open") or Mark(pattern=r"(?=[\[{])")
        format_ = replace(
            format_, calls=(CallFormat(opener, syntax, is_bare=not _mark(calls, "open")),)
        )
    for mark in format_.marks:
        _ = mark.regex  # a broken pattern is found now
    return format_


def _literals(given: str | list[str]) -> list[str]:
    return [given] if isinstance(given, str) else given


def _mark(field: Field, key: str) -> Mark | None:
    if key in field:
        texts = _literals(field[key])
        pattern = "|".join(map(regex.escape, sorted(texts, key=len, reverse=True)))
        return Mark(*map(verbatim, texts), pattern=pattern)
    if f"{key}_pattern" not in field:
        return None
    pattern = field[f"{key}_pattern"]
    # Most patterns are a fixed text between optional white space, and can be written as that.
    text = regex.sub(r"\\(\W)", r"\1", regex.sub(r"\\[sn][*?]", "", pattern))
    return Mark(*([verbatim(text)] if regex.fullmatch(pattern, text) else []), pattern=pattern)


def _region(field: Field) -> Region:
    return Region(_mark(field, "open") or NEVER, _mark(field, "close") or NEVER)


class Bare(str):
    """A value whose type only the tool's schema can tell."""


@dataclass(frozen=True, slots=True)
class Declared:
    """Only reads. `learned_format` finds a syntax that also writes."""

    field: Field
    closer: Mark

    needs_closer: ClassVar[bool] = False  # it takes the closer itself, for its groups

    @property
    def marks(self) -> list[Mark]:
        options = self.field.get("content_args", {})
        quotes = [
            regex.escape(quote) for pair in options.get("string_delims", ()) for quote in pair
        ]
        return [self.closer, *(Mark(pattern=p) for p in (*quotes, options.get("tag_pattern", "")))]

    def read(self, cursor: Cursor, call: CallSink) -> Reading[bool]:
        parts: list[str] = []
        yield from cursor.until([self.closer], parts.append)
        closed, kind = (yield from cursor.take(self.closer)), self.field.get("content", "text")
        if not closed and kind not in SELF_DELIMITED:
            return False
        groups = {**call.fields, **(closed.groupdict() if closed else {})}
        try:
            content = _parse("".join(parts), kind, self.field.get("content_args", {}))
            for function in self._functions(content, groups):
                call.begin(str(function["name"]))
                call.write(_typed(function.get("arguments", {}), call.schema))
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
            return False
        return True

    def _functions(self, content: Any, groups: Field) -> Iterator[Field]:
        transform = self.field.get("transform", "{content}")
        scopes = content if self.field.get("transform_each") else [{"content": content}]
        for scope in scopes:
            result = _fill(transform, {**groups, **scope})
            for call in result if isinstance(result, list) else [result]:
                yield call.get("function", call)

    def write(self, name: str, arguments: Arguments) -> str:
        raise ValueError(UNWRITABLE)

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        raise ValueError(UNWRITABLE)


def _fill(transform: object, scope: Field) -> Any:
    if isinstance(transform, dict):
        return {key: _fill(value, scope) for key, value in transform.items()}
    if isinstance(transform, list):
        return [_fill(value, scope) for value in transform]
    if not (placeholder := isinstance(transform, str) and PLACEHOLDER.fullmatch(transform)):
        return transform
    value: Any = scope
    for key in placeholder[1].split("."):
        value = value[key]
    return value


def _typed(arguments: Any, schema: Schema) -> str:
    if isinstance(arguments, str):
        return arguments
    return to_json(
        {
            key: json.loads(ValueTypes(schema, key).to_json(v)) if isinstance(v, Bare) else v
            for key, v in arguments.items()
        }
    )


def _parse(text: str, kind: str, options: Field) -> Any:
    trim = str.strip if options.get("strip", True) else str
    if kind == "xml-inline":
        return _parse_tags(text, options)
    if kind == "kv-lines":
        lines = text.split(options.get("line_sep", "\n"))
        pairs = (line.partition(options.get("kv_sep", ":")) for line in lines)
        parser = options.get("value_parser")
        return {trim(key): _value(trim(value), parser) for key, found, value in pairs if found}
    if kind == "python-call-list":
        pieces = read_reply(ReplyPlan(ReplyFormat((PYTHONIC,)), calls=Calls({})), text)
        return [{"name": name, "arguments": json.loads(given)} for name, given in _calls(pieces)]
    if kind == "json":
        return _parse_json(text, options)
    if kind == "bool":
        return trim(text).lower() in ("true", "1")
    return {"int": int, "float": float}.get(kind, Bare)(trim(text))


def _calls(pieces: list[Piece]) -> Iterator[tuple[str, str]]:
    if any(piece.kind == "content" for piece in pieces):
        raise ValueError("not a list of calls")
    return zip((p.text for p in pieces[::2]), (p.text for p in pieces[1::2]), strict=True)


def _value(text: str, parser: Field | None) -> Any:
    return (
        _parse(text, parser.get("name", "text"), parser.get("args", {})) if parser else Bare(text)
    )


def _parse_tags(text: str, options: Field) -> dict[str, Any]:
    chooser = options.get("value_parser_by")
    found: dict[str, list[Any]] = {}
    for tag in regex.finditer(options["tag_pattern"], text, regex.DOTALL):
        parser = options.get("value_parser")
        parser = chooser["parsers"].get(tag[chooser["group"]], parser) if chooser else parser
        found.setdefault(tag["key"], []).append(_value(tag["value"], parser))
    merges = options.get("merge_duplicates")
    return {key: all_ if merges and len(all_) > 1 else all_[-1] for key, all_ in found.items()}


def _parse_json(text: str, options: Field) -> Any:
    quotes = options.get("string_delims")
    try:
        if not quotes and not options.get("unquoted_keys"):
            return json.loads(text)
        syntax, parts = Literals(":", ",", tuple(quotes[0]) if quotes else None), list[str]()
        read_whole(f"value:{text}}}", lambda cursor: syntax.translate(cursor, parts.append))
        return json.loads("".join(parts))["value"]
    except ValueError:
        if options.get("allow_non_json"):
            return Bare(text.strip())
        raise


def learned_format(declared: CallFormat, shown: str, name: str) -> CallFormat | None:
    """A guess at how to write calls, from the way a chat template has `shown` one of `name`."""
    assert isinstance(declared.syntax, Declared)
    opened = declared.opener.regex.search(shown)
    closed = opened and declared.syntax.closer.regex.search(shown, opened.end())
    if not opened or not closed:
        return None
    start, end = opened.end(), closed.start()
    syntax: Syntax
    if pattern := declared.syntax.field.get("content_args", {}).get("tag_pattern"):
        tag = regex.compile(pattern, regex.DOTALL).search(shown, start, end)
        if tag is None:
            return None
        head = verbatim(shown[tag.start() : tag.start("value")]).replace(tag["key"], "{key}")
        syntax = Tagged(Mark(head), Mark(verbatim(shown[tag.end("value") : end])))
        start = tag.start()
    else:
        syntax = JsonArguments() if name in opened[0] else JsonCall()
        start, end = shown.find("{", start), shown.rfind("}", start, end) + 1
    opener = verbatim(shown[opened.start() : start].lstrip()).replace(name, "{name}")
    return CallFormat(Mark(opener), syntax, Mark(verbatim(shown[end : closed.end()])), NOTHING)
