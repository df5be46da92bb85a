"""What `LLM.generate` and `LLM.chat` return, shaped as in vLLM."""

from dataclasses import dataclass

from stanchion.types.request import FinishReason


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    error: str | None = None  # why the unfinished outputs have the finish reason "error"
    finished: bool = True
