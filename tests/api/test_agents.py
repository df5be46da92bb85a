"""Tools and reasoning on /v1/chat/completions, through OpenAI's own client."""

import json
import shutil

import pytest

from tests.support import faulty, templates
from tests.support.agents import ARGUMENTS, CALL, QUESTION, SCHEMA, TOOLS
from tests.support.tiny import edit_json

NO_THINKING = {"reasoning_effort": "none"}


def chat(server, **fields):
    """Each choice's reasoning, content, calls and ending, on which a stream must agree."""
    request = {
        "model": "",
        "messages": QUESTION,
        "max_tokens": 500,
        "seed": 1,
        "extra_body": fields,
    }
    completions = server.openai().chat.completions
    with completions.stream(**request) as stream:
        list(stream)
        streamed = stream.current_completion_snapshot
    whole, streamed = (
        [summary(choice) for choice in reply.choices]
        for reply in (completions.create(**request), streamed)
    )
    assert whole == streamed
    return whole if "n" in fields else whole[0]


def summary(choice):
    message = choice.message.model_dump()
    assert message.get("reasoning") == message.get("reasoning_content")
    calls = choice.message.tool_calls or []
    assert len({call.id for call in calls}) == len(calls)
    calls = [(call.function.name, call.function.arguments) for call in calls]
    return message.get("reasoning"), message["content"] or None, calls, choice.finish_reason


def test_thinking_content_and_parallel_calls_come_apart(qwen):
    text = f"Checking.\n{CALL}\n{CALL}"
    qwen.dictate(f"<think>Rain?</think>{text}")
    call = ("weather", ARGUMENTS)
    assert chat(qwen, tools=TOOLS) == ("Rain?", "Checking.\n", [call, call], "tool_calls")
    assert chat(qwen, tools=TOOLS, parallel_tool_calls=False)[2] == [call]
    assert chat(qwen, tools=TOOLS, tool_choice="none") == ("Rain?", text, [], "stop")
    assert chat(qwen, include_reasoning=False) == (None, text, [], "stop")
    usage = qwen.ok("/v1/chat/completions", messages=QUESTION)["usage"]
    thought = qwen.ok("/tokenize", prompt="<think>Rain?</think>")["count"]
    assert usage["completion_tokens_details"]["reasoning_tokens"] == thought


@pytest.mark.parametrize("off", [NO_THINKING, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_with_thinking_off_all_is_content(qwen, off):
    qwen.dictate("Yes.")
    assert chat(qwen, **off) == (None, "Yes.", [], "stop")
    assert chat(qwen) == ("Yes.", None, [], "stop")


def test_a_shape_binds_only_what_follows_the_thinking(qwen):
    qwen.dictate("<think>Neither.</think>maybe")
    thought, content, _, _ = chat(qwen, guided_choice=["yes", "no"])
    assert thought == "Neither." and content in ("yes", "no")


def test_a_budget_ends_the_thinking(qwen):
    qwen.dictate("123456789")
    assert chat(qwen, thinking_token_budget=4, guided_choice=["x"]) == ("1234", "x", [], "stop")


@pytest.mark.parametrize(
    "choice, ending",
    [("required", "tool_calls"), ({"type": "function", "function": {"name": "weather"}}, "stop")],
)
def test_forced_calls_fit_their_schema_whatever_the_model_wants(qwen, server, choice, ending):
    qwen.dictate("I refuse.")
    fields = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "n": 6}
    for running in qwen, server:
        for _, content, ((name, arguments),), reason in chat(running, **fields, **NO_THINKING):
            assert (content, name, reason) == (None, "weather", ending)
            assert arguments in ('{"city": "Oslo"}', '{"city": "Rome"}')
    assert server.log().count("ignores tools") == 1 and "ignores tools" not in qwen.log()


def test_enforced_arguments_stream_as_they_are_written(qwen):
    qwen.dictate(f"{CALL}\n{CALL}")
    fields = {"tools": TOOLS, "tool_choice": "required"} | NO_THINKING
    events = qwen.events("/v1/chat/completions", messages=QUESTION, **fields)
    deltas = [call for e in events for call in e["choices"][0]["delta"].get("tool_calls", ())]
    heads = [delta for delta in deltas if "id" in delta]
    assert [head["index"] for head in heads] == [0, 1] and len(deltas) > 6
    assert all(set(d["function"]) == {"arguments"} for d in deltas if d not in heads)
    cut = qwen.ok("/tokenize", prompt=CALL[: CALL.index("Oslo")])["count"]
    assert chat(qwen, **fields, max_tokens=cut)[2:] == ([("weather", '{"city": "')], "length")


def test_under_auto_only_a_strict_tool_is_held_to_its_schema(qwen):
    qwen.dictate("So: " + CALL.replace("Oslo", "Nice"))
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    assert "Nice" in chat(qwen, tools=TOOLS, **NO_THINKING)[2][0][1]
    _, content, ((_, arguments),), _ = chat(qwen, tools=strict, **NO_THINKING)
    assert content == "So: " and json.loads(arguments)["city"] in ("Oslo", "Rome")


def test_a_response_format_leaves_room_for_calls(qwen):
    format_ = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    fields = {"tools": TOOLS, "response_format": format_} | NO_THINKING
    qwen.dictate(CALL)
    assert chat(qwen, **fields)[1:3] == (None, [("weather", ARGUMENTS)])
    qwen.dictate(ARGUMENTS)
    assert chat(qwen, **fields)[1:3] == (ARGUMENTS, [])


def test_an_empty_list_of_tools_is_no_tools(server):
    assert chat(server, tools=[], tool_choice="auto") == chat(server, tools=[]) == chat(server)


def test_allowed_tools_narrow_the_calls_and_leave_the_prompt_alone(qwen):
    tools = [*TOOLS, {"type": "function", "function": {"name": "tide"}}]

    def allowing(mode, listed):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": listed}}
        return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False} | NO_THINKING

    qwen.dictate(CALL)
    assert chat(qwen, **allowing("auto", TOOLS))[2:] == ([("weather", ARGUMENTS)], "tool_calls")
    assert chat(qwen, **allowing("required", tools[1:]))[2:] == ([("tide", "{}")], "tool_calls")
    assert chat(qwen, **allowing("auto", tools[1:]))[2][0][0] == "tide"
    assert chat(qwen, **allowing("auto", []))[1:3] == (CALL, [])
    qwen.dictate("No.")
    assert chat(qwen, **allowing("auto", tools[1:]))[1:] == ("No.", [], "stop")
    request = {"messages": QUESTION, "return_prompt_text": True}
    assert (
        '"weather"'
        in qwen.ok("/v1/chat/completions", **request, **allowing("auto", []))["prompt_text"]
    )


@pytest.mark.parametrize("script", ["", "<think>Hm", f"<think>Hm.</think>{CALL}"])
def test_any_reply_can_be_sent_back(qwen, script):
    qwen.dictate(script)
    request = {"model": "", "tools": TOOLS, "extra_body": {"return_prompt_text": True}}
    create = qwen.openai().chat.completions.create
    said = create(messages=QUESTION, **request).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": "wet"} for c in said.tool_calls or []
    ]
    prompt = create(messages=[*QUESTION, said, *results, *QUESTION], **request).prompt_text
    turn = prompt.split("<|im_start|>assistant\n")[1]
    assert ("Hm" in turn, ARGUMENTS in turn) == ("Hm" in script, CALL in script)


def test_r1_thinks_without_an_opening_tag_and_may_close_with_a_special_token(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    changes = {"chat_template": templates.DEEPSEEK_R1, "extra_special_tokens": ["</think>"]}
    edit_json(folder / "tokenizer_config.json", **changes)
    with faulty.serve_scripted(folder, tmp_path, "--reasoning-parser", "deepseek_r1") as r1:
        assert len(r1.dictate("1</think>2")) == 3
        assert chat(r1) == chat(r1, guided_regex="[0-9]") == ("1", "2", [], "stop")
        assert chat(r1, **NO_THINKING) == chat(r1)  # its template has no way to turn it off
        assert r1.choice()["text"] == "12"


def test_llama_3_calls_in_bare_json(tiny, tmp_path):
    bare, call = f'{{"name": "weather", "parameters": {ARGUMENTS}}}', ("weather", ARGUMENTS)
    with faulty.serve_scripted(tiny, tmp_path, "--chat-template", templates.LLAMA3) as llama:
        llama.dictate(f"{bare}; {bare}")
        for choice in "auto", "required":
            assert chat(llama, tools=TOOLS, tool_choice=choice)[1:3] == (None, [call, call])
        llama.dictate(ARGUMENTS)
        for fields in {}, {"response_format": {"type": "json_object"}}:
            assert chat(llama, tools=TOOLS, **fields) == (None, ARGUMENTS, [], "stop")
        shaped = {"tools": TOOLS, "response_format": {"type": "json_object"}}
        for answer in bare, '{"name": "weather", "reason": "it is the only one"}':
            llama.dictate(answer)
            assert chat(llama, **shaped) == (None, answer, [], "stop")
        llama.dictate(f"<|python_tag|>{bare}")
        assert chat(llama, **shaped)[1:3] == (None, [call])


@pytest.mark.parametrize(
    "fields, name",
    [
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": TOOLS}, "tool_choice"),  # the template shows no format
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "required", "guided_regex": "a"}, "guided_regex"),
        ({"thinking_token_budget": 5}, "thinking_token_budget"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"functions": [{"name": "f"}]}, "functions"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, name):
    error = server.post("/v1/chat/completions", messages=QUESTION, **fields).json()["error"]
    assert (error["code"], error["param"]) == (400, name)


def test_a_stop_string_waits_for_the_end_of_a_strict_call(qwen):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    qwen.dictate(f"{CALL} In Oslo it rains.")
    reply = chat(qwen, tools=strict, stop=["Oslo"], **NO_THINKING)
    assert reply[1:] == (" In ", [("weather", ARGUMENTS)], "tool_calls")


def test_a_stop_string_does_not_cut_a_required_call(server):
    request = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    _, _, [(_, arguments)], ending = chat(server, **request, stop=["city"])
    assert json.loads(arguments)["city"] in ("Oslo", "Rome") and ending == "tool_calls"
