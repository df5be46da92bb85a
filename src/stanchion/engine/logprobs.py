"""Logprobs in vLLM's form: for each position, a map from token id to Logprob."""

from stanchion.text.tokenizer import Tokenizer
from stanchion.types.outputs import Logprob
from stanchion.types.step import Drawn


def ranked(drawn: Drawn, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    """The actual token first, and then the likeliest."""
    entries = {drawn.token: (drawn.logprob, drawn.rank)}
    for rank, (token, logprob) in enumerate(zip(drawn.top_ids, drawn.top_logprobs, strict=True), 1):
        entries[token] = (logprob, rank)
    return {
        token: Logprob(logprob, rank, tokenizer.token_text(token) if tokenizer else None)
        for token, (logprob, rank) in entries.items()
    }
