"""Writes the grammar of a whole reply, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stanchion.text import reasoning
from stanchion.text.layout import Layout
from stanchion.text.tools import Calls
from stanchion.types import limits
from stanchion.types.errors import InvalidRequestError
from stanchion.types.structured import StructuredOutputsParams

# Room to indent, but none to run on.
INDENTED = {"whitespace_pattern": r"\x20|\x0A\x20{0,20}"}
# As chat templates write calls.
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_TEXT = r"/(.|\n)*/"


@dataclass(frozen=True, slots=True)
class Rules:
    """`lark` may refer to the client's own grammar as @answer."""

    lark: str
    answer_format: str  # as llguidance.grammar_from names it; empty if there is no answer
    answer: str
    field: str  # to name in errors


def rules_for(shape: StructuredOutputsParams | None, layout: Layout, field: str) -> Rules | None:
    """None if the reply may be any text."""
    calls = layout.calls if layout.calls and layout.calls.schemas else None
    if shape is None and calls is None:
        return None
    if shape is None or (calls and calls.is_required):
        shape, field = None, "tools"
    try:
        answer_format, answer = ("", "") if shape is None else _answer(shape)
        lines = _call_rules(calls, has_answer=bool(shape)) if calls else ["reply: @answer"]
        size = sum(len(text.encode()) for text in (answer, *lines))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{field} is not valid JSON: {error}", field) from None
    if size > limits.MAX_GRAMMAR_BYTES:
        problem = f"{field} makes a grammar larger than {limits.MAX_GRAMMAR_BYTES} bytes"
        raise InvalidRequestError(problem, field)
    start = ["start: reply"]
    if layout.thinks:
        start = ["start: thought reply", f"thought[lazy]: {ANY_TEXT} {_literal(reasoning.CLOSE)}"]
    return Rules("\n".join([*start, *lines]), answer_format, answer, field)


def _answer(shape: StructuredOutputsParams) -> tuple[str, str]:
    if shape.regex is not None:
        return "regex", shape.regex
    if shape.grammar is not None:
        return "gbnf" if "::=" in shape.grammar else "lark", shape.grammar
    if shape.choice is not None:
        # One terminal, since the parser takes far fewer alternatives than the lexer.
        return "lark", f"start: CHOICE\nCHOICE: {' | '.join(map(_literal, shape.choice))}"
    schema = shape.json if isinstance(shape.json, Mapping) else {"type": "object"}
    return "json", _schema(schema, INDENTED)


def _call_rules(calls: Calls, has_answer: bool) -> list[str]:
    format_ = calls.format
    lines = ["call: " + " | ".join(f"call_{i}" for i in range(len(calls.schemas)))]
    for i, (name, schema) in enumerate(calls.schemas.items()):
        head = f'{{"name": {_literal(name)}, "{format_.arguments_key}": '
        lines.append(f'call_{i}: {_literal(head)} arguments_{i} "}}"')
        lines.append(f"arguments_{i}: %json {_schema(schema, ONE_LINE)}")
    opener, closer = _literal(format_.opener), _literal(format_.closer)
    if format_.is_bare:
        # The lexer is greedy, so only the opener can tell a call from an answer in JSON.
        first = f"{opener} call" if has_answer else f"{opener}? call"
        later = f'{closer} " " call'
        # Prose is whatever does not start as a call does.
        free = r"calls | /\s*(([^\s{<]|<[^|])(.|\n)*)?/"
    else:
        tail = f'"\\n" call "\\n" {closer}'
        first, later = f"{opener} {tail}", f'"\\n" {opener} {tail}'
        lines.append(f"opening[lazy]: {ANY_TEXT} {opener}")
        free = f"(opening {tail})* {ANY_TEXT}"
    more = f"({later})*" if calls.is_parallel else ""
    lines.append(f'calls: "\\n\\n"? {first} {more}')
    reply = "calls" if calls.is_required else "calls | @answer" if has_answer else free
    return [*lines, f"reply: {reply}"]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _schema(schema: Mapping[str, Any], spacing: Mapping[str, object]) -> str:
    return json.dumps({**schema, "x-guidance": spacing}, ensure_ascii=False, allow_nan=False)
