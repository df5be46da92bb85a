"""A PyTorch device: its memory, copies that do not wait for it, and graph capture."""

import functools
import importlib
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stanchion.backends import host
from stanchion.types.errors import StartupError
from stanchion.types.worker import WorkerConfig

ALIGNED_WORDS = 4
# Of a device's share, kept for graphs, collectives' buffers and the kernels' scratch.
RESERVED_BYTES = 1 << 30


class Accelerator:
    """`runtime` is torch.cuda, or a module with the same functions such as torch.npu."""

    max_rows = 2048
    balance_rows = 128  # between the ratios of arithmetic to bandwidth of the common chips

    def __init__(self, device: torch.device, runtime: Any, share: float) -> None:
        self.device, self._runtime = device, runtime
        self._new_graph: Any = getattr(runtime, "CUDAGraph", getattr(runtime, "NPUGraph", None))
        self.can_capture = self._new_graph is not None
        self._graph_pool = None
        runtime.set_device(device)
        self.description: str = runtime.get_device_name(device)
        free, total = runtime.mem_get_info(device)
        if free < share * total:
            raise StartupError(
                f"--gpu-memory-utilization {share:g} asks for {share * total / 2**30:.1f} GiB, but "
                f"only {free / 2**30:.1f} GiB of {device} are free; lower it"
            )
        self._kept_free = int(free - share * total) + RESERVED_BYTES

    def cache_room(self, needed: int) -> int:
        """Bytes that a cache may take. `needed` more stay free, in this answer and later ones."""
        self._kept_free += needed
        self._runtime.empty_cache()
        free, _ = self._runtime.mem_get_info(self.device)
        return max(0, int(free) - self._kept_free)

    def is_broken(self) -> bool:
        """After a fault in a kernel, every call fails until the process ends."""
        try:
            self._runtime.synchronize(self.device)
        except RuntimeError:
            return True
        return False

    def mark(self) -> Callable[[], None]:
        """A function that waits for the work that is queued now. Any thread may call it."""
        event = self._runtime.Event()
        event.record()

        def wait() -> None:
            self._runtime.set_device(self.device)  # each thread has its own
            event.synchronize()

        return wait

    def upload(self, *arrays: NDArray[Any]) -> list[Tensor]:
        """All in one copy. It is of int32, since most are and each new view takes time."""
        sizes, places, end = list[int](), [], 0
        for array in arrays:
            places.append((len(sizes), 4 * end))
            words = -(-array.nbytes // 4)
            padding = -words % ALIGNED_WORDS
            sizes += [words, padding] if padding else [words]
            end += words + padding
        staged = self._host_tensor((end,), torch.int32)
        on_host = staged.numpy()
        for (_, start), array in zip(places, arrays, strict=True):
            np.ndarray(array.shape, array.dtype, on_host, start)[...] = array
        parts = staged.to(self.device, non_blocking=True).split_with_sizes(sizes)
        return [_like(array, parts[at]) for (at, _), array in zip(places, arrays, strict=True)]

    def overwrite(self, tensor: Tensor, array: NDArray[Any]) -> None:
        staged = self._host_tensor(array.shape, tensor.dtype)
        staged.numpy()[...] = array
        tensor.copy_(staged, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Queues the copy, and returns a function that waits for it."""
        staged = self._host_tensor(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)
        wait = self.mark()

        def result() -> NDArray[Any]:
            wait()
            return staged.numpy()

        return result

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that repeats the launches of `work`. Graphs share their scratch memory."""
        work()  # compiles the kernels, which cannot happen during a capture
        self._graph_pool = self._graph_pool or self._runtime.graph_pool_handle()
        graph = self._new_graph()
        # NCCL's watchdog thread polls events, which would spoil a capture in the default mode.
        try:
            with self._runtime.graph(graph, self._graph_pool, capture_error_mode="thread_local"):
                work()
        except RuntimeError as error:
            raise StartupError(
                f"{self.device} cannot capture a graph: {error}\nUse --enforce-eager, or fewer "
                "cudagraph_capture_sizes in --compilation-config"
            ) from error
        replay: Callable[[], None] = graph.replay
        return replay

    def _host_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """PyTorch reuses pinned memory only once the copies that were queued on it have run."""
        return torch.empty(shape, dtype=dtype, pin_memory=self.device.type != "cpu")


def _like(array: NDArray[Any], words: Tensor) -> Tensor:
    tensor = words if array.dtype == np.int32 else words.view(_tensor_type(array.dtype))
    if array.nbytes % 4:
        tensor = tensor[: array.size]
    return tensor if array.ndim == 1 else tensor.view(array.shape)


@functools.cache
def _tensor_type(dtype: np.dtype[Any]) -> torch.dtype:
    """numpy works a type's name out anew each time."""
    return torch.from_numpy(np.empty(0, dtype)).dtype


class Processor(Accelerator):
    """The CPU, whose memory is the host's."""

    max_rows = 128
    balance_rows = 8

    def __init__(self, threads: int) -> None:
        self.device, self._runtime, self.can_capture = torch.device("cpu"), torch.cpu, False
        self.description = f"{threads} threads"
        torch.set_num_threads(threads)

    def cache_room(self, needed: int) -> int:
        return int(host.CACHE_SHARE * host.available_memory())


# A worker's back ends, such as a tower and a draft model, have one share of a device between them.
_in_use = WeakValueDictionary[torch.device, Accelerator]()


def open_accelerator(config: WorkerConfig) -> Accelerator:
    kind, index = config.device, config.rank.device_index
    if kind == "cpu":
        return Processor(config.threads or host.available_cores())
    if kind == "npu":
        try:
            importlib.import_module("torch_npu")  # adds the device to PyTorch, and HCCL with it
        except ImportError as error:
            raise StartupError(f"--device npu needs torch_npu and CANN: {error}") from None
    runtime: Any = getattr(torch, kind, None)
    if not hasattr(runtime, "mem_get_info"):
        raise StartupError(f"PyTorch has no accelerator named {kind}")
    count = runtime.device_count() if runtime.is_available() else 0
    if index >= count:
        raise StartupError(
            f"--device {kind} needs {max(index + 1, config.rank.host_ranks)} on this host, one "
            f"for each rank, but PyTorch {torch.__version__} sees {count}"
        )
    device = torch.device(kind, index)
    accelerator = _in_use.get(device) or Accelerator(device, runtime, config.memory_share)
    _in_use[device] = accelerator
    is_slow = kind == "cuda" and not runtime.is_bf16_supported(including_emulation=False)
    if is_slow and config.dtype == "bfloat16":
        raise StartupError(
            f"a {accelerator.description} has no bfloat16 arithmetic; use --dtype float16, "
            "or float32 for a model that overflows it"
        )
    return accelerator
