"""/v1/responses and /v1/messages, through their makers' clients."""

import json

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.agents import ARGUMENTS, CALL, QUESTION, SCHEMA, TOOLS
from tests.support.tiny import EOS

SCRIPT = f"<think>Hm.</think>Checking.{CALL}\n{CALL}"
FUNCTION = {"type": "function", "name": "weather", "parameters": SCHEMA}
TOOL = {"name": "weather", "input_schema": SCHEMA}
RESULT = {"role": "tool", "content": "wet"}
PAST_CALL = {"function": {"name": "weather", "arguments": ARGUMENTS}}
AS_CHAT = [
    {"role": "system", "content": "Be brief."},
    *QUESTION,
    {
        "role": "assistant",
        "reasoning": "Hm.",
        "content": "Checking.",
        "tool_calls": [PAST_CALL] * 2,
    },
    RESULT,
    RESULT,
]
NO_TOKEN = {"allowed_token_ids": [EOS], "min_tokens": 2}


@pytest.fixture
def claude(qwen):
    with anthropic.Anthropic(base_url=qwen.url, api_key="none", max_retries=0) as client:
        yield client.messages


def as_chat_tokens(server):
    return server.ok("/tokenize", messages=AS_CHAT, tools=TOOLS)["count"]


def test_a_response_streams_as_it_returns_and_can_be_sent_back(qwen):
    qwen.dictate(SCRIPT)
    responses = qwen.openai().responses
    request = {"model": "", "input": "Rain?", "instructions": "Be brief.", "tools": [FUNCTION]}
    whole = responses.create(**request)
    with responses.stream(**request) as stream:
        streamed = stream.get_final_response()
    for response in whole, streamed:
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text) == ("Hm.", "Checking.")
        assert [(call.name, call.arguments) for call in calls] == [("weather", ARGUMENTS)] * 2
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "wet"} for call in calls
    ]
    later = responses.create(**request | {"input": [*QUESTION, *whole.output, *results]})
    assert later.usage.input_tokens == as_chat_tokens(qwen)


def test_responses_and_their_events_fit_the_clients_types(qwen):
    qwen.dictate(SCRIPT)
    request = {"input": "Rain?", "tools": [FUNCTION]}
    Response.model_validate(qwen.ok("/v1/responses", **request))
    validate = pydantic.TypeAdapter(ResponseStreamEvent).validate_python
    for fields, ending in (
        ({}, "completed"),
        ({"max_output_tokens": 9}, "incomplete"),
        (NO_TOKEN, "failed"),
    ):
        events = list(map(validate, qwen.events("/v1/responses", **request, **fields)))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (events[0].type, events[-1].type) == ("response.created", f"response.{ending}")


def test_a_response_takes_a_schema_and_a_named_tool(server):
    class Forecast(pydantic.BaseModel):
        wet: bool

    responses, request = server.openai().responses, {"model": "tiny", "input": "Rain?"}
    assert responses.parse(**request, text_format=Forecast).output_parsed.wet in (True, False)
    choice = {"type": "function", "name": "weather"}
    (call,) = responses.create(**request, tools=[FUNCTION], tool_choice=choice).output
    assert set(json.loads(call.arguments)) == {"city"}
    assert responses.create(**request, extra_body={"guided_regex": "x"}).output_text == "x"
    with pytest.raises(openai.BadRequestError, match="n is not supported"):
        responses.create(**request, extra_body={"n": 2})
    with pytest.raises(openai.BadRequestError, match="previous_response_id is not supported"):
        responses.create(**request, previous_response_id="resp_1")


def test_a_message_streams_as_it_returns_and_can_be_sent_back(qwen, claude):
    qwen.dictate(SCRIPT)
    request = {"model": "", "system": "Be brief.", "tools": [TOOL]}
    whole = claude.create(**request, messages=QUESTION, max_tokens=300)
    with claude.stream(**request, messages=QUESTION, max_tokens=300) as stream:
        streamed = stream.get_final_message()
    for message in whole, streamed:
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, message.stop_reason) == (
            "Hm.",
            "Checking.",
            "tool_use",
        )
        assert [(call.name, call.input) for call in calls] == [("weather", {"city": "Oslo"})] * 2
    assert whole.usage.output_tokens == streamed.usage.output_tokens
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "wet"} for call in calls]
    turns = [{"role": "assistant", "content": whole.content}, {"role": "user", "content": results}]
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
