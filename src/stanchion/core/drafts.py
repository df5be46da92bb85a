"""N-gram drafts: guess that the text goes on as it did the last time it looked like this."""

from array import array

from stanchion.types.config import Speculation

# How much each new outcome moves the estimate of a draft token's chance.
LEARNING_RATE = 0.15


def lookup(tokens: "array[int]", speculation: Speculation) -> list[int]:
    """What followed the earliest other occurrence of the longest suffix that has one."""
    history, width = tokens.tobytes(), tokens.itemsize
    follower = 0
    for length in range(speculation.shortest, min(speculation.longest, len(tokens) - 1) + 1):
        # A longer suffix ends no earlier than a shorter one, so the searches add up to one pass.
        at = max(0, follower - length) * width
        while (at := history.find(history[-length * width :], at, -width)) > 0 and at % width:
            at += 1
        if at < 0:
            break
        follower = at // width + length
    if not follower:
        return []
    # A match near the end means a loop, so the draft goes round it again.
    period = len(tokens) - follower
    return [tokens[follower + i % period] for i in range(speculation.tokens)]


class Drafter:
    """Drafts for one sequence, as many as are likely to pay.

    It learns from every guess, sent or not, so it starts again when the text starts repeating.
    """

    def __init__(self) -> None:
        self._chance = 0.5
        self._guess: list[int] = []

    def propose(
        self, tokens: "array[int]", speculation: Speculation, rows: int, balance_rows: int
    ) -> list[int]:
        """Drafts to add to a step that already has `rows` rows."""
        self._guess = lookup(tokens, speculation)
        # A step costs about balance_rows + rows. One more row pays if its chance of becoming a
        # token exceeds its share of that cost, per token that the step is expected to yield.
        expected, chance = float(rows), 1.0
        for count in range(len(self._guess)):
            chance *= self._chance
            if chance * (balance_rows + rows + count) <= expected:
                return self._guess[:count]
            expected += chance
        return self._guess

    def learn(self, sampled: list[int]) -> None:
        for guess, token in zip(self._guess, sampled, strict=False):
            self._chance += LEARNING_RATE * ((guess == token) - self._chance)
        self._guess = []
