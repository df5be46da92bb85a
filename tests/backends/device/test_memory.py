"""The cache must leave room for what the ranks' links and the passes will take after it."""

import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from benchmarks.gpu_shapes import SHAPES
from stanchion.backends.device.accelerator import Accelerator
from stanchion.backends.device.memory import working_bytes
from stanchion.backends.triton import interpreter
from stanchion.backends.triton.kernels import TritonKernels
from stanchion.checkpoint.identity import identify
from stanchion.parallel.collectives import Collectives
from stanchion.types.cache import CacheShape
from stanchion.types.step import SAMPLE, Draw, Sampler, Span, Step
from stanchion.types.worker import Grid, Rank, WorkerConfig
from stanchion.worker.runner import Runner
from tests.backends.device.ahead_of_time import CHIPS, NoWeights
from tests.backends.device.meta import META, on_meta_device, span_on_first_pages
from tests.backends.device.support import CPU, StandInRuntime

MIB = 1 << 20


class LazyLinks(Collectives):
    """As NCCL's do, each takes memory when it is first used. They carry nothing."""

    def __init__(self, rank, runtime, link_bytes):
        super().__init__(rank)
        self.used, self._runtime, self._link_bytes = set(), runtime, link_bytes

    def _use(self, link):
        self._runtime.free -= self._link_bytes * (link not in self.used)
        self.used.add(link)

    def _connect(self, device):
        pass

    def wait_for_all(self):
        pass

    def _all_gather(self, shares):
        self._use("gather")

    def _receive(self, rows, source):
        self._use("receive")

    def _send(self, rows, target):
        self._use("send")


@pytest.mark.parametrize("index, links", [(0, 2), (2, 3), (5, 2)])
def test_the_cache_is_sized_after_every_link_has_taken_its_memory(tiny, monkeypatch, index, links):
    def spare_bytes(link_bytes):
        runtime, rank = StandInRuntime(), Rank(Grid(2, 3), index)
        config = WorkerConfig(
            identify(tiny), "float32", 1, None, "torch", "cpu", 0.9, (), rank=rank
        )
        opener = "stanchion.backends.device.accelerator.open_accelerator"
        with mock.patch(opener, return_value=Accelerator(CPU, runtime, config.memory_share)):
            runner = Runner(config, peers := LazyLinks(rank, runtime, link_bytes))
        device = runner.load()
        free_when_sized = runtime.free
        runner.allocate(CacheShape(device.cache_groups, (1,), 8))
        runner.execute(Step([Span(0, [5], [[0]], 0)], []))
        assert len(peers.used) == links and runtime.free == free_when_sized
        return device.cache_bytes

    monkeypatch.setattr("stanchion.backends.host.available_memory", lambda: 1 << 50)
    assert spare_bytes(0) - spare_bytes(2400 * MIB) == links * 2400 * MIB


class PeakMemory(TorchDispatchMode):
    """Of the tensors that operations make, for as long as each lives."""

    held = peak = 0

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        result = operation(*arguments, **named or {})
        if not (operation.is_view or operation._schema.is_mutable):
            for storage in (tensor.untyped_storage() for tensor in tree_leaves(result)):
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


@pytest.mark.parametrize(
    "name, capability, rows, least_mib",
    [
        ("DeepSeek-R1-AWQ", 80, 16, 512),  # nearly all of it attention's partial sums
        ("DeepSeek-V3.2", 90, 2048, 2048),
        ("Qwen2.5-7B", 90, 2048, 400),
    ],
)
def test_a_pass_and_its_draws_take_no_more_than_was_set_aside(
    monkeypatch, name, capability, rows, least_mib
):
    monkeypatch.setattr(InterpretedFunction, "run", lambda *arguments, **named: None)
    monkeypatch.setattr(interpreter, "mend", lambda: None)
    shape, kernels = SHAPES[name], TritonKernels(META, torch.float16, CHIPS[capability])
    program, draws = shape.program(), rows // 8
    passes = on_meta_device(program, NoWeights(shape.format), kernels, 1 << 15, torch.float16)
    sampler = Sampler(temperature=1, presence_penalty=1, bias_ids=bytes(4), bias_values=bytes(4))
    with PeakMemory() as memory:
        passes.forward([span_on_first_pages(passes.cache, 4096, rows)])
        passes.draw([0] * draws, [Draw(sampler, 1, SAMPLE, 5, bytes(4), bytes(1 << 15))] * draws)
    assert least_mib * MIB < memory.peak <= working_bytes(program, kernels, rows, draws)
