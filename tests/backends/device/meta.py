"""Passes on PyTorch's meta device. It has shapes but no data, so reading a value raises."""

import torch

from stanchion.backends.device.accelerator import Processor
from stanchion.backends.device.adapters import Adapters
from stanchion.backends.device.passes import Passes
from stanchion.backends.device.weights import Weights
from stanchion.ops import costs
from stanchion.types.adapters import COSTLY_TARGETS
from stanchion.types.cache import CacheShape
from stanchion.types.step import Span

META = torch.device("meta")


class MetaDevice(Processor):
    max_rows = 2048

    def __init__(self):
        super().__init__(threads=1)
        self.device = META

    def _host_tensor(self, shape, dtype):
        return torch.empty(shape, dtype=dtype)

    def download(self, tensor):
        return None


def on_meta_device(program, source, kernels, length, dtype=torch.float32, cache_type=None, slots=0):
    groups = costs.cache_groups(program.calls, program.calls, 16, str(dtype).removeprefix("torch."))
    cache = CacheShape(groups, tuple(group.pages_for(length) for group in groups), length)
    weights = Weights(source, META, dtype, lambda: None)
    adapters = Adapters(weights, program.calls, slots, 16, COSTLY_TARGETS)
    return Passes(
        program, MetaDevice(), kernels, weights, adapters, cache, cache_type or dtype, lambda: None
    )


def span_on_first_pages(cache, start, rows):
    tables = [list(range(g.first_page(start), g.pages_for(start + rows))) for g in cache.groups]
    return Span(start, [0] * rows, tables, 1)
