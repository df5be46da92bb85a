"""What only an accelerator does, with a stand-in for its runtime: graphs, memory and faults."""

import pytest
import torch

from stanchion.ops.tensors import backend as tensor_backend
from stanchion.ops.tensors import passes
from stanchion.ops.tensors.accelerator import RESERVED_BYTES, Accelerator
from stanchion.ops.torch.kernels import TorchKernels
from stanchion.ops.triton.kernels import TritonKernels
from stanchion.types.config import WorkerConfig
from stanchion.types.errors import StartupError, WorkerLostError
from stanchion.types.request import Request
from stanchion.types.step import GREEDY, Sampler, Span, Step
from tests.accelerators.support import CPU, OnTensors, StandInRuntime
from tests.support.tiny import token_ids

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows hold anything

GIB = 1 << 30


@pytest.mark.parametrize("name", ["qwen3", "deepseek-v3"])
def test_graphs_replay_mixed_steps_with_the_bits_of_eager_ones(family, name):
    warm = Sampler(seed=3, temperature=1)
    requests = [Request(token_ids(2), warm, 4), Request(token_ids(14, 1), GREEDY, 1)]
    folder, runtime, idle = family(name)[0], StandInRuntime(), StandInRuntime()
    engine = OnTensors(folder, "triton", {"graph_sizes": (2, 6)}, runtime=runtime, step_tokens=7)
    eager = OnTensors(folder, "triton", {"graph_sizes": ()}, runtime=idle)
    assert engine.run(requests) == eager.run(requests)
    # Of 7, 7, 4 and 1 rows: two past the largest graph, a decode beside a chunk, and a decode.
    assert engine.stats.computed_tokens == 19
    assert [graph.replays for graph in runtime.graphs] == [1, 1] and not idle.graphs


def test_a_pass_with_more_pages_than_a_graph_can_list_runs_without_it(tiny, monkeypatch):
    monkeypatch.setattr(passes, "GRAPH_PAGES", 2)
    runtime = StandInRuntime()
    engine = OnTensors(tiny, "triton", {"graph_sizes": (1, 5000)}, runtime=runtime)
    for pages in ([0, 1], [0, 1, 2]):
        engine.runner.execute(Step([Span(0, [5], pages, 0)], []))
    assert [graph.replays for graph in runtime.graphs] == [1]


def test_the_self_check_refuses_kernels_whose_bits_depend_on_the_batch(tiny, monkeypatch):
    OnTensors(tiny, "triton", tokens=24, self_check=True)
    norm = TritonKernels.norm

    def drifting(self, x, weights):
        return norm(self, x, weights) * (1 + 2**-23 * (len(x) == 17))

    monkeypatch.setattr(TritonKernels, "norm", drifting)
    with pytest.raises(StartupError, match="other bits in a batch of 17 than in one of 24"):
        OnTensors(tiny, "triton", tokens=24, self_check=True)


def test_the_cache_gets_what_is_left_of_the_memory_share():
    runtime = StandInRuntime(free=14 * GIB, total=16 * GIB)
    device = Accelerator(CPU, runtime, share=0.5)
    runtime.free -= 3 * GIB
    assert device.cache_room(needed=2 * GIB) == (8 - 3 - 2) * GIB - RESERVED_BYTES
    assert device.cache_room(needed=9 * GIB) == 0
    with pytest.raises(StartupError, match=r"0.75 asks for 12.0 GiB, but only 11.0 GiB"):
        Accelerator(CPU, runtime, share=0.75)


@pytest.mark.parametrize(
    "stored, dtype", [("llama", "bfloat16"), ("llama-tied-float16", "float16")]
)
def test_the_default_type_follows_the_checkpoint_on_an_accelerator(family, stored, dtype):
    config = WorkerConfig(str(family(stored)[0]), "auto", 1, device="cuda")
    assert tensor_backend.activation_type(config) == getattr(torch, dtype)


@pytest.mark.parametrize(
    "span, cause",
    [
        (Span(0, [333], [0], 0), "token"),
        (Span(0, [-3], [0], 0), "token"),
        (Span(0, [5], [128], 0), "page"),
        (Span(704, [5], [0] * 99, 0), "position"),
    ],
)
def test_a_step_that_would_fault_the_device_is_refused_on_the_host(tiny, span, cause):
    with pytest.raises(ValueError, match=f"a {cause} of the step lies outside"):
        OnTensors(tiny, "torch").runner.execute(Step([span], []))


def fail_past(monkeypatch, method, rows, error):
    kernel = getattr(TorchKernels, method)

    def limited(self, x, *rest):
        if len(x) > rows:
            raise error
        return kernel(self, x, *rest)

    monkeypatch.setattr(TorchKernels, method, limited)


@pytest.mark.parametrize(
    "method, error, limits",
    [
        ("attend", torch.OutOfMemoryError("CUDA out of memory."), (12, 128)),
        ("pick", RuntimeError("NPU out of memory. Tried to allocate"), (2048, 12)),
    ],
)
def test_running_out_of_memory_shrinks_the_step_for_a_while(
    tiny, monkeypatch, method, error, limits
):
    engine, ids = OnTensors(tiny, "torch", runtime=StandInRuntime()), token_ids(50)
    wanted = engine.scores(ids)
    fail_past(monkeypatch, method, 20, error)
    assert engine.scores(ids) == pytest.approx(wanted, abs=1e-4)
    assert (engine.backend.max_rows, engine.backend.max_draws) == limits
    monkeypatch.setattr(tensor_backend, "CALM_PASSES", 1)
    engine.scores(ids[:2])
    assert min(engine.backend.max_rows, engine.backend.max_draws) == 24


def test_a_step_fails_if_not_even_one_row_fits(tiny, monkeypatch):
    engine = OnTensors(tiny, "torch")
    fail_past(monkeypatch, "norm", 0, torch.OutOfMemoryError("CUDA out of memory."))
    with pytest.raises(MemoryError):
        engine.scores(token_ids(9))
    assert engine.backend.max_rows == 1


def test_weights_that_do_not_fit_are_named(tiny, monkeypatch):
    def no_room(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr("stanchion.ops.tensors.weights.Weights._new", no_room)
    with pytest.raises(StartupError, match="no room for the weights; use more devices"):
        OnTensors(tiny, "torch")


def test_only_an_error_that_breaks_the_device_loses_the_worker(tiny, monkeypatch):
    runtime, step = StandInRuntime(), Step([Span(0, [5], [0], 0)], [])
    engine = OnTensors(tiny, "torch", runtime=runtime)
    error = torch.AcceleratorError("CUDA error: an illegal memory access\nSearch for...")
    fail_past(monkeypatch, "norm", 0, error)
    with pytest.raises(torch.AcceleratorError):
        engine.runner.execute(step)
    runtime.fault = error
    with pytest.raises(WorkerLostError, match=r"failed: CUDA error: an illegal memory access$"):
        engine.runner.execute(step)
