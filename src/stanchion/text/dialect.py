"""The form in which a chat template wants a conversation, and how to bring one into it."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from stanchion.text.attachments import FENCE, as_parts, spelled_out
from stanchion.text.formats.marks import Mark
from stanchion.text.formats.regions import CallFormat
from stanchion.text.formats.table import NINE_CHARACTERS
from stanchion.text.messages import ChatMessage, gather_instructions, paragraphs
from stanchion.text.tool_schemas import ToolSpec, plain_tool, whole_tool, with_single_types


@dataclass(frozen=True, slots=True)
class Dialect:
    """The defaults are transformers' conventions. `probes.find_dialect` finds the departures."""

    content_as_parts: bool = False
    arguments_as_text: bool = False
    null_beside_calls: bool = False  # as the content of a turn that only calls
    short_ids: bool = False
    one_call_a_turn: bool = False
    text_beside_calls: Literal["same turn", "own turn", "result"] = "same turn"
    shows_calls: bool = True
    shows_results: bool = True
    shows_tools: bool = True
    shows_images: bool = False  # that come as parts of a user's message
    resumes_after_results: bool = False  # the turn that called goes on, and no new one opens
    needs_whole_tools: bool = False  # each with a description and parameters
    needs_single_types: bool = False  # and no list of them, for a parameter
    needs_plain_schemas: bool = False  # it would not show what a parameter's $ref points to
    has_developer: bool = False
    reasoning_key: str = "reasoning_content"
    thinking_switch: str | None = None

    def arrange(self, messages: list[ChatMessage], calls: CallFormat) -> list[ChatMessage]:
        """In turns that the template will show. `calls` writes the calls that it will not."""
        if not self.has_developer and any(m["role"] == "developer" for m in messages):
            messages = gather_instructions(messages)
        messages = list(_in_call_order(_with_calls_joined(messages)))
        if ids := calls.ids or (NINE_CHARACTERS if self.short_ids else None):
            messages = list(_with_ids(messages, ids))
        if not self.shows_calls:
            messages = [_with_calls_as_text(message, calls) for message in messages]
        arranged: list[ChatMessage] = []
        for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
            if is_result and arranged:
                arranged[-1:] = self._with_results(arranged[-1], list(run))
            else:
                arranged += run
        return [turn for message in arranged for turn in self._apart(message)]

    def _with_results(self, caller: ChatMessage, results: list[ChatMessage]) -> list[ChatMessage]:
        calls = caller.get("tool_calls", [])
        if calls and caller["content"].strip() and self.text_beside_calls == "result":
            said = f"(You said: {caller['content'].strip()})"
            results[0] = results[0] | {"content": paragraphs(said, results[0]["content"])}
            caller = caller | {"content": ""}
        if len(calls) < 2 or not self.one_call_a_turn:
            return [caller, *results]
        # A result follows the call with its id, or else the call in its place.
        places, turns = _places(caller), [[turn] for turn in _one_call_each(caller)]
        for place, result in enumerate(results):
            place = places.get(str(result.get("tool_call_id")), min(place, len(calls) - 1))
            turns[place].append(result)
        return [message for turn in turns for message in turn]

    def _apart(self, message: ChatMessage) -> list[ChatMessage]:
        if message["role"] == "tool" and not self.shows_results:
            return [{"role": "user", "content": f"The tool returned:\n{message['content']}"}]
        if "tool_calls" not in message:
            return [message]
        said = []
        if self.text_beside_calls != "same turn":
            if message["content"].strip():
                said = [{"role": message["role"], "content": message["content"]}]
            message = message | {"content": ""}
        return said + (_one_call_each(message) if self.one_call_a_turn else [message])

    def spell(self, message: ChatMessage, image: str = "") -> ChatMessage:
        """With each value in the type that the template takes.

        Many templates drop or refuse the images of other roles, so those become the text `image`.
        """
        spelled, text = dict(message), message["content"]
        if "reasoning_content" in message:
            spelled[self.reasoning_key] = message["reasoning_content"]
        if FENCE in text and self.shows_images and message["role"] == "user":
            spelled["content"] = list(as_parts(text))
        else:
            text = spelled_out(text, image)
            spelled["content"] = [{"type": "text", "text": text}] if self.content_as_parts else text
        if "tool_calls" in message and self.null_beside_calls and not text.strip():
            spelled["content"] = None
        if "tool_calls" in message and not self.arguments_as_text:
            spelled["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": _arguments(call)}}
                for call in message["tool_calls"]
            ]
        return spelled

    def spell_tools(self, tools: Sequence[ToolSpec]) -> Sequence[ToolSpec]:
        tools = list(map(plain_tool, tools)) if self.needs_plain_schemas else tools
        tools = list(map(whole_tool, tools)) if self.needs_whole_tools else tools
        return list(map(with_single_types, tools)) if self.needs_single_types else tools


def _arguments(call: ChatMessage) -> Any:
    return json.loads(call["function"]["arguments"])


def _places(caller: ChatMessage) -> dict[str, int]:
    calls = caller.get("tool_calls", ())
    return {str(call["id"]): place for place, call in enumerate(calls) if call.get("id")}


def _with_calls_joined(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    """Templates take results for those of the turn before, but some clients send a turn a call."""
    for has_calls, group in groupby(messages, lambda message: "tool_calls" in message):
        first, *rest = run = list(group)
        if has_calls and rest:
            keys = "content", "reasoning", "reasoning_content"
            texts = {key: paragraphs(*(message.get(key, "") for message in run)) for key in keys}
            calls = [call for message in run for call in message["tool_calls"]]
            run = [first | {key: text for key, text in texts.items() if text}]
            run[0]["tool_calls"] = calls
        yield from run


def _in_call_order(messages: Iterable[ChatMessage]) -> Iterator[ChatMessage]:
    """Most templates show no ids, so only its place says which call a result answers."""
    places: dict[str, int] = {}
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if not is_result:
            places = _places(run[-1])
        elif all(str(result.get("tool_call_id")) in places for result in run):
            run.sort(key=lambda result: places[str(result.get("tool_call_id"))])
        yield from run


def _one_call_each(message: ChatMessage) -> list[ChatMessage]:
    first, *rest = message["tool_calls"]
    later = [{"role": message["role"], "content": "", "tool_calls": [call]} for call in rest]
    return [message | {"tool_calls": [first]}, *later]


def _with_calls_as_text(message: ChatMessage, format_: CallFormat) -> ChatMessage:
    rest = dict(message)
    calls = [(call["function"]["name"], _arguments(call)) for call in rest.pop("tool_calls", ())]
    return rest | {"content": paragraphs(rest["content"], format_.write(calls))} if calls else rest


def _with_ids(messages: list[ChatMessage], form: Mark) -> Iterator[ChatMessage]:
    """Numbered through the conversation, so that a longer one has the same start."""
    renamed: dict[str, str] = {}
    count = 0
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            given, own = str(call.get("id")), form.write(name=call["function"]["name"], index=count)
            renamed[given] = given if form.regex.fullmatch(given) else own
            calls.append(call | {"id": renamed[given]})
            count += 1
        if message["role"] == "tool":
            unknown = form.write(name=message.get("name", "unknown"), index=count)
            yield message | {"tool_call_id": renamed.get(str(message.get("tool_call_id")), unknown)}
        else:
            yield message | ({"tool_calls": calls} if calls else {})
