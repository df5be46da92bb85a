"""The tokens that a constraint with state has taken in."""

from array import array
from collections.abc import Sequence

# Only drafts are ever taken back, and a step holds at most 256.
UNSETTLED_TOKENS = 257


class Trail:
    def __init__(self) -> None:
        self.tokens = array("i")

    def follow(self, generated: Sequence[int]) -> int:
        """Become `generated`, and say how many tokens stayed. Only the end is compared."""
        kept = min(len(self.tokens), len(generated))
        settled = max(0, kept - UNSETTLED_TOKENS)
        ending = array("i", generated[settled:])
        while self.tokens[settled:kept] != ending[: kept - settled]:
            kept -= 1
        self.tokens[settled:] = ending
        return kept
