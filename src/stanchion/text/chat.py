"""Between a conversation and a model: the prompt to write, and what its reply may hold."""

import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stanchion.text import probes
from stanchion.text.attachments import Attachment, Placeholder, locate
from stanchion.text.dialect import Dialect
from stanchion.text.formats.choice import Evidence, choose
from stanchion.text.formats.plan import Calls, ReplyPlan, Start
from stanchion.text.formats.regions import Region
from stanchion.text.formats.table import LLAMA3_JSON
from stanchion.text.messages import (
    ChatMessage,
    fold_instructions,
    normalise,
    settle_instructions,
    take_turns,
    with_instructions,
)
from stanchion.text.template import ChatTemplate, TooLongError
from stanchion.text.tokenizer import Tokenizer
from stanchion.text.tool_schemas import ToolSpec
from stanchion.types.errors import InvalidRequestError

log = logging.getLogger(__name__)

Render = Callable[[list[ChatMessage]], str]

# Applied one after another, for as long as the template refuses or loses something.
REPAIRS = (list, settle_instructions, take_turns, fold_instructions)
# Put after the final message, to find where the template's closing text begins.
OPEN_END = "STANCHION_OPEN_END "
STAND_IN = re.compile(r"stanchion(\d{1,9})part", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Chat:
    messages: object
    tools: Sequence[ToolSpec] | None = None
    documents: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str
    plan: ReplyPlan  # of a reply without calls
    images: Sequence[Attachment | None] = ()  # for each placeholder, up to the last image's


class ChatFormat:
    """A parser that is None is picked from the model's files. Any thread may call it."""

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        self._template = template
        self._probers = probers = {name: probes.Prober(template, name) for name in template.sources}
        self.dialects = {name: prober.find_dialect() for name, prober in probers.items()}
        shown, files = "", "".join(template.sources.values()).replace('\\"', '"')
        for name, dialect in self.dialects.items():  # the one for tools is last
            shown = probers[name].shown_call(dialect) if dialect.shows_calls else ""
            if dialect.shows_tools and not dialect.shows_calls:
                files += " ".join(tokenizer.added_tokens.values())
        call = probes.NAME, {probes.KEY: probes.VALUE}
        evidence = Evidence(tokenizer.config.get("response_template"), call, shown, files)
        self.name, self.format, self._written = choose(evidence, tool_parser, reasoning_parser)
        for name, dialect in self.dialects.items():
            if self._written and probers[name].garbles_later_calls(dialect, self._written):
                self.dialects[name] = replace(dialect, shows_calls=False)
        self._has_warned = False

    @property
    def can_bound_thinking(self) -> bool:
        return bool(self.format.reasoning and self.format.reasoning.region.closer.spellings)

    def render(self, chat: Chat, placeholder: Placeholder | None = None) -> Prompt:
        """Without a placeholder, images are refused."""
        name = "tool_use" if chat.tools and "tool_use" in self.dialects else "default"
        if name not in self.dialects:
            raise InvalidRequestError(
                "the model has no chat template; give one with --chat-template", "messages"
            )
        if chat.continue_final_message and chat.add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt to be false",
                "continue_final_message",
            )
        dialect = self.dialects[name]
        variables = _variables(chat, dialect)
        is_respelled = chat.tools and dialect.needs_plain_schemas
        if is_respelled and not self._probers[name].render(dialect, probes.QUESTION, **variables):
            # It may fail on a flaw in what it would not have been shown.
            variables = _variables(chat, replace(dialect, needs_plain_schemas=False))
        attached, image = list[Attachment](), placeholder.spelling if placeholder else ""
        messages = normalise(chat.messages, attached if placeholder else None)
        messages = self._with_unshown(messages, variables, name)
        try:
            messages = dialect.arrange(messages, self._written or LLAMA3_JSON)
        except RecursionError:
            problem = "the arguments of a past call are nested too deeply"
            raise InvalidRequestError(problem, "messages") from None

        def render(turns: list[ChatMessage]) -> str:
            if chat.continue_final_message:
                turns = [*turns[:-1], turns[-1] | {"content": turns[-1]["content"] + OPEN_END}]
            text = self._template.fill(
                name, [dialect.spell(turn, image) for turn in turns], variables
            )
            return _cut_at_open_end(text) if chat.continue_final_message else text

        text, tail = _render_whole(render, messages, chat.continue_final_message)
        may_think = variables.get(dialect.thinking_switch or "enable_thinking") is not False
        is_resumed = dialect.resumes_after_results and messages[-1]["role"] == "tool"
        start = self._start(tail, may_think and not chat.continue_final_message, is_resumed)
        plan = ReplyPlan(self.format, start, not chat.continue_final_message)
        if not (placeholder and attached):
            return Prompt(text, plan)
        text, images = locate(text, placeholder.token, attached)
        return Prompt(text, plan, images)

    def plan(self, prompt: Prompt, calls: Calls | None, thinking_budget: int | None) -> ReplyPlan:
        format_ = self.format
        if thinking_budget is not None and not self.can_bound_thinking:
            problem = "thinking_token_budget needs a server started with --reasoning-parser"
            raise InvalidRequestError(problem, "thinking_token_budget")
        if calls and not calls.is_required and not format_.calls:
            raise InvalidRequestError(
                "tool_choice auto needs --tool-call-parser, since the model's chat template "
                "shows no known format; required and named tools work without it",
                "tool_choice",
            )
        if calls and not calls.is_required and calls.is_enforced and not self._written:
            raise InvalidRequestError(
                "the model's response_template does not show how to write a call, so under "
                "tool_choice auto no schema can be enforced; required and named tools work",
                "tool_choice",
            )
        if calls and calls.has_grammar:
            # Any model can be made to write a call, and the bare form takes the fewest tokens.
            format_ = replace(format_, calls=(self._written or LLAMA3_JSON,))
            format_ = format_ if self._written else replace(format_, drops_loose_text=False)
        if calls and calls.has_grammar and calls.may_answer:
            format_ = replace(format_, calls=(format_.calls[0].marked,))
        if prompt.plan.start not in ("reasoning", "before reasoning"):
            thinking_budget = None
        return replace(prompt.plan, format=format_, calls=calls, thinking_budget=thinking_budget)

    def _with_unshown(
        self, messages: list[ChatMessage], variables: Mapping[str, Any], name: str
    ) -> list[ChatMessage]:
        """What the template has no place for goes into the system message."""
        dialect = self.dialects[name]
        documents, tools = _items(variables["documents"]), _items(variables["tools"])
        if documents and not self._probers[name].shows_documents(dialect, documents, variables):
            messages = with_instructions(messages, f"Documents:\n{_listed(documents)}")
        if not tools or dialect.shows_tools:
            return messages
        if self._written:
            example = self._written.write([("tool_name", {"parameter": "value"})])
            text = f"You may call these tools:\n{_listed(tools)}\n\nTo call one, write:\n{example}"
            return with_instructions(messages, text)
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "The chat template ignores tools, so the model is never told of them; "
                "--chat-template can give it one that lists them"
            )
        return messages

    def _start(self, tail: str, may_think: bool, is_resumed: bool) -> Start:
        """`tail` is the end of the prompt, which holds nothing that the user wrote."""
        reasoning, content = self.format.reasoning, self.format.content
        if reasoning and _is_open(reasoning.region, tail):
            return "reasoning"
        if content and _is_open(content, tail):
            return "content"
        if reasoning is None or not may_think:
            return "after reasoning"
        if any(not tail[m.end() :].strip() for m in reasoning.region.closer.regex.finditer(tail)):
            return "after reasoning"
        # Only a turn's start implies thinking. Further on, the answer would be taken for it.
        return "reasoning" if reasoning.is_implied and not is_resumed else "before reasoning"


def _is_open(region: Region, text: str) -> bool:
    opened = max((found.end() for found in region.opener.regex.finditer(text)), default=None)
    return opened is not None and not region.closer.regex.search(text, opened)


def _items(variable: object) -> Sequence[object]:
    return variable if isinstance(variable, list | tuple) else [variable] if variable else []


def _listed(items: Sequence[object]) -> str:
    return "\n".join(json.dumps(item, ensure_ascii=False, default=str) for item in items)


def overlay(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Template variables, of which the later win. All names of the thinking switch count as one."""
    variables: dict[str, Any] = {}
    for layer in layers:
        if not layer.keys().isdisjoint(probes.THINKING_SWITCHES):
            variables = {k: v for k, v in variables.items() if k not in probes.THINKING_SWITCHES}
        variables |= layer
    return variables


def _variables(chat: Chat, dialect: Dialect) -> dict[str, Any]:
    variables = {**chat.variables, "add_generation_prompt": chat.add_generation_prompt}
    variables["documents"] = chat.documents or variables.get("documents")
    variables["tools"] = dialect.spell_tools(chat.tools) if chat.tools else variables.get("tools")
    asked = (variables[name] for name in probes.THINKING_SWITCHES if name in variables)
    if dialect.thinking_switch and (switch := next(asked, None)) is not None:
        variables.setdefault(dialect.thinking_switch, switch)
    return variables


def _render_whole(render: Render, messages: list[ChatMessage], continues: bool) -> tuple[str, str]:
    """A prompt that lacks nothing, and the part of it that follows the conversation.

    Both are found on an outline, in which a numbered word stands in for each text and call.
    """
    outline, parts = _outline(messages, continues)
    lost: str | None = None
    repaired = messages
    for repair in REPAIRS:
        outline, repaired = repair(outline), repair(repaired)
        try:
            drawn = render(outline)
        except TooLongError:
            raise
        except InvalidRequestError:
            continue
        found = list(STAND_IN.finditer(drawn))
        if missing := set(range(len(parts))) - {int(word[1]) for word in found}:
            lost = lost or parts[min(missing)]
            continue
        text, tail = render(repaired), drawn[found[-1].end() if found else 0 :]
        return text, tail if text.endswith(tail) else _after(text, repaired[-1])
    text = render(messages)  # the template's own complaint, if it has one, is the clearest
    if lost:
        raise InvalidRequestError(f"the chat template would leave out {lost}", "messages")
    return text, _after(text, messages[-1])


def _outline(messages: list[ChatMessage], continues: bool) -> tuple[list[ChatMessage], list[str]]:
    parts: list[str] = []

    def stand_in(part: str) -> str:
        parts.append(part)
        return f"stanchion{len(parts) - 1}part"

    outline = [dict(message) for message in messages]
    is_reply = continues and outline[-1]["role"] == "assistant"
    for message in outline[:-1] if is_reply else outline:
        if message["content"].strip():
            message["content"] = stand_in(f"a message of the role {message['role'][:100]!a}")
        if "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": {"name": stand_in("a tool call"), "arguments": "{}"}}
                for call in message["tool_calls"]
            ]
    return outline, parts


def _after(text: str, message: ChatMessage) -> str:
    """For a template whose ending depends on what was said."""
    said = "" if message["role"] == "assistant" else message["content"].strip()
    return text.rpartition(said)[2] if said and said in text else text.rstrip()[-32:]


def _cut_at_open_end(text: str) -> str:
    head, found, tail = text.rpartition(OPEN_END.strip())
    if not found:
        raise InvalidRequestError(
            "continue_final_message is set, but the chat template drops the final message",
            "continue_final_message",
        )
    # A template that trimmed the marker's space would have trimmed the message's too.
    return head if tail.startswith(" ") else head.rstrip()
