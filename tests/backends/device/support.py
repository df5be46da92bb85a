"""Runs the back ends on PyTorch tensors: on the CPU, or with TRITON_INTERPRET=0 on a GPU."""

import re
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime.interpreter import InterpretedFunction

from stanchion.backends.device import backend as tensor_backend
from stanchion.backends.device.accelerator import Accelerator
from stanchion.backends.device.layers import FP8
from stanchion.checkpoint.identity import identify
from stanchion.core.config import SchedulerConfig
from stanchion.core.scheduler import Scheduler
from stanchion.types.cache import CacheShape
from stanchion.types.worker import WorkerConfig
from stanchion.worker.runner import Runner
from tests.support.offline import MAX_LENGTH, Offline
from tests.support.ranks import ThreadRanks
from tests.support.server import ROOT
from tests.support.tiny import VOCAB_SIZE

on_both = pytest.mark.parametrize("backend", ["torch", "triton"])
CPU = torch.device("cpu")
IS_INTERPRETED = triton.knobs.runtime.interpret
DEVICE = CPU if IS_INTERPRETED else torch.device("cuda:0")
# Every Triton kernel that the source launches, so that a new one cannot escape the sweeps.
KERNELS = {
    name
    for path in (ROOT / "src/stanchion/backends/triton").glob("*.py")
    for name in re.findall(r"^ +(_\w+)\[", path.read_text(), re.MULTILINE)
}


class OnTensors(Offline):
    """The cache starts full of NaN. The self-check is slow in the interpreter, so it is opt-in."""

    def __init__(
        self,
        folder,
        backend,
        worker=None,
        tokens=1024,
        self_check=False,
        runtime=None,
        grid=None,
        **steps,
    ):
        settings = {"dtype": "float32", "threads": 1, "device": DEVICE.type, "block_size": 8}
        if not IS_INTERPRETED:  # many tests share the GPU, and no graph can hold threads' queues
            settings |= {"memory_share": 0.02, "graph_sizes": () if grid else (4, 32)}
        config = WorkerConfig(identify(folder), backend=backend, **settings | (worker or {}))
        with ExitStack() as patches:
            if IS_INTERPRETED and not self_check:
                patches.enter_context(mock.patch.object(tensor_backend, "check_bits"))
            if runtime is not None:
                device = Accelerator(CPU, runtime, config.memory_share)
                opener = "stanchion.backends.device.accelerator.open_accelerator"
                patches.enter_context(mock.patch(opener, return_value=device))
            self.runner = ThreadRanks(config, grid) if grid else Runner(config)
            self.device = self.runner.load()
            groups = self.device.cache_groups
            pages = tuple(group.pages_for(tokens) for group in groups)
            cache = CacheShape(groups, pages, min(tokens, MAX_LENGTH))
            self.runner.allocate(cache)
        self._runners = self.runner.runners if grid else [self.runner]
        backends = [runner._backend for runner in self._runners]
        self.backend = backends[0]
        self.caches = [cache for own in backends for cache in own.passes.layers.caches.values()]
        self.spoil_cache()
        defaults = {"max_sequences": 64, "step_tokens": 4096, "balance_rows": 200}
        defaults |= {"adapter_slots": config.adapter_slots, "offloads": config.stores is not None}
        self.scheduler = Scheduler(
            SchedulerConfig(cache=cache, vocab_size=VOCAB_SIZE, **(defaults | steps))
        )
        self.stats = self.scheduler.stats

    def spoil_cache(self):
        for memory in self.caches:
            memory.fill_(0x7F if memory.dtype == FP8 else torch.nan)


def one_launch_at_a_time():
    """For ranks that are threads. Triton's interpreter keeps its state in globals."""
    lock, launch = threading.Lock(), InterpretedFunction.run

    def locked(*arguments, **named):
        with lock:
            return launch(*arguments, **named)

    return mock.patch.object(InterpretedFunction, "run", locked)


class StandInRuntime:
    """Takes the place of torch.cuda or torch.npu, for tensors that are on the CPU.

    As on a GPU, a replay repeats the recorded PyTorch operations and Triton launches,
    on the very same tensors and numbers. No other Python runs again.
    """

    def __init__(self, free=15 << 30, total=16 << 30, graph_class="CUDAGraph"):
        self.free, self.total = free, total
        self.fault = None
        self.graphs = []
        self.set_device = self.empty_cache = lambda *device: None
        self.get_device_name = lambda device: "a stand-in"
        self.graph_pool_handle = lambda: (0, 1)
        setattr(self, graph_class, self._new_graph)
        self.Event = torch.cpu.Event

    def mem_get_info(self, device):
        return self.free, self.total

    def synchronize(self, device):
        if self.fault:
            raise self.fault

    def _new_graph(self):
        self.graphs.append(Recording())
        return self.graphs[-1]

    @contextmanager
    def graph(self, graph, pool=None, stream=None, capture_error_mode="global"):
        launch = InterpretedFunction.run

        def record(*arguments, **named):
            graph.calls.append(lambda: launch(*arguments, **named))

        with graph, mock.patch.object(InterpretedFunction, "run", record):
            yield


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        call = partial(operation, *arguments, **named or {})
        result = call()
        if operation._schema.is_mutable:
            self.calls.append(call)
        elif "empty" in operation.__name__ and result.is_floating_point():
            self.calls.append(lambda: result.fill_(torch.nan))
        elif not operation.is_view:
            assert all(isinstance(x, torch.Tensor) for x in tree_leaves(result)), "a value was read"
            self.calls.append(lambda: tree_map(torch.Tensor.copy_, result, call()))
        return result

    def replay(self):
        self.replays += 1
        for call in self.calls:
            call()
