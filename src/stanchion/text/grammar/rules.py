"""Writes the grammar of a whole reply, from its format and the client's schemas."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from stanchion.text.formats.plan import Calls, ReplyPlan
from stanchion.text.formats.regions import CallFormat
from stanchion.text.grammar.closing import closed
from stanchion.text.grammar.lark import (
    ANY_TEXT,
    INDENTED,
    ONE_LINE,
    Effort,
    Lark,
    TooLargeError,
    either,
    literal,
    schema_text,
    without,
)
from stanchion.text.grammar.schema import Schema, enforceable
from stanchion.types import limits
from stanchion.types.errors import InvalidRequestError
from stanchion.types.structured import JsonStyle, StructuredOutputsParams

ANY_OBJECT = {"type": "object"}
ANY_STYLE = JsonStyle()
NEWLINES = r"/\n{0,2}/"


@dataclass(frozen=True, slots=True)
class Rules:
    """`lark` may refer to the client's own grammar as @answer."""

    lark: str
    answer_format: str  # as llguidance.grammar_from names it; empty if there is no answer
    answer: str
    field: str  # to name in errors

    @property
    def names_tokens(self) -> bool:
        """By id, as <[100]>. llguidance 1.9 takes back too few bytes for one that it forced."""
        return self.answer_format in ("lark", "gbnf") and "<[" in self.answer


def rules_for(
    shape: StructuredOutputsParams | None, plan: ReplyPlan, field: str, style: JsonStyle = ANY_STYLE
) -> Rules | None:
    """None if the reply may be any text."""
    calls = plan.calls if plan.calls and plan.calls.has_grammar else None
    if shape is None and calls is None:
        return None
    style = style.with_request(shape)
    if shape is None or (calls and calls.is_required):
        shape, field = None, "tools"
    try:
        lark = Lark()
        answer_format, answer = ("", "") if shape is None else _answer(shape, style, lark.effort)
        reply = _reply(lark, plan, calls, style, has_answer=shape is not None)
        source = lark.source(f"{_thought(lark, plan)} {reply}")
        if len(source.encode()) + len(answer.encode()) > limits.MAX_GRAMMAR_BYTES:
            raise TooLargeError
    except TooLargeError:
        problem = f"{field} makes a grammar larger than {limits.MAX_GRAMMAR_BYTES} bytes"
    except UnicodeError as error:
        problem = f"{field} is not valid JSON: {error}"
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        problem = f"the grammar of {field} is not valid: {error!s:.500}"  # the schema is unchecked
    else:
        return Rules(source, answer_format, answer, field)
    raise InvalidRequestError(problem, field)


def _answer(shape: StructuredOutputsParams, style: JsonStyle, effort: Effort) -> tuple[str, str]:
    if shape.regex is not None:
        return "regex", shape.regex
    if shape.grammar is not None:
        return "gbnf" if "::=" in shape.grammar else "lark", shape.grammar
    if shape.choice is not None:
        # One terminal, since the parser takes far fewer alternatives than the lexer.
        return "lark", f"start: CHOICE\nCHOICE: {' | '.join(map(literal, shape.choice))}"
    schema = shape.json if isinstance(shape.json, Mapping) else ANY_OBJECT
    spacing = ONE_LINE if style.disable_any_whitespace else INDENTED
    return "json", schema_text(_enforced(schema, style, effort), spacing)


def _enforced(schema: Schema, style: JsonStyle, effort: Effort) -> Schema:
    narrowed = closed(schema, effort) if style.disable_additional_properties else schema
    return enforceable(narrowed, effort)


def _thought(lark: Lark, plan: ReplyPlan) -> str:
    if plan.format.reasoning is None or plan.start not in ("reasoning", "before reasoning"):
        return ""
    opener, closer = plan.format.reasoning.region.opener, plan.format.reasoning.region.closer
    body, rest = f"{ANY_TEXT} {literal(closer.lead)}", closer.lark(after=closer.lead)
    if plan.start == "reasoning":
        return f"{lark.shortest(body)} {rest}"
    opening = f"{NEWLINES} {literal(opener.lead)} {opener.lark(after=opener.lead)}"
    return f"({lark.shortest(f'{opening} {body}')} {rest})?"


def _reply(
    lark: Lark, plan: ReplyPlan, calls: Calls | None, style: JsonStyle, has_answer: bool
) -> str:
    content = plan.format.content
    opening = content.opener.lark() if content and plan.start != "content" else ""
    if calls is None:
        return f"{opening} @answer"
    format_ = plan.format.calls[0]
    first, run = format_.first_mark, partial(_calls, lark, format_, calls, style)
    if format_.is_bare:
        start = either(map(literal, first.spellings))
        called = f"{start if format_.section else ''} {run('')}"
    else:
        lead = lark.terminal(f"{NEWLINES} {literal(first.lead)}")
        called = f"{lead} {run(first.lead)}"
    if calls.is_required:
        return called
    if has_answer:
        return either([called, f"{opening} @answer"])
    if content:
        prose = lark.terminal(without(ANY_TEXT, content.closer.lead))
        return either([called, f"{opening} {prose}"])
    if format_.is_bare:
        starts = either(literal(spelling or "{") for spelling in first.spellings)
        prose = lark.terminal(rf"{ANY_TEXT} & ~(/\s*/ {starts} {ANY_TEXT})")
        return either([called, prose])
    prose = lark.shortest(f"{ANY_TEXT} {literal(first.lead)}")
    return f"({prose} {run(first.lead)})* {ANY_TEXT}"


def _calls(lark: Lark, format_: CallFormat, calls: Calls, style: JsonStyle, after: str) -> str:
    """A run of calls, less its start: the text `after`, or a bare section's opener."""
    section, opener = format_.section, format_.opener
    lead = "" if section else after
    options = []
    for name, tool in calls.tools.items():
        if not opener.reads(name=name, index=0) and "name" in opener.regex.groupindex:
            raise ValueError(f"the name {name!r} cannot be written in this model's call syntax")
        schema = tool.parameters if calls.is_required or tool.is_strict else ANY_OBJECT
        body = format_.syntax.rule(lark, name, _enforced(schema, style, lark.effort))
        options.append(lark.rule(f"{opener.lark(after=lead, name=literal(name))} {body}"))
    call = lark.rule(f"{either(options)} {format_.closer.lark()}")
    if format_.separator and calls.is_parallel:
        call += f" ({format_.separator.lark()} {literal(lead)} {call})*"
    if section is None:
        return call
    return f"{section.opener.lark(after=after) if after else ''} {call} {section.closer.lark()}"
