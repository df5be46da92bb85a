"""What `LLM.embed`, `LLM.classify` and `LLM.score` return, shaped as in vLLM."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from stanchion.api.pooling.tasks import Scores, Vectors
from stanchion.llm.outputs import Finished

T = TypeVar("T")


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class PoolingRequestOutput(Generic[T]):
    request_id: str
    outputs: T
    prompt_token_ids: list[int]
    num_cached_tokens: int
    error: str | None = None  # why its vector is empty, or its score NaN
    finished: bool = True


def vector_of(task: Vectors, done: Finished) -> list[float]:
    return [] if done.error else next(task.results([done.choices[0].vector])).tolist()


def score_outputs(
    task: Scores, finished: Sequence[Finished]
) -> list[PoolingRequestOutput[ScoringOutput]]:
    outputs = []
    for source in task.sources:
        own = [finished[index] for index in source]
        has_failed = any(done.error for done in own)
        score = math.nan if has_failed else task.score([done.choices[0].vector for done in own])
        outputs.append(pooling_output(ScoringOutput(score), *own))
    return outputs


def pooling_output(outputs: T, *finished: Finished) -> PoolingRequestOutput[T]:
    return PoolingRequestOutput(
        request_id=finished[-1].request_id,
        outputs=outputs,
        prompt_token_ids=[token for done in finished for token in done.job.prompt],
        num_cached_tokens=sum(done.choices[0].cached_tokens for done in finished),
        error=next((done.error for done in finished if done.error), None),
    )
