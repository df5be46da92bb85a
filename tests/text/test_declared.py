"""A checkpoint's own response_template, with transformers' parser as the second opinion."""

import copy
import json

import pytest
from transformers.utils.chat_parsing import parse_response

from stanchion.text.chat import Chat
from stanchion.text.formats.plan import Calls
from stanchion.types.errors import StartupError
from tests.support.templates import BY_PARSER, each_argument, with_calls
from tests.text import check_templates as check

FUNCTION = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
THOUGHT = {"thinking": {"open": "<hm>", "close": "</hm>"}, "content": {"close": "<end>"}}
TAGS = {
    "open_pattern": r"\s*<use (?P<name>\w+)>",
    "close": "</use>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<arg (?P<key>\w+)>(?P<value>.*?)</arg>"},
    "transform": FUNCTION,
}
CALLS = {
    "tags": (TAGS, "<use tide><arg count>2</arg><arg zip>12</arg></use>"),
    "json": (
        {
            "open": "<do>",
            "close": "</do>",
            "content": "json",
            "transform": {"function": {"name": "{content.tool}", "arguments": "{content.with}"}},
        },
        '<do>{"tool": "tide", "with": {"count": 2, "zip": "12"}}</do>',
    ),
    "lax json": (
        {
            "open_pattern": r"<do>(?P<name>\w+)",
            "close": "</do>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [["<q>", "</q>"]]},
            "transform": FUNCTION,
        },
        "<do>tide{count:2,zip:<q>12</q>}</do>",
    ),
    "lines": (
        {
            "open_pattern": r"<do>(?P<name>\w+)\n",
            "close": "</do>",
            "content": "kv-lines",
            "transform": FUNCTION,
        },
        "<do>tide\ncount: 2\nzip: 12\n</do>",
    ),
    "python": (
        {
            "open": "<do>",
            "close": "</do>",
            "content": "python-call-list",
            "transform_each": True,
            "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}},
        },
        "<do>[tide(count=2, zip='12')]</do>",
    ),
}


def declaring(tokenizer, fields, source=BY_PARSER["hermes"], parser=None):
    declared = copy.copy(tokenizer)
    declared.config = {"response_template": {"start_anchor": "<assistant>", "fields": fields}}
    return check.chat_format(source, declared, parser), declared.config["response_template"]


def read(format_, text):
    plan = format_.plan(format_.render(Chat(check.say("user", "Q"))), Calls(check.OFFERED), None)
    assert check.read(plan, [text]) == check.read(plan, text)
    return check.read(plan, text)


@pytest.mark.parametrize("kind", CALLS)
def test_replies_are_read_as_transformers_reads_them(tokenizer, kind):
    field, call = CALLS[kind]
    repeats = {} if field.get("transform_each") else {"repeats": True}
    format_, template = declaring(tokenizer, THOUGHT | {"tool_calls": field | repeats})
    text = f"<hm>Well</hm>Looking{call}"
    theirs = parse_response(text, template, prefix="<assistant>", tools=check.TOOLS)
    thought, content, name, arguments = (piece.text for piece in read(format_, text))
    assert (thought, content) == (theirs["thinking"], theirs["content"])
    assert [{"name": name, "arguments": json.loads(arguments)}] == [
        c["function"] for c in theirs["tool_calls"]
    ]
    assert json.loads(arguments) == {"count": 2, "zip": "12"}


def test_text_outside_every_field_is_dropped_when_none_is_implicit(tokenizer):
    fields = THOUGHT | {"content": {"open": "<say>", "close": "</say>"}}
    format_, _ = declaring(tokenizer, fields | {"tool_calls": TAGS})
    pieces = read(format_, "to=self<hm>A</hm>to=user<say>B</say><calls><use tide></use></calls>")
    assert [text for _, text in pieces] == ["A", "B", "tide", "{}"]


def test_how_to_write_a_call_is_learned_from_the_chat_template(tokenizer):
    call = "<use {{ f.name }}>" + each_argument("<arg {{ k }}>{{ bare(v) }}</arg>") + "</use>"
    format_, _ = declaring(tokenizer, THOUGHT | {"tool_calls": TAGS}, with_calls(call))
    check.check_round_trip(format_)


@pytest.mark.parametrize("change", [{"open_pattern": "("}, {"content": "yaml"}])
def test_a_broken_description_is_named_and_stops_only_a_start_that_asks_for_it(
    tokenizer, caplog, change
):
    fields = {"tool_calls": TAGS | change}
    assert "hermes" in declaring(tokenizer, fields)[0].name and "response_template" in caplog.text
    with pytest.raises(StartupError, match="response_template"):
        declaring(tokenizer, fields, parser="hf")
