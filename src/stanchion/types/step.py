"""The one kind of step, as the scheduler hands it to a worker."""

from dataclasses import dataclass
from typing import NamedTuple

LAST_SAMPLED = -3  # as a span's token, or a history's last: what the row before it sampled
SAMPLE = -1  # as a target: draw the token
NOT_FINITE = -1  # as a drawn token: the logits hold NaN or infinity
NO_TOKEN = -2  # as a drawn token: the mask allows nothing


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence, computed on top of its cached context."""

    start: int  # tokens already in the cache
    tokens: list[int]  # never empty
    pages: list[int]  # covers start + len(tokens)
    scored: int  # trailing rows that need logits; may be 0

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True, slots=True)
class Sampler:
    """The part of sampling that is fixed for a sequence. The defaults are greedy."""

    seed: int = 0  # unsigned, 64 bits
    choice: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    prompt_length: int = 0
    bias_ids: bytes = b""  # int32
    bias_values: bytes = b""  # float32

    @property
    def reads_history(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)


GREEDY = Sampler()


@dataclass(frozen=True, slots=True)
class Draw:
    """What to do with one row of logits: sample a token, or score the one that is given."""

    sampler: Sampler
    position: int  # of the token that the row predicts
    target: int  # that token, or SAMPLE
    top_logprobs: int
    history: bytes  # int32 tokens to penalise; those from `position` on are ignored
    mask: bytes  # bit i allows token i; empty allows all


class Drawn(NamedTuple):
    """A token with its raw logprob and rank, and the likeliest tokens, best first."""

    token: int
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


@dataclass(frozen=True, slots=True)
class Step:
    """Spans of distinct sequences, and a draw for each scored row, in the same order."""

    spans: list[Span]
    draws: list[Draw]

    def validate(self, page_size: int) -> None:
        for span in self.spans:
            if span.start < 0 or not span.tokens or not 0 <= span.scored <= len(span.tokens):
                raise ValueError("a span is empty, or scores rows that it lacks")
            if len(span.pages) * page_size < span.end:
                raise ValueError("a span's pages do not cover it")
        if len(self.draws) != sum(span.scored for span in self.spans):
            raise ValueError("each scored row needs one draw")
