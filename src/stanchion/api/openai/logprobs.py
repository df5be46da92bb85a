"""Logprobs in the two forms of OpenAI's API, and in vLLM's."""

import bisect
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import TypeVar

from stanchion.api.encoding import Json
from stanchion.api.openai.spelling import TextCursor
from stanchion.engine.admission import Job
from stanchion.engine.logprobs import ranked
from stanchion.engine.reply import Delta, PackedTokens
from stanchion.text.tokenizer import Tokenizer
from stanchion.types.step import Drawn

T = TypeVar("T")

LOWEST = -9999.0
FEW_ENTRIES = 256  # a list of up to this many is quicker to write than a lazy array


def _listed(values: Iterator[T], entries: int) -> Iterable[T]:
    return list(values) if entries <= FEW_ENTRIES else values


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer, as_ids: bool) -> None:
        self.tokenizer, self._as_ids = tokenizer, as_ids

    def name(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else self.tokenizer.token_text(token)

    def top_map(self, drawn: Drawn) -> dict[str, float]:
        top: dict[str, float] = {}
        pairs = zip(drawn.top_ids, drawn.top_logprobs, strict=True)
        for token, logprob in (*pairs, (drawn.token, drawn.logprob)):
            top.setdefault(self.name(token), max(logprob, LOWEST))  # of equal names, the best
        return top

    def prompt(self, delta: Delta) -> Iterator[object]:
        """vLLM's prompt_logprobs. Nothing predicts the first token."""
        return chain([None], (ranked(drawn, self.tokenizer) for drawn in delta.prompt_scores))

    def chat(self, delta: Delta) -> Json:
        return {"content": _listed(map(self._chat_token, delta.tokens), delta.entries)}

    def _chat_token(self, drawn: Drawn) -> Json:
        top = _listed(map(self._entry, drawn.top_ids, drawn.top_logprobs), len(drawn.top_ids))
        return self._entry(drawn.token, drawn.logprob) | {"top_logprobs": top}

    def _entry(self, token: int, logprob: float) -> Json:
        spelled = list(self.tokenizer.token_bytes(token))
        return {"token": self.name(token), "logprob": max(logprob, LOWEST), "bytes": spelled}


class CompletionLogprobs:
    """One choice's four arrays, in which every offset points into its text.

    A token that starts inside held-back text waits with it, since a stop string may yet remove it.
    """

    def __init__(self, writer: LogprobWriter, job: Job, echoed_chars: int) -> None:
        self._writer, self._chars = writer, echoed_chars
        self._cursor = TextCursor(writer.tokenizer, echoed_chars, job.skipped_tokens)
        self._tokens, self._offsets = PackedTokens(), array("i")

    def advance(self, delta: Delta, echoed_offsets: "array[int]") -> Json:
        """`echoed_offsets` are those of the prompt's tokens, if the delta repeats it."""
        writer, (tokens, offsets) = self._writer, self._release(delta)
        first = delta.job.prompt[:1] if echoed_offsets else ()
        blank = [None] * len(first)  # nothing predicts a prompt's first token

        def scored() -> Iterator[Drawn]:
            return chain(delta.prompt_scores if first else (), islice(tokens, len(offsets)))

        names = map(writer.name, chain(first, (drawn.token for drawn in scored())))
        logprobs = chain(blank, (max(drawn.logprob, LOWEST) for drawn in scored()))
        entries = delta.entries + len(offsets)
        return {
            "tokens": _listed(names, entries),
            "token_logprobs": _listed(logprobs, entries),
            "top_logprobs": _listed(chain(blank, map(writer.top_map, scored())), entries),
            "text_offset": echoed_offsets + offsets,
        }

    def _release(self, delta: Delta) -> tuple[PackedTokens, "array[int]"]:
        """The unwritten tokens, and the offsets of those that can be written now."""
        tokens, offsets = self._tokens, self._offsets
        tokens.extend(delta.tokens)
        offsets += self._cursor.advance(drawn.token for drawn in delta.tokens)
        self._chars += len(delta.text)
        count = bisect.bisect_right(offsets, self._chars)
        if delta.finish_reason:
            return tokens, offsets[:count] + array("i", [self._chars]) * (len(offsets) - count)
        if count:
            self._tokens, self._offsets = PackedTokens(), offsets[count:]
            self._tokens.extend(islice(tokens, count, None))
        return tokens, offsets[:count]
