"""Grammars as constraints on the next token, whose masks can be made on several threads."""

import time
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from stanchion.text.grammar.compiler import Grammar
from stanchion.text.trail import Trail
from stanchion.types.request import Request

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher


class FollowsGrammar:
    """A constraint for one choice. `ends` is the bit set of the tokens that finish a reply."""

    def __init__(self, grammar: Grammar, ends: int, ends_late: bool) -> None:
        self._grammar, self._ends, self._ends_late = grammar, ends, ends_late
        self._matcher: LLMatcher | None = None
        self._trail = Trail()
        self._free = array("i")  # lengths after which the grammar forced no text
        self.prepared = b""  # the matcher's bitmask, if that was made ahead

    def allowed(self, generated: Sequence[int]) -> int:
        matcher = self.move_to(generated)
        bitmask, self.prepared = self.prepared or matcher.compute_bitmask(), b""
        if matcher.is_error():
            # Not raised, since only a draft may have come this way.
            self._grammar.note_dead_end(matcher.get_error())
            return 0
        if len(generated) not in self._free[-1:] and not matcher.compute_ff_bytes():
            self._free.append(len(generated))
        text = int.from_bytes(bitmask, "little") & ~self._ends
        may_end = matcher.is_accepting() and not (self._ends_late and text)
        return text | self._ends if may_end else text

    def move_to(self, generated: Sequence[int]) -> "LLMatcher":
        """Take back the drafts that were rejected, and take in what is new."""
        consumed, matcher = len(self._trail.tokens), self._matcher
        kept = self._trail.follow(generated)
        if matcher is not None and kept == consumed == len(generated):
            return matcher
        self._matcher, self.prepared = None, b""  # if this raises, the next call starts over
        if kept < consumed:
            del self._free[bisect_right(self._free, kept) :]
            kept = self._free[-1] if self._free else 0
            may_roll_back = kept and not self._grammar.rules.names_tokens
            matcher = _rolled_back(matcher, consumed - kept) if matcher and may_roll_back else None
        if matcher is None:
            matcher, kept = self._grammar.new_matcher(), 0
        for token in self._trail.tokens[kept:]:
            matcher.compute_ff_bytes()  # as each mask did: a rule's max_tokens counts from there
            matcher.consume_token(token)
        self._matcher = matcher
        return matcher


def _rolled_back(matcher: "LLMatcher", count: int) -> "LLMatcher | None":
    """To a place where no text is forced. A dead end cannot be, nor can a few kinds of Lark rule.

    llguidance 1.9 keeps its last mask through a rollback, and gives it again wherever its lexer
    looks the same: a key would get the mask of a rejected value. Only a mask at such a place
    replaces it.
    """
    if not matcher.rollback(count):
        return None
    matcher.compute_bitmask()
    return matcher


class MaskThreads:
    def __init__(self, count: int, vocab_size: int) -> None:
        self.count, self._words = count, -(-vocab_size // 32)
        self._waited = 0.0

    @cached_property
    def _executor(self) -> "LLExecutor":
        import llguidance

        return llguidance.LLExecutor(self.count)

    def clock(self) -> float:
        """The seconds that the calling thread has worked, or waited for these."""
        return time.thread_time() + self._waited

    def prepare(self, asking: list[tuple[Request, "array[int]"]]) -> None:
        """Do the dear part of the masks that follow these tokens, side by side."""
        matchers: dict[FollowsGrammar, LLMatcher] = {}
        for request, tokens in asking:
            for constraint in request.constraints:
                if isinstance(constraint, FollowsGrammar):
                    with memoryview(tokens)[len(request.prompt) :] as generated:
                        matchers[constraint] = constraint.move_to(generated)
        if len(matchers) < 2:
            return
        # Not through llguidance.numpy, since importing numpy would stall the event loop.
        size, bitmasks = 4 * self._words, array("I", [0]) * (self._words * len(matchers))
        rows, start = [(m, row) for row, m in enumerate(matchers.values())], time.monotonic()
        self._executor.unsafe_compute_mask_ptr(rows, bitmasks.buffer_info()[0], size, len(rows))
        self._waited += time.monotonic() - start
        for row, constraint in enumerate(matchers):
            constraint.prepared = bitmasks[row * self._words : (row + 1) * self._words].tobytes()
