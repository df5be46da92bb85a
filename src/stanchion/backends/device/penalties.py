"""What the penalties' kernel reads. Histories stay on the device, and draws send their ends."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stanchion.backends.device.accelerator import Accelerator
from stanchion.backends.device.batch import check_range
from stanchion.backends.device.kernels import Penalties
from stanchion.backends.device.tiles import places_in_runs
from stanchion.types.step import LAST_SAMPLED, TOKEN_BYTES, Context, Draw

FLOAT32 = np.finfo(np.float32)
FACTORS = "repetition_penalty", "frequency_penalty", "presence_penalty"
LEAST_FACTORS = np.array([FLOAT32.tiny, FLOAT32.min, FLOAT32.min])
SPARE_TOKENS = 1024  # that a history may gain, beyond a quarter of its length, before it moves
KEPT_TOKENS = 1 << 25  # for all seats. Past that, histories are sent again in each step


@dataclass(slots=True)
class Place:
    context: Context
    origin: int
    room: int
    sent: int = 0  # of the context's tokens. What lies after them was some draw's own


class Histories:
    """Places are handed out in order. When none is left, all are taken back."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._tokens = torch.zeros(1, dtype=torch.int32, device=accelerator.device)
        self._places: dict[int, Place] = {}  # by seat
        self._used = 0

    def penalties(
        self,
        inputs: Tensor,
        draws: list[Draw],
        samplers: NDArray[Any],
        vocab_size: int,
        others: Sequence[NDArray[Any]] = (),
    ) -> tuple[Penalties | None, list[Tensor]]:
        """`inputs` and `samplers` have each row's token and numbers. None if none has a history.

        `others` reach the device in the same copy, and come back too.
        """
        if not any(draw.history for draw in draws):
            return None, self._accelerator.upload(*others)
        # If this raises, some of the places are wrong, so they are kept only once it has not.
        places, self._places = self._places, {}
        runs, added = self._place(draws, places)
        if self._used > len(self._tokens):
            rooms = sum([place.room for place in places.values()])
            self._used, places = 0, {}
            runs, added = self._place(draws, places)
            # Twice what all seats need, or those of one call would push out those of the next.
            size = max(self._used, min(2 * max(rooms, self._used), KEPT_TOKENS))
            if size > len(self._tokens) or size <= KEPT_TOKENS < len(self._tokens):
                self._tokens = self._tokens.new_zeros(size)
        origins, kept, lengths = np.array(runs, np.int64).reshape(-1, 3).T
        sent, prompt_lengths = np.frombuffer(added, np.int32), samplers["prompt_length"]
        check_range("penalised token", sent[sent != LAST_SAMPLED], vocab_size)
        factors = np.array([samplers[name] for name in FACTORS])
        counts = lengths - kept
        entries, tokens, table, floats, *rest = self._accelerator.upload(
            (origins + kept).repeat(counts) + places_in_runs(counts),
            sent,
            np.array([origins, lengths, prompt_lengths], np.int32).T,
            factors.T.clip(LEAST_FACTORS, FLOAT32.max).astype(np.float32),
            *others,
        )
        self._tokens[entries] = tokens
        self._places = places
        return Penalties(self._tokens, inputs, table, floats, int(lengths.sum())), rest

    def _place(self, draws: list[Draw], places: dict[int, Place]) -> tuple[list[int], "array[int]"]:
        """For each history its origin, how much of it is there and its length; and all the rest."""
        runs, added = list[int](), array("i")
        for draw in draws:
            context, length = draw.context, draw.position
            if context is None or not draw.history:
                whole = draw.history[: length * TOKEN_BYTES]
                runs += self._used, 0, len(whole) // TOKEN_BYTES
                self._used += runs[-1]
                added.frombytes(whole)
                continue
            place, known = places.get(context.seat), length - len(draw.history) // TOKEN_BYTES
            if place is None or place.context is not context or place.room < length:
                room = length + length // 4 + SPARE_TOKENS
                place = places[context.seat] = Place(context, self._used, room)
                self._used += room
            kept = place.sent if place.sent < known else known
            runs += place.origin, kept, length
            if kept + 1 == known:  # as in most steps, and a slice is slow to make
                added.append(context.tokens[kept])
            else:
                added += context.tokens[kept:known]
            added.frombytes(draw.history)
            place.sent = known
        return runs, added
