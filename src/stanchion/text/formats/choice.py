"""Picks a model's reply format, from the parser flags or else from its files."""

import json
import logging
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from stanchion.text.formats.declared import declared_format, learned_format
from stanchion.text.formats.plan import Calls, ReplyPlan
from stanchion.text.formats.reader import read_reply
from stanchion.text.formats.regions import Arguments, CallFormat, ReplyFormat
from stanchion.text.formats.table import REASONING_PARSERS, TOOL_PARSERS
from stanchion.text.tokenizer import Tokenizer
from stanchion.types.errors import StartupError

log = logging.getLogger(__name__)

DECLARED = "hf"


class Evidence(NamedTuple):
    """What a model's files say of its replies."""

    response_template: object
    call: tuple[str, Arguments]
    shown: str  # that call, as the chat template writes it
    files: str  # the templates' source, and the tokens that they might use


class Choice(NamedTuple):
    name: str
    format: ReplyFormat
    written: CallFormat | None  # how calls are written, if that is known


def choose(evidence: Evidence, tool_parser: str | None, reasoning_parser: str | None) -> Choice:
    tool_parsers, reasoning_parsers = dict(TOOL_PARSERS), dict(REASONING_PARSERS)
    is_asked_for = DECLARED in (tool_parser, reasoning_parser)
    if (is_asked_for or not tool_parser) and (declared := _declared(evidence, is_asked_for)):
        tool_parsers[DECLARED] = reasoning_parsers[DECLARED] = declared
        tool_parser = tool_parser or (DECLARED if declared.calls else None)
        reasoning_parser = reasoning_parser or DECLARED
    tool_parser = tool_parser or _shown_parser(evidence) or _signed_parser(evidence)
    tools = tool_parsers.get(tool_parser or "", ReplyFormat())
    # A reasoning parser gives the regions of text, unless the tool format depends on its own.
    if tools.content or (tools.reasoning and not reasoning_parser):
        text, reasoning_parser = tools, tool_parser
    else:
        text = reasoning_parsers.get(reasoning_parser or "", ReplyFormat())
    calls = tuple(sorted(tools.calls, key=lambda format_: not _is_shown(format_, evidence)))
    written = next(iter(calls), None)
    if written and tool_parser == DECLARED:
        written = _written(written, evidence)
    name = f"tool parser {tool_parser or 'none'}, reasoning parser {reasoning_parser or 'none'}"
    return Choice(name, replace(text, calls=calls), written)


def _declared(evidence: Evidence, is_asked_for: bool) -> ReplyFormat | None:
    if evidence.response_template is None:
        if is_asked_for:
            raise StartupError(f"the parser {DECLARED} needs a model that has a response_template")
        return None
    try:
        return declared_format(evidence.response_template)
    except StartupError as error:
        if is_asked_for:
            raise
        log.warning("The chat template decides the reply format: %s", error)
        return None


def mark_tokens(tokenizer: Tokenizer) -> set[int]:
    """Special tokens that some format marks its regions with, which must therefore be text."""
    formats = [*TOOL_PARSERS.values(), *REASONING_PARSERS.values()]
    if (template := tokenizer.config.get("response_template")) is not None:
        with suppress(StartupError):  # `choose` reports it
            formats.append(declared_format(template))
    marks = "\0".join(mark.pattern for format_ in formats for mark in format_.marks)
    marks = marks.replace("\\", "")
    return {token for token in tokenizer.special_ids if tokenizer.added_tokens[token] in marks}


def _shown_parser(evidence: Evidence) -> str | None:
    """The one that reads back the call that the template wrote."""
    for name, format_ in TOOL_PARSERS.items():
        if any(_is_shown(calls, evidence) for calls in format_.calls):
            return name
    return None


def _signed_parser(evidence: Evidence) -> str | None:
    """Some templates teach a format, and leave it to the client to write past calls."""
    for name, format_ in TOOL_PARSERS.items():
        if any(c.signs and all(sign in evidence.files for sign in c.signs) for c in format_.calls):
            return name
    return None


def _is_shown(format_: CallFormat, evidence: Evidence) -> bool:
    if format_.is_bare:  # its reader would stop at the turn's header, and takes too much
        return format_.write([evidence.call]) in evidence.shown.replace("'", '"')
    return _reads(format_, evidence.shown, evidence)


def _reads(format_: CallFormat, text: str, evidence: Evidence) -> bool:
    pieces = read_reply(ReplyPlan(ReplyFormat((format_,)), calls=Calls({})), text)
    found = [piece.text for piece in pieces if piece.kind != "content"]
    return len(found) == 2 and (found[0], json.loads(found[1])) == evidence.call


def _written(declared: CallFormat, evidence: Evidence) -> CallFormat | None:
    """A format whose calls the checkpoint's own description reads."""
    known = [
        c for format_ in TOOL_PARSERS.values() for c in format_.calls if _is_shown(c, evidence)
    ]
    options = [*known, learned_format(declared, evidence.shown, evidence.call[0])]
    fitting = (c for c in options if c and _reads(declared, c.write([evidence.call]), evidence))
    return next(fitting, None)
