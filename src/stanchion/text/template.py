"""Renders chat templates in Jinja's sandbox, with the helpers that transformers provides."""

import io
import json
import logging
import threading
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.runtime
from jinja2.sandbox import ImmutableSandboxedEnvironment

from stanchion.checkpoint.folder import is_present, read_json
from stanchion.text.messages import ChatMessage
from stanchion.text.tokenizer import Tokenizer
from stanchion.types import limits
from stanchion.types.errors import InvalidRequestError, StartupError

log = logging.getLogger(__name__)

NAMES = "default", "tool_use"  # of the templates that are used
# Twice the largest body. Indenting nested JSON, or a loop in a loop, can multiply one's size.
MAX_PROMPT_CHARS = 2 * limits.MAX_BODY_BYTES
# Some templates scan the conversation again for each message, and a thread cannot be stopped.
MAX_LOOKUPS = 1 << 21


class TooLongError(InvalidRequestError):
    """No rearranging of the messages would help."""


class Allowance(threading.local):
    lookups = MAX_LOOKUPS  # that are left to the rendering on this thread

    def spend(self) -> None:
        self.lookups -= 1
        if self.lookups < 0:
            problem = f"the chat template needs over {MAX_LOOKUPS} steps for so long a conversation"
            raise TooLongError(problem, "messages")


_allowance = Allowance()


class BoundedSandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        _allowance.spend()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _allowance.spend()
        return super().getitem(obj, argument)


class GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _joined(parts: Iterable[str]) -> str:
    text = io.StringIO(newline="")
    for part in parts:
        if text.tell() + len(part) > MAX_PROMPT_CHARS:
            raise TooLongError(f"the prompt would exceed {MAX_PROMPT_CHARS} characters", "messages")
        text.write(part)
    return text.getvalue()


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, **layout)
    return encoder.encode(value) if indent is None else _joined(encoder.iterencode(value))


def _compile(source: str) -> jinja2.Template:
    environment = BoundedSandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.concat = _joined  # type: ignore[method-assign]
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(f"the chat template is broken at line {error.lineno}: {error}") from None


def _render(template: jinja2.Template, variables: dict[str, Any]) -> str:
    context = template.new_context(variables)
    try:
        return _joined(template.root_render_func(context))
    finally:
        # A macro refers to its context and to itself. Those cycles would keep the conversation.
        for value in context.vars.values():
            if isinstance(value, jinja2.runtime.Macro):
                vars(value).clear()


class ChatTemplate:
    """A model's templates by name: `default`, and perhaps `tool_use` for chats with tools."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self.sources = {name: sources[name] for name in NAMES if name in sources}
        self._templates = {name: _compile(source) for name, source in self.sources.items()}
        self._special_tokens = special_tokens

    @classmethod
    def load(cls, folder: Path, tokenizer: Tokenizer, override: str | None) -> "ChatTemplate":
        sources = _stored(folder, tokenizer) if override is None else {"default": _given(override)}
        return cls(sources, tokenizer.special_tokens)

    def fill(self, name: str, messages: list[ChatMessage], variables: Mapping[str, Any]) -> str:
        given = {**self._special_tokens, **variables, "messages": messages}
        _allowance.lookups = MAX_LOOKUPS
        try:
            return _render(self._templates[name], given)
        except TooLongError:
            raise
        except Exception as error:  # a template meets odd messages with any kind of error
            problem = f"the chat template refused the messages: {error}"
            raise InvalidRequestError(problem, "messages") from None


def _stored(folder: Path, tokenizer: Tokenizer) -> dict[str, str]:
    # macOS leaves a hidden companion beside each file that it copies to another file system.
    files = {path.stem: path for path in folder.glob("additional_chat_templates/[!.]*.jinja")}
    if is_present(folder / "chat_template.jinja"):
        files["default"] = folder / "chat_template.jinja"
    sources = {name: text for name, path in files.items() if is_jinja(text := _read(path))}
    return sources or _named(
        tokenizer.config.get("chat_template")
        or read_json(folder / "chat_template.json", required=False).get("chat_template")
        or {}
    )


def _named(stored: object) -> dict[str, str]:
    if isinstance(stored, str):
        return {"default": stored}
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {str(entry.get("name")): entry.get("template") for entry in stored}
    if isinstance(stored, dict) and all(isinstance(stored.get(name, ""), str) for name in NAMES):
        return stored
    raise StartupError(
        "chat_template in tokenizer_config.json or chat_template.json must be a string, "
        "or a list of objects with a name and a template"
    )


def _given(template: str) -> str:
    """Either the template itself or the path of its file."""
    return template if is_jinja(template) else _read(Path(template))


def _read(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise StartupError(f"the chat template {path} is not UTF-8; save it as that") from None
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read the chat template {path}: {error}") from None
    if not is_jinja(text):
        log.warning("The chat template %s is empty, or is not Jinja", path)
    return text


def is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
