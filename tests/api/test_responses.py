"""/v1/responses, through OpenAI's client and in the shapes that Codex sends."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from stanchion.api.openai.responses.request import ResponsesBody, translate
from stanchion.api.openai.responses.tools import Toolbox
from tests.support.agents import (
    ARGUMENTS,
    CALL,
    NO_TOKEN,
    QUESTION,
    SCHEMA,
    SCRIPT,
    as_chat_tokens,
    call,
    prompt_of,
)

FUNCTION = {"type": "function", "name": "weather", "parameters": SCHEMA}
GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "[-+].*"}
CUSTOM = {"type": "custom", "name": "edit", "description": "Edits.", "format": GRAMMAR}
NAMESPACE = {
    "type": "namespace",
    "name": "sea",
    "description": "Salt.",
    "tools": [FUNCTION, CUSTOM],
}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
HOSTED = {"type": "web_search", "external_web_access": False}
PATCH = '+  "é"\\\n'
NO_THINKING = {"reasoning": {"effort": "none"}}
validate_event = pydantic.TypeAdapter(ResponseStreamEvent).validate_python


def prompt(server, **fields):
    body = ResponsesBody(**fields)
    return prompt_of(server, translate(body, Toolbox(body.tools)))


def output(server, **fields):
    """Without ids. A stream must agree with it, and both must fit the client's types."""
    request = {"input": "Rain?"} | NO_THINKING | fields
    whole = server.ok("/v1/responses", **request)
    Response.model_validate(whole)
    events = list(server.events("/v1/responses", **request))
    streamed = [
        event["item"] for event in events if validate_event(event).type.endswith("item.done")
    ]
    whole, streamed = (
        [{key: value for key, value in item.items() if not key.endswith("id")} for item in items]
        for items in (whole["output"], streamed)
    )
    assert whole == streamed
    return whole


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
    for fields, ending in (
        ({}, "completed"),
        ({"max_output_tokens": 9}, "incomplete"),
        (NO_TOKEN, "failed"),
    ):
        events = list(map(validate_event, qwen.events("/v1/responses", **request, **fields)))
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


def test_each_kind_of_tool_is_called_in_its_own_form(qwen):
    calls = (
        call("sea__weather", city="Oslo"),
        call("sea__edit", input=PATCH),
        call("tool_search", q=1),
    )
    qwen.dictate("".join(calls) + call("unknown"))
    done, sea = {"status": "completed"}, {"status": "completed", "namespace": "sea"}
    assert output(qwen, tools=[NAMESPACE, SEARCH]) == [
        sea | {"type": "function_call", "name": "weather", "arguments": ARGUMENTS},
        sea | {"type": "custom_tool_call", "name": "edit", "input": PATCH},
        done | {"type": "tool_search_call", "execution": "client", "arguments": {"q": 1}},
        done | {"type": "function_call", "name": "unknown", "arguments": "{}"},
    ]


def test_a_custom_calls_deltas_are_its_input(qwen):
    qwen.dictate(call("edit", input=PATCH))
    request = {"input": "Fix", "tools": [CUSTOM], "tool_choice": {"type": "custom", "name": "edit"}}
    events = list(qwen.events("/v1/responses", **request, **NO_THINKING))
    deltas = [(event["type"], event["delta"]) for event in events if "delta" in event]
    assert deltas == [("response.custom_tool_call_input.delta", PATCH)]


def test_the_model_sees_each_tool_as_a_function(qwen):
    shown = prompt(qwen, input="Rain?", tools=[NAMESPACE, FUNCTION])
    listed = shown.partition("<tools>")[2].partition("</tools>")[0].splitlines()
    weather, edit, plain = (json.loads(line)["function"] for line in listed)
    assert weather == {"name": "sea__weather", "description": "(sea: Salt.)", "parameters": SCHEMA}
    assert edit["description"] == "Edits.\n\nThe input must fit this regex grammar:\n[-+].*"
    assert (edit["name"], edit["parameters"]["required"]) == ("sea__edit", ["input"])
    assert plain == {"name": "weather", "parameters": SCHEMA}


def test_a_turn_sent_back_is_one_turn_whatever_the_order_of_its_items(qwen):
    qwen.dictate(f"<think>Hm.</think>One.{call('sea__edit', input='+')}Two.{CALL}")
    tools = [NAMESPACE, FUNCTION]
    said = qwen.ok("/v1/responses", input=QUESTION, tools=tools)["output"]
    picture = [{"type": "input_image", "image_url": "data:,"}]
    results = [
        {"type": "custom_tool_call_output", "call_id": said[2]["call_id"], "output": "edited"},
        {"type": "function_call_output", "call_id": said[4]["call_id"], "output": picture},
    ]
    assert prompt(qwen, input=QUESTION + said + results, tools=tools).endswith(
        "Rain?<|im_end|>\n<|im_start|>assistant\n<think>Hm.</think>One.\nTwo."
        f'<tool_call>sea__edit{{"input": "+"}}</tool_call><tool_call>weather{ARGUMENTS}</tool_call>'
        "<|im_end|>\n<|im_start|>tool\nedited<|im_end|>\n<|im_start|>tool\n"
        "[image left out: this model reads only text]<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("script", ["", "<think>Hm", "<think></think>"])
def test_a_reply_without_content_can_be_sent_back(qwen, script):
    qwen.dictate(script)
    said = qwen.ok("/v1/responses", input=QUESTION)["output"]
    assert prompt(qwen, input=QUESTION + said + QUESTION).count("<|im_start|>assistant") == 2


def test_tools_that_a_search_found_can_be_called(qwen):
    search = {"type": "tool_search_call", "call_id": "1", "arguments": {"q": "rain"}}
    found = {
        "type": "tool_search_output",
        "call_id": "1",
        "tools": [NAMESPACE | {"tools": [FUNCTION]}],
    }
    request = {"input": [*QUESTION, search, found, search, found], "tools": [SEARCH]}
    shown = prompt(qwen, **request)
    assert (shown.count('"sea__weather"'), shown.count("Tools found: sea__weather")) == (1, 2)
    qwen.dictate(call("sea__weather", city="Oslo"))
    assert output(qwen, **request)[0]["namespace"] == "sea"


def test_hosted_tools_are_left_out_with_one_line_in_the_log(qwen):
    qwen.dictate("No.")
    usages = [
        qwen.ok("/v1/responses", input="Rain?", tools=tools)["usage"]["input_tokens"]
        for tools in ([], [HOSTED], [FUNCTION], [HOSTED, FUNCTION])
    ]
    assert usages[0] == usages[1] < usages[2] == usages[3]
    assert qwen.log().count("left out of requests: 'web_search'") == 1


@pytest.mark.parametrize("mode", ["auto", "required"])
@pytest.mark.parametrize(
    "allowed, namespace",
    [
        ({"type": "function", "name": "weather"}, None),
        ({"type": "namespace", "name": "sea"}, "sea"),
    ],
)
def test_only_allowed_tools_are_called(qwen, mode, allowed, namespace):
    qwen.dictate(call("edit", input="+"))
    choice = {"type": "allowed_tools", "mode": mode, "tools": [allowed, HOSTED]}
    tools = [NAMESPACE | {"tools": [FUNCTION]}, FUNCTION, CUSTOM, HOSTED]
    item = output(qwen, tools=tools, tool_choice=choice, max_output_tokens=60, seed=0)[0]
    assert (item["name"], item.get("namespace")) == ("weather", namespace)


@pytest.mark.parametrize(
    "fields, name",
    [
        ({"tools": [HOSTED], "tool_choice": "required"}, "tools"),
        ({"tools": [HOSTED, FUNCTION], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [FUNCTION | {"type": "fn"}]}, "tools"),
        ({"tools": [FUNCTION, FUNCTION | {"parameters": {}}]}, "tools"),
        ({"tools": [NAMESPACE, FUNCTION | {"name": "sea__weather"}]}, "tools"),
        ({"tools": [NAMESPACE | {"tools": [NAMESPACE]}]}, "tools"),
        ({"tools": [NAMESPACE | {"name": "x" * 129}]}, "tools"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input"),
        ({"input": [{"type": "function_call"}]}, "input"),
        ({"metadata": {"a": "\ud83d"}}, "metadata"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(qwen, fields, name):
    error = qwen.post("/v1/responses", **{"input": "Rain?"} | fields).json()["error"]
    assert (error["code"], error["param"]) == (400, name)
