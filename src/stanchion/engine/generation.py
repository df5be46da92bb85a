"""One choice on its way to the caller: updates from the scheduler in, text out."""

from dataclasses import dataclass, field

from stanchion.core.sequence import Update
from stanchion.engine.admission import Job
from stanchion.text.detokenizer import Detokenizer
from stanchion.text.layout import ReplyReader
from stanchion.text.pieces import Piece
from stanchion.text.tokenizer import Tokenizer
from stanchion.types.request import FinishReason
from stanchion.types.step import Drawn


@dataclass(slots=True)
class Delta:
    """A choice's output since its last delta. The first one carries the prompt's scores."""

    index: int  # among all the reply's choices
    job: Job
    text: str = ""
    pieces: list[Piece] = field(default_factory=list)  # the text, sorted by the job's layout
    tokens: list[Drawn] = field(default_factory=list)
    prompt_scores: list[Drawn] = field(default_factory=list)  # from the second token on
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.pieces += later.pieces
        self.tokens += later.tokens
        self.reasoning_tokens += later.reasoning_tokens
        self.prompt_scores += later.prompt_scores
        self.cached_tokens = later.cached_tokens
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason


class Generation:
    def __init__(self, index: int, job: Job, tokenizer: Tokenizer, arrived_at: float) -> None:
        self.index, self.job = index, job
        self.generated = 0
        self.arrived_at = arrived_at
        self.scheduled_at: float | None = None
        self.first_token_at: float | None = None
        self.last_token_at: float | None = None
        self._prompt_scores: list[Drawn] = []
        self._text = Detokenizer(
            tokenizer,
            job.stop_strings,
            job.skipped_tokens,
            job.params.include_stop_str_in_output,
        )
        self._reader = ReplyReader(job.layout)

    def advance(self, update: Update) -> Delta | None:
        """None while there is nothing to show yet."""
        self._prompt_scores += update.prompt_scores
        if not update.tokens and not update.finish_reason:
            return None
        delta = Delta(self.index, self.job, prompt_scores=self._prompt_scores)
        delta.cached_tokens = update.sequence.cached_tokens or 0
        self._prompt_scores = []
        params = self.job.params
        # Token by token, so that the result is the same however many a step brought.
        for drawn in update.tokens:
            self.generated += 1
            delta.tokens.append(drawn)
            delta.reasoning_tokens += self._reader.is_thinking
            is_stop_token = drawn.token in update.sequence.request.stop_tokens
            if is_stop_token and drawn.token in (params.stop_token_ids or ()):
                delta.stop_reason = drawn.token
            if not params.detokenize or (is_stop_token and not params.include_stop_str_in_output):
                continue
            text, stop = self._text.push(drawn.token, self.generated > params.min_tokens)
            self._write(delta, text)
            if stop is not None:
                delta.finish_reason, delta.stop_reason = "stop", stop
                break
        delta.finish_reason = delta.finish_reason or update.finish_reason
        if delta.finish_reason:
            self._write(delta, self._text.flush())
            delta.pieces += self._reader.flush()
        return delta

    def _write(self, delta: Delta, text: str) -> None:
        delta.text += text
        delta.pieces += self._reader.feed(text)
