"""Logprobs in the two forms of OpenAI's API."""

from collections.abc import Sequence
from typing import Any

from stanchion.text.tokenizer import Tokenizer
from stanchion.types.step import Drawn

LOWEST = -9999.0


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer, as_ids: bool) -> None:
        self._tokenizer, self._as_ids = tokenizer, as_ids

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else self._tokenizer.token_text(token)

    def completion(
        self, unscored: Sequence[int], scored: Sequence[Drawn], offset: int
    ) -> tuple[dict[str, list[Any]], int]:
        """Four arrays of equal length, and the text offset that follows them."""
        names = [self._name(token) for token in (*unscored, *(drawn.token for drawn in scored))]
        offsets = []
        for name in names:
            offsets.append(offset)
            offset += len(name)
        blanks = [None] * len(unscored)
        arrays: dict[str, list[Any]] = {
            "tokens": names,
            "token_logprobs": [*blanks, *(max(drawn.logprob, LOWEST) for drawn in scored)],
            "top_logprobs": [*blanks, *map(self._top_map, scored)],
            "text_offset": offsets,
        }
        return arrays, offset

    def _top_map(self, drawn: Drawn) -> dict[str, float]:
        top: dict[str, float] = {}
        pairs = zip(drawn.top_ids, drawn.top_logprobs, strict=True)
        for token, logprob in (*pairs, (drawn.token, drawn.logprob)):
            top.setdefault(self._name(token), max(logprob, LOWEST))  # of equal names, the best
        return top

    def chat(self, tokens: Sequence[Drawn]) -> dict[str, Any]:
        content = [
            self._entry(drawn.token, drawn.logprob)
            | {"top_logprobs": list(map(self._entry, drawn.top_ids, drawn.top_logprobs))}
            for drawn in tokens
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        spelled = list(self._tokenizer.token_bytes(token))
        return {"token": self._name(token), "logprob": max(logprob, LOWEST), "bytes": spelled}
