"""One choice of an admitted request, as the scheduler sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from stanchion.types.adapters import Adapter
from stanchion.types.pictures import Placement
from stanchion.types.step import Sampler

FinishReason = Literal["stop", "length", "abort", "error"]

ANY_TOKEN = -1  # every bit set


class Constraint(Protocol):
    def allowed(self, generated: Sequence[int]) -> int:
        """The tokens that may follow, as a bit set.

        The answer depends on `generated` alone. Drafts and replays ask again, out of order.
        It is a view, which is valid only during the call.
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
    salt: bytes = b""  # only requests with equal salts share pages
    priority: int = 0  # lower goes first
    keys: Sequence[bytes] = ()  # the prompt's page keys, made ahead so that its choices share them
    joined: Sequence[tuple[int, int]] = ()  # as in Span, in order; never cut nor resumed inside
    coordinates: bytes = b""  # the prompt's, as in Span; later tokens count on from the largest
    pictures: Sequence[Placement] = ()  # in order; none lies partly in a joined range
    adapter: Adapter | None = None
