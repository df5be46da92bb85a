"""A request's progress: the tokens that are known, against those that are computed."""

import hashlib
from array import array
from dataclasses import dataclass, field

from stanchion.core.drafts import Drafter
from stanchion.types.errors import RequestError
from stanchion.types.request import FinishReason, Request
from stanchion.types.step import Draw, Drawn, Span


class Sequence:
    def __init__(self, request: Request, arrival: int) -> None:
        self.request = request
        self.order = (request.priority, arrival)
        self.tokens = array("i", request.prompt)
        # The first position whose logits are still wanted. No cache hit may reach past it.
        self.next_row = len(self.tokens) - 1 if request.prompt_logprobs is None else 0
        self.computed = 0
        self.scheduled = 0  # computed, or in a step that is in flight
        self.in_flight = 0  # steps
        self.pages: list[int] = []
        self.published = 0  # leading pages that the prefix cache has been offered
        self.cached_tokens: int | None = None  # set when it first runs
        self.ended = False
        self.drafter = Drafter()
        self._keys: list[bytes] = []

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def gap(self) -> int:
        """Known tokens that no step has taken yet."""
        return max(0, len(self.tokens) - self.scheduled)

    @property
    def can_run_ahead(self) -> bool:
        """A step in flight samples its next token, and the draw after that needs only its place."""
        request = self.request
        is_sampling = self.scheduled == len(self.tokens)
        return is_sampling and self.generated + 1 < request.max_tokens and not request.constraints

    def key(self, page: int, page_size: int) -> bytes:
        """A full page's name in the prefix cache: a hash of the salt and all tokens to its end."""
        while (index := len(self._keys)) <= page:
            parent = self._keys[-1] if index else hashlib.sha256(self.request.salt).digest()
            tokens = self.tokens[index * page_size : (index + 1) * page_size]
            self._keys.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return self._keys[page]


@dataclass(frozen=True, slots=True)
class Work:
    """One sequence's part of a step."""

    sequence: Sequence
    span: Span
    draws: list[Draw]
    drafts: list[int]  # the span's last tokens, which are guesses


@dataclass(slots=True)
class Update:
    """What a step did for a sequence. A finish reason or an error makes it the last."""

    sequence: Sequence
    prompt_scores: list[Drawn] = field(default_factory=list)
    tokens: list[Drawn] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: RequestError | None = None
