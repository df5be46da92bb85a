"""The model as every API sees it: its names, its defaults and its prompts."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

import stanchion
from stanchion.api.body import convert
from stanchion.api.config import ServerConfig
from stanchion.api.pictures.prompt import PicturePrompts
from stanchion.api.schemas import Body, ChatBody
from stanchion.checkpoint.identity import digest, scores_digest
from stanchion.engine.admission import Encoded, Job
from stanchion.engine.engine import Engine
from stanchion.engine.pooling import PoolingAdmission
from stanchion.text.attachments import Placeholder
from stanchion.text.chat import Chat, ChatFormat, Prompt, overlay
from stanchion.types import checks, limits
from stanchion.types.adapters import Adapter
from stanchion.types.errors import InvalidRequestError, NotFoundError

log = logging.getLogger(__name__)

B = TypeVar("B", bound=Body)


class ServedModel:
    """It never changes, so any thread may use it."""

    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        self.engine, self.config, text = engine, config, engine.text
        self.names = config.served_model_name or (engine.config.model,)
        self.sampling_defaults = text.sampling_defaults | config.sampling_overrides
        if self.sampling_defaults:
            log.info("Sampling defaults for what a request leaves out: %s", self.sampling_defaults)
        parsers = config.tool_call_parser, config.reasoning_parser
        self.chat_format = ChatFormat(text.template, text.tokenizer, *parsers)
        log.info("Reply format: %s", self.chat_format.name)
        self.pictures = PicturePrompts.of(engine)
        causes = digest(
            text.digest,
            scores_digest(engine.worker_config),
            [self.sampling_defaults, config.default_chat_template_kwargs],
            self.chat_format.name,
        )
        self._pooling = text.pooling and PoolingAdmission(engine.admission, text.pooling, text)
        self.fingerprint = f"stanchion-{stanchion.__version__}-{causes[:12]}"

    @property
    def pooling(self) -> PoolingAdmission:
        if not self._pooling:
            raise InvalidRequestError(
                "this model generates text; serve one that embeds or classifies, "
                "or start this one with --runner pooling",
                "model",
            )
        return self._pooling

    @property
    def takes_pictures(self) -> bool:
        return self.pictures is not None

    @property
    def placeholder(self) -> Placeholder | None:
        return self.pictures.placeholder if self.pictures else None

    def render(self, body: ChatBody) -> Prompt:
        defaults, effort = self.config.default_chat_template_kwargs, body.reasoning_effort
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        variables = overlay(defaults, implied if effort else {}, body.chat_template_kwargs)
        ending = body.add_generation_prompt, body.continue_final_message
        chat = Chat(body.messages, body.tools, body.documents, *ending, variables)
        return self.chat_format.render(chat, self.placeholder)

    def with_images(
        self, prompt: Prompt, add_special_tokens: bool, settings: Mapping[str, Any] | None
    ) -> Encoded | None:
        """None for a prompt that is only its text. `settings` are its mm_processor_kwargs."""
        if not (self.pictures and prompt.images):
            return None
        tokenize = partial(self.tokenize, "messages", add_special_tokens=add_special_tokens)
        return self.pictures.encode(prompt, tokenize, settings or {})

    def tokenize(self, field: str, text: str, add_special_tokens: bool) -> list[int]:
        """For a text that need not fit the context."""
        most = max(limits.MAX_TOKENIZE_CHARS, 8 * self.engine.admission.max_length)
        if len(checks.text(field, text)) > most:
            problem = f"{field} has {len(text)} characters; the limit is {most}"
            raise InvalidRequestError(problem, field)
        return self.engine.text.tokenizer.encode(text, add_special_tokens)

    def parse(self, fields: dict[str, Any], schema: type[B]) -> B:
        for name, harmless in schema.unsupported.items():
            if fields.get(name) not in (None, *harmless):
                raise InvalidRequestError(f"{name} is not supported", name)
        body = convert(fields, schema)
        self.adapter(body.model)
        return body

    def name(self, asked: str | None) -> str:
        """The one that a reply gives. An adapter may have been unloaded since `parse`."""
        return asked or self.names[0]

    def adapter(self, asked: str | None) -> Adapter | None:
        """None for the base model. Raises NotFoundError."""
        if not asked or asked in self.names:
            return None
        if named := self.engine.adapters.named.get(asked):
            return named.adapter
        problem = f"the model {asked[:200]!a} does not exist; use {self.names[0]}"
        raise NotFoundError(problem, "model")

    def fingerprint_of(self, jobs: list[Job]) -> str:
        """Of all that their results depend on, beside the request."""
        adapter = jobs[0].request.adapter if jobs else None
        return self.fingerprint + (f"-{adapter.digest.hex()[:12]}" if adapter else "")
