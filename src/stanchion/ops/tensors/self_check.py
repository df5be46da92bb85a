"""Checks at start-up, on the real weights and chip, that a row's bits ignore its company."""

import random

import torch
from torch import Tensor

from stanchion.ops.tensors.passes import Passes
from stanchion.types.config import CacheShape
from stanchion.types.errors import StartupError
from stanchion.types.step import Span

# One past each row count at which a kernel changes its schedule. Running them also compiles them.
ROW_COUNTS = (1, 17, 33, 65, 257, 513, 1025)


def check_bits(passes: Passes, cache: CacheShape, vocab_size: int, max_draws: int) -> None:
    """Computes a prompt's last row among more and more of the rows before it.

    It uses the first pages, which nobody holds yet. With no `max_draws` it leaves the head out.
    """
    length = min(len(passes.hidden), cache.max_length)
    tokens = random.Random(0).choices(range(vocab_size), k=length)
    pages = list(range(-(-length // cache.page_size)))

    def last_row(count: int) -> Tensor:
        passes.forward([Span(length - count, tokens[-count:], pages, 0)])
        values = [passes.hidden[count - 1]]
        if max_draws:
            rows = torch.arange(max(0, count - max_draws), count, device=passes.hidden.device)
            values.append(passes.logits(rows)[-1])
        return torch.cat(values).view(torch.int32)  # as bits, or NaN would differ from itself

    whole = last_row(length)
    for count in (count for count in ROW_COUNTS if count < length):
        if not torch.equal(last_row(count), whole):
            raise StartupError(
                f"the self-check failed: a row has other bits in a batch of {count} than in one of "
                f"{length}; please report this. --backend torch runs without that promise"
            )
