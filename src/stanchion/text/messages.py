"""Checks OpenAI-style messages, and rearranges them for templates that would lose some."""

import json
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from stanchion.text.attachments import IMAGE_PARTS, MARK, Attachment, kind_of, mark
from stanchion.types import checks, limits
from stanchion.types.errors import InvalidRequestError

ChatMessage = dict[str, Any]

# The key that holds the text, for each kind of content part that has any.
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
FILE_PARTS = ("document", "input_file")
INSTRUCTORS = ("system", "developer")


def normalise(messages: object, attached: list[Attachment] | None = None) -> list[ChatMessage]:
    """Each message's content becomes a string, and each call's arguments a JSON object's text.

    Each image moves to `attached`, and leaves its mark. Without that list, images are refused.
    """
    listed = checks.items("messages", messages, limits.MAX_MESSAGES)
    if not listed:
        raise InvalidRequestError("messages must hold at least one message", "messages")
    return [_message(f"messages[{i}]", message, attached) for i, message in enumerate(listed)]


def _message(name: str, given: object, attached: list[Attachment] | None) -> ChatMessage:
    if not isinstance(given, Mapping):
        raise checks.refuse(name, "an object", given)
    message = {key: value for key, value in given.items() if value is not None}
    checks.text(f"{name}.role", message.get("role"))
    message["content"] = _content(f"{name}.content", message, attached)
    reasoning = message.get("reasoning", message.get("reasoning_content"))
    if reasoning is not None:
        reasoning = checks.text(f"{name}.reasoning", reasoning)
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if calls := checks.items(f"{name}.tool_calls", message.pop("tool_calls", [])):
        message["tool_calls"] = [_tool_call(f"{name}.tool_calls", call) for call in calls]
    return message


def _content(name: str, message: ChatMessage, attached: list[Attachment] | None) -> str:
    content = message.get("content", "")
    if not isinstance(content, list):
        return checks.text(name, content)
    role = message["role"]
    texts = (_part(f"{name}[{i}]", part, role, attached) for i, part in enumerate(content))
    runs = groupby(texts, key=lambda text: bool(MARK.fullmatch(text)))
    return "".join(("" if are_images else "\n").join(run) for are_images, run in runs)


def _part(name: str, part: object, role: str, attached: list[Attachment] | None) -> str:
    if not isinstance(part, Mapping):
        return checks.text(name, part)
    kind, taken = kind_of(part), "text" if attached is None else "text and images"
    if kind in TEXT_PARTS:
        return checks.text(name, part.get(TEXT_PARTS[kind]))
    if kind in IMAGE_PARTS and attached is not None:
        attached.append(Attachment(name, part))
        return mark(len(attached) - 1)
    # A refusal would end the conversation for good, since a result stays in every later turn.
    if role == "tool" and kind in (*IMAGE_PARTS, *FILE_PARTS):
        noun = "image" if kind in IMAGE_PARTS else kind.removeprefix("input_")
        return f"[{noun} left out: this model reads only {taken}]"
    raise checks.refuse(name, f"{taken}, since the model takes nothing else", kind)


def _tool_call(name: str, call: object) -> ChatMessage:
    if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
        raise checks.refuse(name, "a list of objects that each have a function", call)
    checks.text(f"{name}.function.name", call["function"].get("name"))
    given = call["function"].get("arguments")
    try:
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        is_sound = isinstance(json.loads(text), dict)
    except (TypeError, ValueError, RecursionError):
        is_sound = False  # clients replay a model's broken calls; the chat must go on
    function = {**call["function"], "arguments": text if is_sound else "{}"}
    return {**call, "type": "function", "function": function}


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def with_instructions(messages: list[ChatMessage], text: str) -> list[ChatMessage]:
    """With `text` at the end of the opening system message."""
    first, *rest = messages
    if first["role"] not in INSTRUCTORS:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": paragraphs(first["content"], text)}, *rest]


def gather_instructions(messages: list[ChatMessage]) -> list[ChatMessage]:
    """With all system and developer messages as one, at the front."""
    texts = [message["content"] for message in messages if message["role"] in INSTRUCTORS]
    rest = [message for message in messages if message["role"] not in INSTRUCTORS]
    return [{"role": "system", "content": "\n\n".join(texts)}, *rest] if texts else messages


def settle_instructions(messages: list[ChatMessage]) -> list[ChatMessage]:
    """With one system message at most, at the front. A later one joins what was last said to the
    model, and does not move: the prompt's start would change, and miss the prefix cache.
    """
    runs: list[list[ChatMessage]] = []
    for message in messages:
        if message["role"] not in INSTRUCTORS:
            runs.append([message])
        elif runs and runs[-1][0]["role"] != "assistant":
            runs[-1].append(message)
        else:
            runs.append([message | {"role": "user" if runs else "system"}])
    return [run[0] | {"content": paragraphs(*(m["content"] for m in run))} for run in runs]


def take_turns(messages: list[ChatMessage]) -> list[ChatMessage]:
    """With neighbours of one role joined, and an empty reply wherever the user speaks twice."""
    runs: list[list[ChatMessage]] = []
    is_replying = False
    for message in messages:
        speaks = message["role"] in ("user", "assistant") and "tool_calls" not in message
        last = runs[-1][-1] if runs else {}
        if speaks and last.get("role") == message["role"] and "tool_calls" not in last:
            runs[-1].append(message)
            continue
        if message["role"] == "user" and is_replying:
            runs.append([{"role": "assistant", "content": ""}])
        is_replying = message["role"] == "user" if speaks else is_replying
        runs.append([message])
    return [run[-1] | {"content": paragraphs(*(m["content"] for m in run))} for run in runs]


def fold_instructions(messages: list[ChatMessage]) -> list[ChatMessage]:
    """With the opening system message as the start of the user's first."""
    first, *rest = messages
    if first["role"] != "system":
        return messages
    if not rest or rest[0]["role"] != "user":
        return [first | {"role": "user"}, *rest]
    return [rest[0] | {"content": paragraphs(first["content"], rest[0]["content"])}, *rest[1:]]
