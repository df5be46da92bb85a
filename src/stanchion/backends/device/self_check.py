"""Checks at start-up, on the real weights and chip, that a row's bits ignore its company."""

import numpy as np
import torch
from torch import Tensor

from stanchion.backends.device.passes import Passes
from stanchion.backends.device.tiles import SEGMENT
from stanchion.checkpoint.source import Delta, Floats
from stanchion.ops import Linear
from stanchion.types.cache import NO_PAGE, CacheGroup
from stanchion.types.errors import StartupError
from stanchion.types.moves import NO_SLOT
from stanchion.types.step import Span

# One past each row count at which a kernel changes its schedule. Running them also compiles them.
ROW_COUNTS = (1, 17, 33, 65, 257, 513, 1025)


def check_bits(passes: Passes, max_rows: int, max_draws: int, starts_from_tokens: bool) -> None:
    """Goes on from a cached prefix by more and more rows, which must agree where they overlap.

    It uses the first pages of every group, which nobody holds yet. A later stage reads noise that
    goes by a row's place in its pass, so only the first can also compare a cut with no cut.
    If the program can, it joins the prefix, is given rows, and runs under an adapter.
    """
    cache = passes.cache
    paged = zip(cache.groups, cache.pages, strict=True)
    room = [group.page_size * pages for group, pages in paged if not group.is_recurrent]
    length = min([cache.max_length, *room])
    cut = min(SEGMENT + 9, length // 3, max_rows - 1)  # inside a page, and a second segment
    longest = min(max_rows, length - cut)
    tokens = np.random.default_rng(0).integers(passes.program.vocab_size, size=cut + longest)
    given = None if passes.given is None else _noise(cut + longest, passes.given.shape[1])
    joined = [(0, min(cut, passes.program.longest_joined))]
    slot = 0 if passes.adapters.slots else NO_SLOT

    def run(start: int, end: int) -> list[Tensor]:
        """The hidden states from the cut on, and some of the head's. As bits, for NaN's sake."""
        tables = [_table(group, start, end, cut) for group in cache.groups]
        own = tokens[start:end].tolist()
        span = Span(start, own, tables, 0, joined if start == 0 else (), adapter=slot)
        passes.forward([span], None if given is None else given[start:end])
        rows = torch.arange(cut - start, end - start, device=passes.hidden.device)
        outputs = [passes.head(rows[:max_draws])] if passes.program.head else []
        return [values.view(torch.int32) for values in (passes.hidden[rows], *outputs)]

    def compare(start: int, end: int) -> None:
        pairs = zip(run(start, end), wanted, strict=True)
        if not all(torch.equal(got, whole[: len(got)]) for got, whole in pairs):
            raise StartupError(
                f"the self-check failed: a row has other bits in a batch of {end - start} than in "
                f"one of {longest}; please report this. --backend torch runs without that promise"
            )

    if slot != NO_SLOT:
        passes.adapters.load(slot, {own: [_delta(own)] for own in passes.adapters.factors})
    if cut:
        run(0, cut)
    wanted = run(cut, cut + longest)
    for count in (count for count in ROW_COUNTS if count < longest):
        compare(cut, cut + count)
    if starts_from_tokens:
        compare(0, cut + 1)
    if slot != NO_SLOT:
        passes.adapters.load(slot, {})


def _noise(*shape: int) -> Floats:
    """Each row has a length of about 1."""
    return np.random.default_rng(0).normal(0, shape[-1] ** -0.5, shape).astype(np.float32)


def _delta(linear: Linear) -> Delta:
    rows = linear.stored_rows
    return Delta(range(rows), _noise(1, linear.inputs), _noise(rows, 1))


def _table(group: CacheGroup, start: int, end: int, cut: int) -> list[int]:
    """A recurrent group keeps only what it takes to go on from the cut."""
    indexes = range(group.first_page(start), group.pages_for(end))
    if not group.is_recurrent:
        return list(indexes)
    kept = range(group.first_page(cut), group.pages_for(cut))
    return [kept.index(index) if index in kept else NO_PAGE for index in indexes]
