import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stanchion.text.formats.plan import Calls, ReplyPlan, Tool
from stanchion.text.formats.reader import ReplyReader
from stanchion.text.formats.table import REASONING_PARSERS, TOOL_PARSERS
from tests.text.check_templates import calls_in, read


def planned(parser, reasoning=None, start="before reasoning", schema=None, **calls):
    format_ = TOOL_PARSERS[parser]
    if reasoning:
        format_ = replace(format_, reasoning=REASONING_PARSERS[reasoning].reasoning)
    return ReplyPlan(format_, start, True, Calls({"f": Tool(schema or {})}, **calls))


HERMES, LLAMA, HARMONY = planned("hermes"), planned("llama3_json"), planned("openai")
QWEN, PYTHON, GEMMA = planned("qwen3_coder"), planned("pythonic"), planned("gemma4")
ENFORCED = planned("hermes", is_enforced=True)
SINGLE = planned("hermes", is_parallel=False)
THINKING, MAY_THINK = planned("hermes", "qwen3", "reasoning"), planned("hermes", "glm45")

ARGUMENTS = r'{"a": {"b": "}\"</tool_call>"}, "c": 1e999}'
TAGGED = '<tool_call>\n{"name": "f", "arguments": ' + ARGUMENTS + "}\n</tool_call>"
BARE = '{"name": "f", "parameters": ' + ARGUMENTS + "}"
CALL = [("call", "f"), ("arguments", ARGUMENTS)]
BROKEN = '<tool_call>\n{"name": "f", "arguments": {oops}}\n</tool_call>'
EMPTY = [("call", "f"), ("arguments", "{}")]
ANALYSIS = "<|channel|>analysis<|message|>a<|end|><|start|>assistant"


@pytest.mark.parametrize(
    "plan, text, wanted",
    [
        (HERMES, f"Look.\n{TAGGED}\n{TAGGED}\n", [("content", "Look.\n"), *CALL, *CALL]),
        (ENFORCED, f"\n\n{TAGGED}\n{TAGGED}", [*CALL, *CALL]),
        (SINGLE, f"{TAGGED}\n{TAGGED}", CALL),
        (HERMES, TAGGED.removesuffix("</tool_call>"), CALL),
        (HERMES, TAGGED.removesuffix("call>"), CALL),
        (HERMES, f"{TAGGED} Done.", [*CALL, ("content", " Done.")]),
        (HERMES, f"{TAGGED}\n{BROKEN}", [*CALL, ("content", f"\n{BROKEN}")]),
        (HERMES, '<tool_call>{"name": "f"}', [("call", "f"), ("arguments", "{}")]),
        (HERMES, '<tool_call>{"arguments":"{}","name":"f"}', [("call", "f"), ("arguments", "{}")]),
        (ENFORCED, TAGGED[:46], [("call", "f"), ("arguments", '{"a": {')]),
        (LLAMA, f"<|python_tag|>{BARE}; {BARE}", [*CALL, *CALL]),
        (LLAMA, f" {BARE}", CALL),
        (THINKING, "\n<think>a <</think>b", [("reasoning", "a <"), ("content", "b")]),
        (THINKING, "a</think>b</think>", [("reasoning", "a"), ("content", "b</think>")]),
        (THINKING, "<think>cut </thi", [("reasoning", "cut </thi")]),
        (THINKING, "<think>", []),
        (THINKING, f"a{TAGGED}</think>b", [("reasoning", "a"), *CALL, ("content", "b")]),
        (
            THINKING,
            "a <tool_call> b</think>c",
            [("reasoning", "a <tool_call> b"), ("content", "c")],
        ),
        (MAY_THINK, "\n<think>a</think>b", [("reasoning", "a"), ("content", "b")]),
        (MAY_THINK, "Say <think>a", [("content", "Say <think>a")]),
        (QWEN, "<function=f>\n</function>", EMPTY),
        (PYTHON, "[f(), f( )]", [*EMPTY, *EMPTY]),
        (GEMMA, "<|channel>thought\na<channel|>b", [("reasoning", "a"), ("content", "b")]),
        (
            GEMMA,
            "<|tool_call>call:f{a b:{First Name:1,c:true }}<tool_call|>",
            [("call", "f"), ("arguments", '{"a b": {"First Name": 1, "c": true}}')],
        ),
        (HARMONY, "<|channel|>", []),
        (HARMONY, "<|channel|>commentary to=functions.f <|constrain|>", []),
        (HARMONY, f"{ANALYSIS}<|channel|>fi", [("reasoning", "a")]),
        (
            HARMONY,
            f"{ANALYSIS}<|channel|>final<|message|>b",
            [("reasoning", "a"), ("content", "b")],
        ),
        (
            HARMONY,
            "<|channel|>commentary<|message|>b<|end|><|start|>assistant to=functions.f"
            "<|channel|>commentary json<|message|>{}<|call|>",
            [("content", "b"), *EMPTY],
        ),
    ],
)
def test_a_reply_is_sorted_alike_wherever_it_is_split(plan, text, wanted):
    assert read(plan, text) == wanted
    for at in range(len(text) + 1):
        assert read(plan, [text[:at], text[at:]]) == wanted


@pytest.mark.parametrize(
    "plan, text",
    [
        (HERMES, BROKEN),
        (HERMES, TAGGED[:45]),
        (HERMES, " \n"),
        (HERMES, "a <tool_call> b <tool_"),
        (HERMES, '<tool_call>{"name": "f", "arguments": [1]}'),
        (LLAMA, '{"name": "Ann", "age": 3}'),
        (LLAMA, f"Write {BARE}"),
        (QWEN, "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n"),
        (PYTHON, "[f(x)] or [f(a=1)]"),
        (PYTHON, "[f(a=os.environ)]"),
        (GEMMA, '<|tool_call>call:f{a:<|"|>b}<tool_call|>'),
        (LLAMA, '<|python_tag|>search.call(query="x")'),
    ],
)
def test_what_is_not_a_sound_call_stays_content(plan, text):
    assert read(plan, text) == [("content", text)]


@pytest.mark.parametrize("parser", TOOL_PARSERS)
def test_no_stop_is_allowed_from_a_strict_calls_name_to_its_last_value(parser):
    plan = planned(parser, start="after reasoning", is_enforced=True)
    text, reader = plan.format.calls[0].write([("f", {"a": "Oslo"})]), ReplyReader(plan, True)
    held = []
    for character in text + " Then":
        held.append(reader.is_in_live_call)
        reader.feed(character)
    name = re.search(r"\bf\b", text).end()
    assert not held[0] and all(held[name + 1 : text.index("Oslo") + 5]) and not held[-1]


def test_a_call_within_reasoning_is_none_while_a_grammar_waits_for_the_closer():
    assert read(THINKING, f"{TAGGED}</think>", is_constrained=True) == [("reasoning", TAGGED)]


@pytest.mark.parametrize(
    "schema, text, wanted",
    [
        ({"type": "string"}, "\n  12 \n", "\n  12 \n"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"$ref": "#/$defs/text"}, "[1]", "[1]"),
        ({"type": "object"}, "{'a': [False]}", {"a": [False]}),
        ({"type": "number"}, "1e999", "1e999"),
        ({"$ref": "#/properties/a"}, "x", "x"),
        ({"anyOf": 3}, "3", 3),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, text, wanted):
    tool = {"properties": {"a": schema}, "$defs": {"text": {"type": "string"}}}
    written = f"<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>"
    assert calls_in(read(planned("qwen3_coder", schema=tool), written)) == [("f", {"a": wanted})]


def test_python_literals_mean_what_they_mean_in_python():
    members = r"""a='\'\"\x41\u00e9\n', b=[-1.5e3, None, {"k": True},], c="" """
    assert calls_in(read(PYTHON, f"[f({members})]")) == [("f", eval(f"dict({members})"))]


PLANS = [*map(planned, TOOL_PARSERS), ENFORCED, THINKING, MAY_THINK]


@pytest.mark.parametrize("plan", PLANS, ids=[*TOOL_PARSERS, "enforced", "thinking", "may think"])
@settings(max_examples=40)
@given(data=st.data())
def test_any_text_reads_the_same_whole_and_in_characters(plan, data):
    marks = [s for mark in plan.format.marks for s in mark.spellings]
    calls = [format_.write([("f", {"a": "b", "c": [1]})]) for format_ in plan.format.calls]
    fragments = [*marks, *calls, *(call[:-9] for call in calls), *'<{}[]"\\;, \nx']
    chunks = data.draw(st.lists(st.sampled_from(fragments), max_size=8))
    text, pieces = "".join(chunks), read(plan, chunks)
    assert pieces == read(plan, text) == read(plan, [text])
    if not plan.format.regions and all(kind == "content" for kind, _ in pieces):
        assert "".join(part for _, part in pieces) == text
