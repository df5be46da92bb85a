"""Runs the back ends on PyTorch tensors on the CPU."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from stanchion.core.scheduler import Scheduler
from stanchion.ops.tensors import backend as tensor_backend
from stanchion.ops.tensors.accelerator import Accelerator
from stanchion.types.config import CacheShape, SchedulerConfig, WorkerConfig
from stanchion.worker.runner import Runner
from tests.support.offline import MAX_LENGTH, Offline
from tests.support.ranks import ThreadRanks
from tests.support.tiny import VOCAB_SIZE

on_both = pytest.mark.parametrize("backend", ["torch", "triton"])
CPU = torch.device("cpu")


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
        settings = {"dtype": "float32", "threads": 1, "device": "cpu"}
        config = WorkerConfig(str(folder), backend=backend, **settings | (worker or {}))
        cache = CacheShape(tokens // 8, 8, min(tokens, MAX_LENGTH))
        with ExitStack() as patches:
            if not self_check:
                patches.enter_context(mock.patch.object(tensor_backend, "check_bits"))
            if runtime is not None:
                device = Accelerator(CPU, runtime, config.memory_share)
                opener = "stanchion.ops.tensors.accelerator.open_accelerator"
                patches.enter_context(mock.patch(opener, return_value=device))
            self.runner = ThreadRanks(config, grid) if grid else Runner(config)
            self.device = self.runner.load()
            self.runner.allocate(cache)
        self.backend = (self.runner.runners[0] if grid else self.runner)._backend
        for layer in self.backend.layers:
            layer.keys.fill_(torch.nan)
            layer.values.fill_(torch.nan)
        defaults = {"max_sequences": 64, "step_tokens": 4096, "balance_rows": 200}
        self.scheduler = Scheduler(
            SchedulerConfig(cache=cache, vocab_size=VOCAB_SIZE, **(defaults | steps))
        )
        self.stats = self.scheduler.stats


class StandInRuntime:
    """Takes the place of torch.cuda, for tensors that are on the CPU.

    As on a GPU, a replay repeats the recorded PyTorch operations and Triton launches,
    on the very same tensors and numbers. No other Python runs again.
    """

    def __init__(self, free=15 << 30, total=16 << 30):
        self.free, self.total = free, total
        self.fault = None
        self.graphs = []
        self.set_device = self.empty_cache = lambda *device: None
        self.get_device_name = lambda device: "a stand-in"
        self.graph_pool_handle = lambda: (0, 1)
        self.Event = torch.cpu.Event

    def mem_get_info(self, device):
        return self.free, self.total

    def synchronize(self, device):
        if self.fault:
            raise self.fault

    def CUDAGraph(self):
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
        assert operation != torch.ops.aten._local_scalar_dense.default, "a capture read a value"
        call = partial(operation, *arguments, **named or {})
        result = call()
        if operation._schema.is_mutable:
            self.calls.append(call)
        elif "empty" in operation.__name__ and result.is_floating_point():
            self.calls.append(lambda: result.fill_(torch.nan))
        elif not operation.is_view:
            self.calls.append(lambda: result.copy_(call()))
        return result

    def replay(self):
        self.replays += 1
        for call in self.calls:
            call()
