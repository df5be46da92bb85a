"""Brings OpenAI-style messages into the form that chat templates expect."""

import json
from collections.abc import Mapping
from typing import Any

from stanchion.types import checks, limits
from stanchion.types.errors import InvalidRequestError

Message = dict[str, Any]

# The key that holds the text, for each kind of content part that has any.
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def normalise(messages: object, keep_developer: bool) -> list[Message]:
    listed = checks.items("messages", messages, limits.MAX_MESSAGES)
    if not listed:
        raise InvalidRequestError("messages must hold at least one message", "messages")
    conversation = [_message(f"messages[{i}]", message) for i, message in enumerate(listed)]
    if keep_developer or all(message["role"] != "developer" for message in conversation):
        return conversation
    instructions = [m["content"] for m in conversation if m["role"] in ("system", "developer")]
    rest = [m for m in conversation if m["role"] not in ("system", "developer")]
    return [{"role": "system", "content": "\n\n".join(instructions)}, *rest]


def _message(name: str, given: object) -> Message:
    if not isinstance(given, Mapping):
        raise checks.refuse(name, "an object", given)
    message = {key: value for key, value in given.items() if value is not None}
    checks.text(f"{name}.role", message.get("role"))
    message["content"] = _content(f"{name}.content", message.get("content", ""))
    reasoning = message.get("reasoning", message.get("reasoning_content"))
    if reasoning is not None:
        reasoning = checks.text(f"{name}.reasoning", reasoning)
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if calls := checks.items(f"{name}.tool_calls", message.pop("tool_calls", [])):
        message["tool_calls"] = [_tool_call(f"{name}.tool_calls", call) for call in calls]
    return message


def _content(name: str, content: object) -> str:
    if not isinstance(content, list):
        return checks.text(name, content)
    return "\n".join(_part(name, part) for part in content)


def _part(name: str, part: object) -> str:
    if not isinstance(part, Mapping):
        return checks.text(name, part)
    kind = str(part.get("type", "text"))
    if kind not in TEXT_PARTS:
        raise checks.refuse(name, "text, since the model takes nothing else", kind)
    return checks.text(name, part.get(TEXT_PARTS[kind]))


def _tool_call(name: str, call: object) -> Message:
    if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
        raise checks.refuse(name, "a list of objects that each have a function", call)
    arguments = call["function"].get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None  # clients replay a model's broken calls; the chat must go on
    function = {**call["function"], "arguments": arguments if isinstance(arguments, dict) else {}}
    return {**call, "function": function}
