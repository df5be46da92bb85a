"""Turns the engine's choices into what `LLM` returns."""

from typing import NamedTuple

from stanchion.engine.admission import Job
from stanchion.engine.logprobs import ranked
from stanchion.engine.reply import Delta
from stanchion.text.tokenizer import Tokenizer
from stanchion.types.outputs import CompletionOutput, RequestOutput


class Finished(NamedTuple):
    request_id: str
    job: Job
    choices: list[Delta]
    error: str | None


def request_output(finished: Finished, own_tokenizer: Tokenizer) -> RequestOutput:
    request_id, job, choices, error = finished
    tokenizer = own_tokenizer if job.params.detokenize else None
    is_scored = job.params.prompt_logprobs is not None
    scores = (ranked(drawn, tokenizer) for drawn in choices[0].prompt_scores)
    return RequestOutput(
        request_id=request_id,
        prompt=job.text,
        prompt_token_ids=list(job.prompt),
        prompt_logprobs=[None, *scores] if is_scored else None,
        outputs=[_completion(choice, tokenizer) for choice in choices],
        num_cached_tokens=choices[0].cached_tokens,
        error=error,
    )


def _completion(choice: Delta, tokenizer: Tokenizer | None) -> CompletionOutput:
    is_scored = choice.job.params.logprobs is not None
    return CompletionOutput(
        index=choice.index,
        text=choice.text,
        token_ids=[drawn.token for drawn in choice.tokens],
        cumulative_logprob=sum(drawn.logprob for drawn in choice.tokens) if is_scored else None,
        logprobs=[ranked(drawn, tokenizer) for drawn in choice.tokens] if is_scored else None,
        finish_reason=choice.finish_reason or "error",
        stop_reason=choice.stop_reason,
    )
