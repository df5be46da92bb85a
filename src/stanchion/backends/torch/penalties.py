"""The repetition, frequency and presence penalties, over every token of every history at once."""

import torch
from torch import Tensor

from stanchion.backends.device.kernels import LARGEST_SCORE, Penalties
from stanchion.types.step import LAST_SAMPLED


def penalise(scores: Tensor, penalties: Penalties) -> Tensor:
    lengths = penalties.histories[:, 1]
    ends, indexes = lengths.cumsum(0), torch.arange(penalties.tokens, device=scores.device)
    rows = torch.searchsorted(ends, indexes, right=True)
    origins, _, prompt_lengths = penalties.histories[rows].unbind(1)
    positions = indexes - (ends - lengths)[rows]
    tokens = penalties.sent[origins + positions]
    tokens = torch.where(tokens == LAST_SAMPLED, penalties.inputs[rows], tokens)

    places, flat = rows * scores.shape[1] + tokens, scores.flatten()
    counts = torch.zeros_like(flat, dtype=torch.int32)
    counts.index_add_(0, places, (positions >= prompt_lengths).int())
    seen, generated = flat[places], counts[places]
    repetition, frequency, presence = penalties.factors[rows].unbind(1)
    seen = torch.where(seen > 0, seen / repetition, seen * repetition)
    seen = seen - (frequency * generated + presence * (generated > 0))
    # A token that is in the history twice is written twice, with one value.
    return flat.scatter(0, places, seen.clamp(-LARGEST_SCORE, LARGEST_SCORE)).view_as(scores)
