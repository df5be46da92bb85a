"""/v1/messages, through Anthropic's client and in the shapes that Claude Code sends."""

import json

import anthropic
import pytest

from stanchion.api.anthropic.request import MessagesBody, translate
from tests.support.agents import NO_TOKEN, QUESTION, SCHEMA, SCRIPT, as_chat_tokens, prompt_of
from tests.support.tiny import STORY

TOOL = {"name": "weather", "input_schema": SCHEMA}


@pytest.fixture
def claude(qwen):
    with anthropic.Anthropic(base_url=qwen.url, api_key="none", max_retries=0) as client:
        yield client.messages


def prompt(server, **fields):
    return prompt_of(server, translate(MessagesBody(**{"messages": QUESTION} | fields)))


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def result(id_, content, **fields):
    return {"type": "tool_result", "tool_use_id": id_, "content": content} | fields


@pytest.mark.parametrize("display, shown", [("summarized", "Hm."), ("omitted", "")])
def test_a_message_streams_as_it_returns_and_can_be_sent_back(qwen, claude, display, shown):
    qwen.dictate(SCRIPT)
    request = {"model": "", "system": "Be brief.", "tools": [TOOL]}
    request["thinking"] = {"type": "adaptive", "display": display}
    whole = claude.create(**request, messages=QUESTION, max_tokens=300)
    with claude.stream(**request, messages=QUESTION, max_tokens=300) as stream:
        streamed = stream.get_final_message()
    for message in whole, streamed:
        thought, said, *calls = message.content
        assert (thought.thinking, said.text, message.stop_reason) == (
            shown,
            "Checking.",
            "tool_use",
        )
        assert [(call.name, call.input) for call in calls] == [("weather", {"city": "Oslo"})] * 2
    assert whole.usage.output_tokens == streamed.usage.output_tokens
    assert whole.content[0].signature == streamed.content[0].signature
    results = user(*(result(call.id, "wet") for call in calls))
    turns = [{"role": "assistant", "content": whole.content}, results]
    count = claude.count_tokens(**request, messages=QUESTION + turns).input_tokens
    assert count == as_chat_tokens(qwen)


def test_a_message_says_why_it_ended(qwen, claude):
    qwen.dictate("1234")
    request = {
        "model": "",
        "messages": QUESTION,
        "max_tokens": 200,
        "thinking": {"type": "disabled"},
    }
    prefilled = [*QUESTION, {"role": "assistant", "content": "0"}]
    for fields, wanted in [
        ({}, ("1234", "end_turn", None)),
        ({"messages": prefilled, "thinking": anthropic.omit}, ("1234", "end_turn", None)),
        ({"max_tokens": 2}, ("12", "max_tokens", None)),
        ({"stop_sequences": ["1"]}, ("", "stop_sequence", "1")),
    ]:
        message = claude.create(**request | fields)
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == wanted
    choice = {"type": "tool", "name": "weather"}
    forced = claude.create(**request, tools=[TOOL], tool_choice=choice)
    assert (set(forced.content[0].input), forced.stop_reason) == ({"city"}, "tool_use")


def test_a_messages_errors_have_anthropics_shape(claude):
    request = {"model": "", "messages": QUESTION, "max_tokens": 5}
    with pytest.raises(anthropic.BadRequestError) as refusal:
        claude.create(**request | {"messages": [{"role": "user", "content": [{"type": "image"}]}]})
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.APIStatusError, match="no token"):
        list(claude.create(**request, stream=True, extra_body=NO_TOKEN))


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_is_worded_as_anthropics_clients_expect(qwen, stream):
    def refusal(content):
        reply = qwen.post("/v1/messages", messages=[user(content)], max_tokens=5, stream=stream)
        assert reply.status_code == 400
        return reply.json()["error"]["message"]

    message = refusal(text("word " * 2000))
    assert message.startswith("prompt is too long")
    assert "maximum context length is" in message and "context_length_exceeded" in message
    assert "too long" not in refusal({"type": "(context_length_exceeded)"})


def test_neighbouring_turns_of_one_role_are_one_turn(qwen):
    uses = [{"type": "tool_use", "id": id_, "name": "f", "input": {}} for id_ in "ab"]
    turns = [
        user(text("One")),
        {"role": "user", "content": "Two"},
        *({"role": "assistant", "content": [use]} for use in uses),
        user(result("a", "wet"), text("Three")),
        user(result("b", None)),
    ]
    assert prompt(qwen, messages=turns).split("<|im_end|>\n<|im_start|>") == [
        "<|im_start|>user\nOne\nTwo",
        "assistant\n" + "<tool_call>f{}</tool_call>" * 2,
        "tool\nwet",
        "tool\n",
        "user\nThree",
        "assistant\n",
    ]


@pytest.mark.parametrize(
    "block, shown",
    [
        (result("a", "No such file", is_error=True), "Error:\nNo such file"),
        (result("a", [text("Fine")], is_error=False), "Fine"),
        (result("a", [{"type": "tool_reference", "tool_name": "g"}]), "The tool g is available."),
        (
            result("a", [{"type": "search_result", "title": "T", "content": [text("A"), "B"]}]),
            "T\nA\nB",
        ),
        (result("a", [{"type": "image"}]), "[image left out: this model reads only text]"),
    ],
)
def test_the_model_is_told_what_a_result_holds(qwen, block, shown):
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    turns = [*QUESTION, {"role": "assistant", "content": [use]}, user(block)]
    assert f"<|im_start|>tool\n{shown}<|im_end|>" in prompt(qwen, messages=turns)


def test_a_system_message_may_come_last_and_withdraw_a_tool(qwen):
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "g"}}
    turns = [*QUESTION, {"role": "system", "content": [text("It is noon."), removal]}]
    ending = (
        "system\nIt is noon.\nThe tool g is no longer available.<|im_end|>\n<|im_start|>assistant\n"
    )
    assert prompt(qwen, messages=turns).endswith(ending)


def test_a_deferred_tool_is_listed_last(qwen):
    shown = prompt(qwen, tools=[TOOL | {"name": "found", "defer_loading": True}, TOOL])
    assert shown.index('"weather"') < shown.index('"found"')


def test_the_billing_header_never_reaches_the_prompt(qwen):
    header, plain = "x-anthropic-billing-header: build=1a;", prompt(qwen, system="Be brief.")
    assert prompt(qwen, system=[text(header), text("Be brief.")]) == plain
    assert prompt(qwen, system=f"{header}\nBe brief.") == plain
    assert prompt(qwen, system=[text("Be brief."), text(header)]) == plain
    assert prompt(qwen, system=[text(header)]) == prompt(qwen)


def test_max_tokens_0_only_fills_the_cache(qwen, claude):
    qwen.dictate("Yes.")
    request = {"model": "", "system": STORY * 2, "messages": QUESTION, "max_tokens": 0}
    first = claude.create(**request)
    with claude.stream(**request) as stream:
        second = stream.get_final_message()
    for message in first, second:
        assert (message.content, message.stop_reason, message.usage.output_tokens) == (
            [],
            "max_tokens",
            0,
        )
    assert second.usage.input_tokens <= 16 < first.usage.input_tokens


def test_max_tokens_may_exceed_the_context(qwen):
    qwen.dictate("Yes.")
    assert qwen.ok("/v1/messages", messages=QUESTION, max_tokens=32000)["stop_reason"] == "end_turn"


def test_enabled_thinking_is_switched_on_and_bounded(qwen, server):
    thinking = {"type": "enabled", "budget_tokens": 3}
    chat = translate(MessagesBody(messages=QUESTION, thinking=thinking))
    assert chat["chat_template_kwargs"] == {"enable_thinking": True}
    qwen.dictate("123456789")
    request = {"messages": QUESTION, "max_tokens": 12, "thinking": thinking}
    assert qwen.ok("/v1/messages", **request)["content"][0]["thinking"] == "123"
    assert server.ok("/v1/messages", **request)["content"][0]["type"] == "text"  # it cannot think


def test_a_schema_is_taken_under_both_its_names(server):
    format_ = {"type": "json_schema", "schema": SCHEMA}
    for fields in {"output_format": format_}, {"output_config": {"format": format_}}:
        (block,) = server.ok("/v1/messages", messages=QUESTION, max_tokens=200, **fields)["content"]
        assert json.loads(block["text"])["city"] in ("Oslo", "Rome")


def test_only_our_own_signatures_are_read(qwen):
    def count(signature):
        thought = {"type": "thinking", "thinking": "", "signature": signature}
        turns = [*QUESTION, {"role": "assistant", "content": [thought, text("")]}, *QUESTION]
        return qwen.post("/v1/messages/count_tokens", messages=turns).json()

    assert count("EqQBCkgIARAB") == count("") != count("stanchion:SG0u")
    assert count("stanchion:?")["error"]["param"] == "signature"
