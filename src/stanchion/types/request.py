"""One choice of an admitted request, as the scheduler sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from stanchion.types.step import Sampler

FinishReason = Literal["stop", "length", "abort", "error"]

ANY_TOKEN = -1  # every bit set


class Constraint(Protocol):
    def allowed(self, generated: Sequence[int]) -> int:
        """The tokens that may follow, as a bit set.

        The answer depends on `generated` alone. Drafts and replays ask again, out of order.
        """


@dataclass(frozen=True, slots=True)
class Request:
    prompt: Sequence[int]  # never empty
    sampler: Sampler
    max_tokens: int  # fits the context; 0 only scores the prompt
    stop_tokens: frozenset[int] = frozenset()
    constraints: tuple[Constraint, ...] = ()
    top_logprobs: int = 0
    prompt_logprobs: int | None = None  # how many top tokens; None leaves the prompt unscored
    salt: bytes = b""
    priority: int = 0  # lower goes first
