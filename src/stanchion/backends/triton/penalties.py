"""The repetition, frequency and presence penalties. Counts are integers, so they have no order."""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from stanchion.backends.device import kernels
from stanchion.backends.triton.chip import UNFUSED, blocks, padded
from stanchion.types import step

LARGEST_BLOCK = 1024
LAST_SAMPLED, LARGEST_SCORE = tl.constexpr(step.LAST_SAMPLED), tl.constexpr(kernels.LARGEST_SCORE)


def penalise(scores: Tensor, penalties: kernels.Penalties) -> Tensor:
    rows, vocabulary = scores.shape
    marks, out = torch.zeros_like(scores, dtype=torch.int32), torch.empty_like(scores)
    block = min(LARGEST_BLOCK, padded(vocabulary))
    _mark_history[(rows,)](
        penalties.sent, penalties.inputs, penalties.histories, marks, vocabulary, block, **UNFUSED
    )
    _penalise[rows, blocks(vocabulary, block)](
        scores, marks, penalties.factors, out, vocabulary, block, **UNFUSED
    )
    return out


@triton.jit
def _mark_history(
    sent: tl.tensor, inputs: tl.tensor, histories: tl.tensor, marks: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A token's mark is 1 if the prompt has it, plus 2 for each time that it was generated."""
    row = tl.program_id(0)
    history, marks = histories + 3 * row, marks + row.to(tl.int64) * SIZE
    origin, length, prompt_length = tl.load(history), tl.load(history + 1), tl.load(history + 2)
    for first in range(0, length, BLOCK):
        at = first + tl.arange(0, BLOCK)
        is_token = at < length
        tokens = tl.load(sent + origin + at, is_token, 0)
        tokens = tl.where(tokens == LAST_SAMPLED, tl.load(inputs + row), tokens)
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
