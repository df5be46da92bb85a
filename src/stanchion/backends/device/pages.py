"""Whole pages of one group's caches, as bytes on the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stanchion.backends.device.accelerator import Accelerator
from stanchion.backends.device.batch import check_range


def read_pages(accelerator: Accelerator, caches: list[Tensor], pages: Sequence[int]) -> list[bytes]:
    if not caches:
        return [b""] * len(pages)
    (index,) = accelerator.upload(_checked(pages, caches))
    contents = torch.cat([_as_bytes(cache)[index] for cache in caches], 1)
    return [page.tobytes() for page in accelerator.download(contents)()]


def write_pages(
    accelerator: Accelerator, caches: list[Tensor], pages: Sequence[int], contents: Sequence[bytes]
) -> None:
    sizes = [_as_bytes(cache).shape[1] for cache in caches]
    if [len(page) for page in contents] != [sum(sizes)] * len(pages):
        raise ValueError(f"each page of the group takes {sum(sizes)} bytes")
    if caches and pages:
        joined = np.frombuffer(b"".join(contents), np.uint8).reshape(len(pages), -1)
        index, sent = accelerator.upload(_checked(pages, caches), joined)
        for cache, part in zip(caches, torch.split(sent, sizes, 1), strict=True):
            _as_bytes(cache)[index] = part


def _checked(pages: Sequence[int], caches: list[Tensor]) -> np.ndarray:
    index = np.array(pages, np.int64)
    check_range("page", index, len(caches[0]))
    return index


def _as_bytes(cache: Tensor) -> Tensor:
    return cache.flatten(1).view(torch.uint8)
