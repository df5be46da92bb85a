"""One choice on its way to the caller: a replica's outputs in, text out."""

from stanchion.engine.admission import Job
from stanchion.engine.replica import Output
from stanchion.engine.reply import Delta, PackedTokens, Tokens
from stanchion.text.detokenizer import Detokenizer
from stanchion.text.formats.reader import ReplyReader
from stanchion.text.tokenizer import Tokenizer


class Generation:
    def __init__(self, index: int, job: Job, tokenizer: Tokenizer, arrived_at: float) -> None:
        self.index, self.job = index, job
        self.generated = 0
        self.replica = 0  # that it was last heard from, or was sent to
        self.arrived_at = arrived_at
        self.scheduled_at: float | None = None
        self.first_token_at: float | None = None
        self.last_token_at: float | None = None
        is_scored = job.request.prompt_logprobs is not None
        self._prompt_scores: Tokens = PackedTokens() if is_scored else []
        self._text = Detokenizer(job.text_rules, tokenizer)
        is_constrained = job.grammar is not None or job.plan.thinking_budget is not None
        self._reader = ReplyReader(job.plan, is_constrained)

    def advance(self, output: Output) -> Delta | None:
        """None while there is nothing to show yet."""
        self._prompt_scores.extend(output.prompt_scores)
        if not output.tokens and not output.finish_reason:
            return None
        delta = Delta(self.index, self.job, prompt_scores=self._prompt_scores)
        delta.cached_tokens, delta.vector = output.cached_tokens, output.vector
        self._prompt_scores = []
        params = self.job.params
        # Token by token, so that the result is the same however many a step brought.
        for drawn in output.tokens:
            self.generated += 1
            delta.tokens.append(drawn)
            delta.reasoning_tokens += self._reader.is_thinking
            is_stop_token = drawn.token in self.job.request.stop_tokens
            if is_stop_token and drawn.token in (params.stop_token_ids or ()):
                delta.stop_reason = drawn.token
            if not params.detokenize or (is_stop_token and not params.include_stop_str_in_output):
                continue
            may_stop = self.generated > params.min_tokens and not self._reader.is_in_live_call
            text, stop = self._text.push(drawn.token, may_stop)
            self._write(delta, text)
            if stop is not None:
                delta.finish_reason, delta.stop_reason = "stop", stop
                break
        delta.finish_reason = delta.finish_reason or output.finish_reason
        if delta.finish_reason:
            self._write(delta, self._text.flush())
            delta.pieces += self._reader.flush()
        return delta

    def close(self) -> None:
        self._reader.close()

    def _write(self, delta: Delta, text: str) -> None:
        delta.text += text
        delta.pieces += self._reader.feed(text)
