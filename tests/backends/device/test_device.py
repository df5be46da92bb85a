"""What only an accelerator does, with a stand-in for its runtime: graphs, memory and faults."""

from itertools import chain
from unittest import mock

import pytest
import torch

from stanchion.backends.device import backend as tensor_backend
from stanchion.backends.device import passes
from stanchion.backends.device.accelerator import RESERVED_BYTES, Accelerator
from stanchion.backends.torch.kernels import TorchKernels
from stanchion.backends.triton.kernels import TritonKernels
from stanchion.checkpoint.identity import identify, open_model
from stanchion.ops import Linear
from stanchion.parallel.program import rank_program
from stanchion.types.errors import StartupError, WorkerLostError
from stanchion.types.request import Request
from stanchion.types.step import GREEDY, SAMPLE, Draw, Sampler, Span, Step
from stanchion.types.worker import Grid, Rank
from tests.backends.device.meta import META, on_meta_device, span_on_first_pages
from tests.backends.device.support import CPU, OnTensors, StandInRuntime, one_launch_at_a_time
from tests.support.tiny import largest_gap, token_ids

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows hold anything

GIB = 1 << 30
EAGER = {"graph_sizes": ()}


@pytest.mark.parametrize("name", ["qwen3.5", "deepseek-v3.2"])
def test_graphs_replay_mixed_steps_with_the_bits_of_eager_ones(family, name):
    warm = Sampler(seed=3, temperature=1)
    requests = [Request(token_ids(2), warm, 4), Request(token_ids(14, 1), GREEDY, 1)]
    folder, runtime, idle = family(name)[0], StandInRuntime(), StandInRuntime()
    engine = OnTensors(folder, "triton", {"graph_sizes": (2, 6)}, runtime=runtime, step_tokens=7)
    eager = OnTensors(folder, "triton", EAGER, runtime=idle)
    assert engine.run(requests) == eager.run(requests)
    # Of 7, 7, 4 and 1 rows: two past the largest graph, a decode beside a chunk, and a decode.
    assert engine.stats.computed_tokens == 19
    assert [graph.replays for graph in runtime.graphs] == [1, 1] and not idle.graphs


def test_a_pass_with_more_pages_than_a_graph_can_list_runs_without_it(tiny, monkeypatch):
    monkeypatch.setattr(passes, "GRAPH_PAGES", 2)
    runtime = StandInRuntime()
    engine = OnTensors(tiny, "triton", {"graph_sizes": (1, 5000)}, runtime=runtime)
    for pages in ([0, 1], [0, 1, 2]):
        engine.runner.execute(Step([Span(0, [5], [pages], 0)], []))
    assert [graph.replays for graph in runtime.graphs] == [1]


@pytest.mark.parametrize("name", ["dual-chunk", "gpt-oss", "glm5", "qwen3.5-moe", "nemotron-h"])
def test_an_npu_replays_decodes_of_any_length_from_graphs(family, name, monkeypatch):
    monkeypatch.setattr(passes, "GRAPH_LENGTH", 64)
    lengths = ((1, 2), (14, 20), (75, 3), (30, 4))
    requests = [Request(token_ids(length, length), GREEDY, reply) for length, reply in lengths]
    folder, runtime = family(name)[0], StandInRuntime(graph_class="NPUGraph")
    engine = OnTensors(folder, "torch", {"graph_sizes": (1, 4)}, 256, runtime=runtime)
    got, wanted = ([*chain(*own.run(requests))] for own in (engine, OnTensors(folder, "torch")))
    assert [row.token for row in got] == [row.token for row in wanted]
    assert largest_gap([row.logprob for row in got], [row.logprob for row in wanted]) < 1e-4
    # Four rows and then one, each for lengths of 256, 128 and 64.
    assert [graph.replays for graph in runtime.graphs] == [0, 2, 1, 0, 0, 16]


@pytest.mark.parametrize("name", ["gemma4-moe", "glm5", "qwen3.5-moe", "awq-64-deepseek"])
def test_no_pass_or_draw_in_pytorch_reads_a_value_from_the_device(family, name):
    """The meta device has shapes and no data, so a wait or a shape from data would raise."""
    model, source = open_model(identify(family(name)[0]), None)
    kernels = TorchKernels(META, torch.float32)
    passes = on_meta_device(rank_program(model, Rank()), source, kernels, length=512, slots=2)
    for rows in (1, 40, 200):
        passes.forward([span_on_first_pages(passes.cache, start, rows) for start in (0, 100)])
        samplers = GREEDY, Sampler(temperature=1, top_p=0.9, repetition_penalty=1.1)
        passes.draw([0, 1], [Draw(own, 1, SAMPLE, 2, bytes(4), bytes(99)) for own in samplers])
    assert passes.hidden.is_meta


def test_a_split_model_narrows_its_experts_at_start_up_alone(family, monkeypatch):
    (folder, reference), ids = family("qwen3.5-moe"), token_ids(5)
    engine = OnTensors(folder, "torch", grid=Grid(2, 1))
    monkeypatch.delattr(Linear, "narrowed")
    assert largest_gap(engine.scores(ids), reference(ids)) < 3e-4


def test_a_step_of_256_streams_reads_the_head_once(tiny, monkeypatch):
    engine = OnTensors(tiny, "torch", EAGER, 4096, runtime=StandInRuntime(), max_sequences=256)
    own, rows = engine.backend.passes, []
    head = own._head
    monkeypatch.setattr(own, "_head", lambda batch, x: (rows.append(len(x)), head(batch, x))[1])
    engine.run([Request([token], GREEDY, 1) for token in range(256)])
    assert rows == [256]


def test_greedy_rows_in_pytorch_are_not_sorted(tiny, monkeypatch):
    sort, sorted_rows = torch.Tensor.sort, []
    monkeypatch.setattr(
        torch.Tensor, "sort", lambda x, **named: (sorted_rows.append(len(x)), sort(x, **named))[1]
    )
    samplers = GREEDY, Sampler(temperature=1), GREEDY
    OnTensors(tiny, "torch").run([Request([5], own, 1 + (own is GREEDY)) for own in samplers])
    assert sorted_rows == [1]


@pytest.mark.parametrize(
    "name, kernel", [("llama", "norm"), ("lfm2", "convolve"), ("qwen3.5", "scan")]
)
def test_the_self_check_refuses_bits_that_depend_on_the_batch(family, name, kernel, monkeypatch):
    sound = getattr(TritonKernels, kernel)

    def drifting(self, x, *rest):
        return sound(self, x, *rest) * (1 + 2**-23 * (len(x) == 17))

    monkeypatch.setattr(TritonKernels, kernel, drifting)
    with pytest.raises(StartupError, match="other bits in a batch of 17 than in one of 22"):
        OnTensors(family(name)[0], "triton", tokens=32, self_check=True)


def test_the_self_check_refuses_a_state_that_resumes_wrongly(family, monkeypatch):
    sound = TritonKernels.scan

    def forgetful(self, qkv, gates, layer, batch):
        layer.updates.zero_()
        return sound(self, qkv, gates, layer, batch)

    monkeypatch.setattr(TritonKernels, "scan", forgetful)
    with pytest.raises(StartupError, match="other bits in a batch of 3 "):
        OnTensors(family("qwen3.5")[0], "triton", tokens=8, self_check=True)


@pytest.mark.parametrize("name", ["qwen2", "glm5"])
def test_three_stages_pass_the_self_check_on_values_that_are_not_zero(family, name):
    (folder, reference), ids = family(name), token_ids(5)
    with one_launch_at_a_time():
        engine = OnTensors(folder, "triton", tokens=8, self_check=True, grid=Grid(1, 3))
        assert all(runner._backend.passes.hidden[0].any() for runner in engine.runner.runners)
        assert largest_gap(engine.scores(ids), reference(ids)) < 3e-4


def test_the_cache_gets_what_is_left_of_the_memory_share():
    runtime = StandInRuntime(free=14 * GIB, total=16 * GIB)
    device = Accelerator(CPU, runtime, share=0.5)
    runtime.free -= 3 * GIB
    assert device.cache_room(needed=2 * GIB) == (8 - 3 - 2) * GIB - RESERVED_BYTES
    assert device.cache_room(needed=GIB) == (8 - 3 - 2 - 1) * GIB - RESERVED_BYTES  # a tower's
    assert device.cache_room(needed=9 * GIB) == 0
    with pytest.raises(StartupError, match=r"0.75 asks for 12.0 GiB, but only 11.0 GiB"):
        Accelerator(CPU, runtime, share=0.75)


@pytest.mark.parametrize(
    "span, cause",
    [
        (Span(0, [333], [[0]], 0), "token"),
        (Span(0, [-3], [[0]], 0), "token"),
        (Span(0, [5], [[128]], 0), "page"),
        (Span(704, [5], [[0] * 99], 0), "position"),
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
        ("attend", torch.OutOfMemoryError("CUDA out of memory."), (12, 256)),
        ("pick", RuntimeError("NPU out of memory. Tried to allocate"), (2048, 12)),
    ],
)
def test_running_out_of_memory_shrinks_the_step_for_a_while(
    tiny, monkeypatch, method, error, limits
):
    engine, ids = OnTensors(tiny, "torch", EAGER, runtime=StandInRuntime()), token_ids(50)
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

    monkeypatch.setattr("stanchion.backends.device.weights.Weights._new", no_room)
    with pytest.raises(StartupError, match="no room for the weights; use more devices"):
        OnTensors(tiny, "torch")


def test_a_capture_that_fails_names_the_way_round_it():
    runtime = StandInRuntime()
    runtime.graph = mock.Mock(side_effect=RuntimeError("too many streams"))
    with pytest.raises(StartupError, match=r"too many streams\nUse --enforce-eager"):
        Accelerator(CPU, runtime, 0.5).capture(lambda: None)


def test_only_an_error_that_breaks_the_device_loses_the_worker(tiny, monkeypatch):
    runtime, step = StandInRuntime(), Step([Span(0, [5], [[0]], 0)], [])
    engine = OnTensors(tiny, "torch", EAGER, runtime=runtime)
    error = torch.AcceleratorError("CUDA error: an illegal memory access\nSearch for...")
    fail_past(monkeypatch, "norm", 0, error)
    with pytest.raises(torch.AcceleratorError):
        engine.runner.execute(step)
    runtime.fault = error
    with pytest.raises(WorkerLostError, match=r"failed: CUDA error: an illegal memory access$"):
        engine.runner.execute(step)
