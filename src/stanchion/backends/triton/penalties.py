"""The repetition, frequency and presence penalties. Counts are integers, so they have no order."""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from stanchion.backends.device import kernels
from stanchion.backends.triton.chip import UNFUSED, blocks, padded
from stanchion.backends.triton.pages import find_slots
from stanchion.types import step

LARGEST_BLOCK = 1024
LAST_SAMPLED, LARGEST_SCORE = tl.constexpr(step.LAST_SAMPLED), tl.constexpr(kernels.LARGEST_SCORE)


def penalise(scores: Tensor, penalties: kernels.Penalties) -> Tensor:
    rows, vocabulary = scores.shape
    marks, out = torch.zeros_like(scores, dtype=torch.int32), torch.empty_like(scores)
    kept, pages, page_size = penalties.kept or (None, None, 1)
    block = min(LARGEST_BLOCK, padded(vocabulary))
    _mark_history[(rows,)](
        penalties.sent, penalties.inputs, kept, pages, penalties.histories, marks,
        vocabulary, page_size, block, **UNFUSED,
    )  # fmt: skip
    _penalise[rows, blocks(vocabulary, block)](
        scores, marks, penalties.factors, out, vocabulary, block, **UNFUSED
    )
    return out


@triton.jit
def _mark_history(
    sent: tl.tensor, inputs: tl.tensor, kept: tl.tensor, pages: tl.tensor, histories: tl.tensor,
    marks: tl.tensor, SIZE: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A token's mark is 1 if the prompt has it, plus 2 for each time that it was generated."""
    row = tl.program_id(0)
    history, marks = histories + 4 * row, marks + row.to(tl.int64) * SIZE
    is_recalled, origin = tl.load(history) > 0, tl.load(history + 1)
    length, prompt_length = tl.load(history + 2), tl.load(history + 3)
    for first in range(0, length, BLOCK):
        at = first + tl.arange(0, BLOCK)
        is_token = at < length
        tokens = tl.load(sent + origin + at, is_token & ~is_recalled, 0)
        tokens = tl.where(tokens == LAST_SAMPLED, tl.load(inputs + row), tokens)
        if kept is not None:
            is_kept = is_token & is_recalled
            tokens += tl.load(kept + find_slots(pages + origin, at, is_kept, PAGE_SIZE), is_kept, 0)
        tl.atomic_or(marks + tokens, 1, is_token & (at < prompt_length), sem="relaxed")
        tl.atomic_add(marks + tokens, 2, is_token & (at >= prompt_length), sem="relaxed")


@triton.jit
def _penalise(
    scores: tl.tensor, marks: tl.tensor, factors: tl.tensor, out: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, ids = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, factors = row.to(tl.int64) * SIZE + ids, factors + 3 * row
    score, mark = tl.load(scores + places, ids < SIZE, 0), tl.load(marks + places, ids < SIZE, 0)
    repetition, generated = tl.load(factors), (mark >> 1).to(tl.float32)
    seen = tl.where(score > 0, tl.div_rn(score, repetition), score * repetition)
    seen -= tl.load(factors + 1) * generated + tl.where(generated > 0, tl.load(factors + 2), 0)
    seen = tl.minimum(tl.maximum(seen, -LARGEST_SCORE), LARGEST_SCORE)
    tl.store(out + places, tl.where(mark > 0, seen, score), ids < SIZE)
