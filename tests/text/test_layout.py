import pytest
from hypothesis import given
from hypothesis import strategies as st

from stanchion.text.layout import Layout, ReplyReader
from stanchion.text.pieces import merged
from stanchion.text.tools import FORMATS, Calls, format_of
from tests.support import templates
from tests.support.tiny import CHAT_TEMPLATE

HERMES, LLAMA = (Layout(calls=Calls(FORMATS[name], {})) for name in ("hermes", "llama3_json"))
ENFORCED = Layout(calls=Calls(FORMATS["hermes"], {"f": {}}))
SINGLE = Layout(calls=Calls(FORMATS["hermes"], {}, is_parallel=False))
THINKING = Layout(thinks=True, calls=HERMES.calls)

ARGUMENTS = r'{"a": {"b": "}\"</tool_call>"}, "c": 1e999}'
TAGGED = '<tool_call>\n{"name": "f", "arguments": ' + ARGUMENTS + "}\n</tool_call>"
BARE = '{"name": "f", "parameters": ' + ARGUMENTS + "}"
CALL = [("call", "f"), ("arguments", ARGUMENTS)]
BROKEN = '<tool_call>\n{"name": "f", "arguments": {oops}}\n</tool_call>'


def read(layout, chunks):
    reader = ReplyReader(layout)
    return merged([*(piece for chunk in chunks for piece in reader.feed(chunk)), *reader.flush()])


@pytest.mark.parametrize(
    "layout, text, wanted",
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
        (THINKING, f"{TAGGED}</think>\n\n{TAGGED}", [("reasoning", TAGGED), *CALL]),
    ],
)
def test_a_reply_is_sorted_alike_wherever_it_is_split(layout, text, wanted):
    assert read(layout, text) == wanted
    for at in range(len(text) + 1):
        assert read(layout, [text[:at], text[at:]]) == wanted


@pytest.mark.parametrize(
    "layout, text",
    [
        (HERMES, BROKEN),
        (HERMES, TAGGED[:45]),
        (HERMES, " \n"),
        (HERMES, "a <tool_call> b <tool_"),
        (HERMES, '<tool_call>{"name": "f", "arguments": [1]}'),
        (LLAMA, '{"name": "Ann", "age": 3}'),
        (LLAMA, f"Write {BARE}"),
        (LLAMA, '<|python_tag|>search.call(query="x")'),
    ],
)
def test_what_is_not_a_sound_call_stays_content(layout, text):
    assert read(layout, text) == [("content", text)]


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", TAGGED, BARE]


@given(st.lists(st.sampled_from([*FRAGMENTS, *'<{}"\\; \nx']), max_size=12))
def test_any_text_reads_the_same_whole_and_in_characters(chunks):
    text = "".join(chunks)
    for layout in HERMES, LLAMA, ENFORCED, THINKING:
        pieces = read(layout, chunks)
        assert pieces == read(layout, text) == read(layout, [text])
        if not layout.thinks and all(kind == "content" for kind, _ in pieces):
            assert "".join(part for _, part in pieces) == text


def test_the_format_is_picked_from_the_template():
    assert format_of([templates.QWEN3]) == FORMATS["hermes"]
    assert format_of([templates.LLAMA3]) == FORMATS["llama3_json"]
    for other in (
        templates.DEEPSEEK_R1,
        CHAT_TEMPLATE,
        "<tool_call>\n<function={{ call.arguments }}",
    ):
        assert format_of([other]) is None
