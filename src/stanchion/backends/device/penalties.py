"""What the penalties' kernel reads: each draw's history, as it was sent or as it is remembered."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stanchion.backends.device.accelerator import Accelerator
from stanchion.backends.device.batch import HostRows, check_range
from stanchion.backends.device.kernels import KeptTokens, Penalties
from stanchion.backends.device.tiles import Integers, places_in_runs
from stanchion.types.step import LAST_SAMPLED, RECALLED, Draw

FLOAT32 = np.finfo(np.float32)
LEAST_FACTORS = np.array([FLOAT32.tiny, FLOAT32.min, FLOAT32.min])


class Recall(NamedTuple):
    """A pass keeps its rows' tokens, and a history that is sent fills in those before them.

    A slot is only ever given the token that it caches, so a step may be repeated.
    """

    kept: KeptTokens
    rows: HostRows  # one for each draw


def upload_penalties(
    accelerator: Accelerator,
    inputs: Tensor,
    draws: list[Draw],
    vocab_size: int,
    recall: Recall | None,
) -> Penalties | None:
    """`inputs` holds each row's own token. None if no draw has a history."""
    histories = [draw.history for draw in draws]
    if not any(histories):
        return None
    is_recalled = np.array([own == RECALLED for own in histories]) & bool(recall)
    whole = [index for index in np.flatnonzero(~is_recalled).tolist() if histories[index]]
    pieces = [memoryview(histories[index])[: 4 * draws[index].position] for index in whole]
    sent = np.frombuffer(b"".join([*pieces, bytes(4)]), np.int32)  # never empty
    check_range("penalised token", sent[sent != LAST_SAMPLED], vocab_size)
    lengths = np.zeros(len(draws), np.int64)
    lengths[whole] = [len(piece) // 4 for piece in pieces]
    origins = lengths.cumsum() - lengths
    if recall:
        if whole:
            _remember(accelerator, recall, sent[:-1], lengths)
        origins = np.where(is_recalled, recall.rows.origins, origins)
        lengths = np.where(is_recalled, recall.rows.positions + 1, lengths)
    samplers = [draw.sampler for draw in draws]
    factors = [
        [sampler.repetition_penalty for sampler in samplers],
        [sampler.frequency_penalty for sampler in samplers],
        [sampler.presence_penalty for sampler in samplers],
    ]
    prompt_lengths = [sampler.prompt_length for sampler in samplers]
    uploaded = accelerator.upload(
        sent,
        np.array([is_recalled, origins, lengths, prompt_lengths], np.int32).T,
        np.array(factors).T.clip(LEAST_FACTORS, FLOAT32.max).astype(np.float32),
    )
    tokens, table, floats = uploaded
    return Penalties(tokens, inputs, recall and recall.kept, table, floats, int(lengths.sum()))


def _remember(
    accelerator: Accelerator, recall: Recall, sent: NDArray[np.int32], lengths: Integers
) -> None:
    rows, positions = (
        recall.rows.take(np.arange(len(lengths)).repeat(lengths)),
        places_in_runs(lengths),
    )
    is_cached = (positions <= rows.positions) & (sent != LAST_SAMPLED)
    slots, tokens = accelerator.upload(
        rows.take(is_cached).slots(positions[is_cached]), sent[is_cached]
    )
    recall.kept.tokens[slots] = tokens
