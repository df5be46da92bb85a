"""Renders chat templates in Jinja's sandbox, with the helpers that transformers provides."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from stanchion.folder import read_json
from stanchion.text.messages import normalise
from stanchion.text.tokenizer import Tokenizer
from stanchion.types.errors import InvalidRequestError, StartupError

log = logging.getLogger(__name__)

# Put after the final message, to find where the template's closing text begins.
OPEN_END = "STANCHION_OPEN_END "


@dataclass(frozen=True, slots=True)
class Chat:
    messages: object
    tools: Sequence[Mapping[str, Any]] | None = None
    documents: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)


class GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(f"the chat template is broken at line {error.lineno}: {error}") from None


class ChatTemplate:
    """A model's templates by name: `default`, and perhaps `tool_use` for chats with tools."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self.sources = {name: sources[name] for name in ("default", "tool_use") if name in sources}
        self._templates = {name: _compile(source) for name, source in self.sources.items()}
        self._special_tokens = special_tokens
        self._is_blind_to_tools = not any(re.search(r"\btools\b", s) for s in sources.values())

    @classmethod
    def load(cls, folder: Path, tokenizer: Tokenizer, override: str | None) -> "ChatTemplate":
        sources = _stored(folder, tokenizer) if override is None else {"default": _given(override)}
        return cls(sources, tokenizer.special_tokens)

    def render(self, chat: Chat) -> str:
        name = "tool_use" if chat.tools and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise InvalidRequestError(
                "the model has no chat template; give one with --chat-template", "messages"
            )
        if chat.continue_final_message and chat.add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt to be false",
                "continue_final_message",
            )
        if chat.tools and self._is_blind_to_tools:
            self._is_blind_to_tools = False  # once is enough
            log.warning(
                "The chat template ignores tools, so the model is never told of them; "
                "--chat-template can give it one that lists them"
            )
        source = self.sources[name]
        messages = normalise(chat.messages, "'developer'" in source or '"developer"' in source)
        if chat.continue_final_message:
            messages[-1]["content"] += OPEN_END
        variables = {**self._special_tokens, **chat.variables, "messages": messages}
        variables |= {"tools": chat.tools, "documents": chat.documents}
        variables["add_generation_prompt"] = chat.add_generation_prompt
        try:
            text = self._templates[name].render(variables)
        except Exception as error:  # a template meets odd messages with any kind of error
            problem = f"the chat template refused the messages: {error}"
            raise InvalidRequestError(problem, "messages") from None
        return _cut_at_open_end(text) if chat.continue_final_message else text


def _cut_at_open_end(text: str) -> str:
    head, found, tail = text.rpartition(OPEN_END.strip())
    if not found:
        raise InvalidRequestError(
            "continue_final_message is set, but the chat template drops the final message",
            "continue_final_message",
        )
    # A template that trimmed the marker's space would have trimmed the message's too.
    return head if tail.startswith(" ") else head.rstrip()


def _stored(folder: Path, tokenizer: Tokenizer) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: path.read_text("utf-8") for name, path in files.items()}
    stored = tokenizer.config.get("chat_template") or read_json(
        folder / "chat_template.json", required=False
    ).get("chat_template")
    if isinstance(stored, list):
        return {entry["name"]: entry["template"] for entry in stored}
    return {"default": stored} if isinstance(stored, str) else dict(stored or {})


def _given(template: str) -> str:
    """Either the template itself or the path of its file."""
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read the chat template {template}: {error}") from None
