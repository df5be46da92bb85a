"""Draws on the device, without waiting for it: all but the kernels that penalise and pick.

Each operation here works on single elements or on integers, so no row can change another's bits.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stanchion.backends.device.accelerator import Accelerator
from stanchion.backends.device.batch import check_range
from stanchion.backends.device.kernels import DrawSettings, Kernels
from stanchion.backends.device.penalties import FLOAT32, Histories
from stanchion.types.step import SAMPLE, SAMPLER_NUMBERS, Draw, Drawn

# SplitMix64, as in csrc/kernels/sample.cpp. Token t's noise is the scramble of key + ODD * (t + 1).
ODD = 0x9E3779B97F4A7C15
MULTIPLIERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
SAMPLER = np.dtype(list(SAMPLER_NUMBERS.items()))


def draw_tokens(
    kernels: Kernels,
    accelerator: Accelerator,
    logits: Tensor,
    inputs: Tensor,
    draws: list[Draw],
    histories: Histories | None = None,
) -> tuple[Tensor, Tensor]:
    """The tokens, and a table for `read_results`. `inputs` holds each row's own token."""
    vocab_size = logits.shape[1]
    samplers = np.frombuffer(b"".join([draw.sampler.packed for draw in draws]), SAMPLER)
    scores = _add_biases(accelerator, logits, draws, samplers["bias_count"])
    histories = histories or Histories(accelerator)
    numbers = _settings(draws, samplers, vocab_size)
    penalties, (*settings, sampled) = histories.penalties(
        inputs, draws, samplers, vocab_size, numbers
    )
    if penalties:
        scores = kernels.penalise(scores, penalties)
    scores = _apply_masks(accelerator, scores, draws)
    tokens, ranks, normalisers = kernels.pick(logits, scores, DrawSettings(*settings), sampled)
    ids = tokens[:, None]
    if top := min(vocab_size, max([draw.top_logprobs for draw in draws], default=0)):
        ids = torch.cat([ids, _likeliest(logits, top)], 1)
    logprobs = logits.gather(1, ids.clamp(min=0).long()) - normalisers[:, None]
    bits = logprobs.clamp(min=float(FLOAT32.min)).view(torch.int32)
    return tokens, torch.cat([ranks[:, None], ids, bits], 1)


def read_results(table: NDArray[np.int32], draws: list[Draw]) -> list[Drawn]:
    middle = 1 + table.shape[1] // 2
    ids, bits = table[:, 1:middle], table[:, middle:]
    logprobs, is_drawn = bits.view(np.float32), ids[:, 0] >= 0
    columns = ids[:, 0], np.where(is_drawn, logprobs[:, 0], 0), table[:, 0] * is_drawn
    rows = zip(*(column.tolist() for column in columns), strict=True)
    # The class's own constructor is written in Python, and takes twice as long.
    results = [tuple.__new__(Drawn, (token, p, rank, [], [], b"", ())) for token, p, rank in rows]
    for index, draw in enumerate(draws if ids.shape[1] > 1 else ()):
        if (top := draw.top_logprobs) and is_drawn[index]:
            results[index].top_ids.extend(ids[index, 1 : 1 + top].tolist())
            results[index].top_logprobs.extend(logprobs[index, 1 : 1 + top].tolist())
    return results


def _settings(draws: list[Draw], samplers: NDArray[Any], vocab_size: int) -> list[NDArray[Any]]:
    """The fields of DrawSettings, and then the rows that have a temperature."""
    targets = np.array([draw.target for draw in draws], np.int32)
    check_range("target token", targets[targets != SAMPLE], vocab_size)
    temperatures, top_k = samplers["temperature"], samplers["top_k"]
    inverses = 1 / np.where((temperatures == 0) | (top_k == 1), np.inf, temperatures)
    positions = np.array([draw.position for draw in draws], np.uint64)
    places = samplers["choice"] << np.uint64(32) | positions
    return [
        targets,
        inverses.astype(np.float32),
        np.where((top_k > 0) & (top_k < vocab_size), top_k, vocab_size).astype(np.int32),
        samplers["top_p"].astype(np.float32),
        samplers["min_p"].astype(np.float32).clip(min=FLOAT32.tiny),
        _scramble(_scramble(samplers["seed"] + np.uint64(ODD)) ^ places).view(np.int64),
        np.flatnonzero(inverses),
    ]


def _scramble(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for shift, multiplier in zip((30, 27), MULTIPLIERS, strict=True):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(multiplier)
    return x ^ x >> np.uint64(31)


def _add_biases(
    accelerator: Accelerator, scores: Tensor, draws: list[Draw], counts: NDArray[np.int64]
) -> Tensor:
    if not counts.any():
        return scores
    ids = np.frombuffer(b"".join(draw.sampler.bias_ids for draw in draws), np.int32)
    check_range("biased token", ids, scores.shape[1])
    rows = np.arange(len(draws)).repeat(counts)
    values = np.frombuffer(b"".join(draw.sampler.bias_values for draw in draws), np.float32)
    places, biases = accelerator.upload(rows * scores.shape[1] + ids, values)
    return scores.flatten().index_add(0, places, biases).view_as(scores)


def _apply_masks(accelerator: Accelerator, scores: Tensor, draws: list[Draw]) -> Tensor:
    if not any(draw.mask for draw in draws):
        return scores
    length = -(-scores.shape[1] // 8)
    if any(0 < len(draw.mask) < length for draw in draws):
        raise ValueError("a token mask is too short for the vocabulary")
    joined = b"".join(draw.mask[:length] or b"\xff" * length for draw in draws)
    masks, bits = accelerator.upload(
        np.frombuffer(joined, np.uint8).reshape(-1, length, 1), 1 << np.arange(8, dtype=np.uint8)
    )
    is_banned = ((masks & bits) == 0).flatten(1)[:, : scores.shape[1]]
    return scores.masked_fill(is_banned, -torch.inf)


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """topk breaks ties as it likes, so it gets keys that have none: the logit, and then the id."""
    bits = (logits + 0.0).view(torch.int32)  # the sum turns -0 into 0
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long()
    keys = ordered * 2**32 - torch.arange(logits.shape[1], device=logits.device)
    return keys.topk(count).indices.int()
