"""The fields, and the envelope of the reply, that pooling routes share."""

import time
from abc import abstractmethod
from typing import Any, ClassVar

from stanchion.api.encoding import Json
from stanchion.api.responder import Result, reply_id
from stanchion.api.schemas import Body, Unsupported
from stanchion.api.served import ServedModel
from stanchion.engine.admission import Job, Options
from stanchion.engine.reply import Delta
from stanchion.types import checks, limits
from stanchion.types.errors import InvalidRequestError
from stanchion.types.pooling import ACTIVATION_KEYS, PoolingParams


class PoolingBody(Body, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        "stream": (False,),
        "chat_template": (),
        "mm_processor_kwargs": ({},),
        "instruction": ("",),
    }

    dimensions: int | None = None
    use_activation: bool | None = None
    normalize: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    cache_salt: str | None = None
    priority: int = 0
    request_id: str | None = None

    def params(self) -> PoolingParams:
        switches = (getattr(self, key) for key in ACTIVATION_KEYS)
        return PoolingParams(
            dimensions=self.dimensions,
            use_activation=next((each for each in switches if each is not None), None),
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
        )

    def options(self, model: ServedModel, field: str, add_special_tokens: bool = True) -> Options:
        adapter = model.adapter(self.model)
        return Options(field, add_special_tokens, self.cache_salt, self.priority, adapter=adapter)


def listed(field: str, given: Any) -> list[object]:
    """Of one text, one list of token ids, or a list of either."""
    if not isinstance(given, list) or (given and isinstance(given[0], int | float)):
        return [given]
    if not given:
        raise InvalidRequestError(f"{field} is empty", field)
    return checks.items(field, given, limits.MAX_PROMPTS)


class PoolingResponder(Result):
    id_prefix: ClassVar[str]

    def __init__(
        self, model: ServedModel, body: PoolingBody, jobs: list[Job], request_id: str | None
    ) -> None:
        id_ = reply_id(self.id_prefix, request_id or body.request_id)
        tokens = sum(len(job.prompt) for job in jobs)
        envelope = {
            "id": id_,
            "object": "list",
            "created": int(time.time()),
            "model": model.name(body.model),
            "system_fingerprint": model.fingerprint_of(jobs),
            "usage": {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens},
        }
        super().__init__(envelope)
        self.id, self.jobs = id_, jobs

    @abstractmethod
    def content(self, emitted: list[bytes]) -> Json:
        """From each job's vector."""

    def whole(self, choices: list[Delta]) -> Json:
        return super().whole(choices) | self.content([choice.vector for choice in choices])
