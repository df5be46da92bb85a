"""What draft heads share. A head guesses the token after next, from the target's states.

Its row p reads the target's states at p, and token p + 1. For later guesses, its own state
stands in for the target's.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

from stanchion.models.decoder import Decoder
from stanchion.ops import Given, Trace, Value
from stanchion.ops.taps import tapped
from stanchion.types.errors import StartupError


class DraftHead(ABC):
    """A given row starts with the target's `taps`, or else ends with the head's own state."""

    overflows_float16: ClassVar[bool] = False
    longest_joined, emits = 0, False

    def __init__(self, target: Decoder, own: Decoder, taps: Sequence[Value]) -> None:
        """`own` lends the head its layer and its tables."""
        if own.vocab_size != target.vocab_size:
            raise StartupError(
                f"its vocabulary has {own.vocab_size} tokens, and the target's {target.vocab_size}"
            )
        self.vocab_size, self.max_length = target.vocab_size, target.max_length
        self.target = copy.copy(target)  # the one to run, whose body's output starts with the taps
        self.target.trace = tapped(target.trace, taps)
        self.given_width = self.tap_width = sum(tap.width for tap in taps)
        self.state_width = own.hidden_size

    @cached_property
    def trace(self) -> Trace:
        """Its body's output starts with its state."""
        states: list[Value] = []

        def forward(tokens: Value) -> Value:
            state, logits = self.forward(tokens, Given(self.given_width)(tokens))
            states.append(state)
            return logits

        return tapped(Trace(forward), states)

    @abstractmethod
    def forward(self, tokens: Value, given: Value) -> tuple[Value, Value]:
        """The state to feed back, and the logits."""

    @abstractmethod
    def ignores(self, tensor: str) -> bool: ...
