import subprocess
import sys

import torch
from triton.runtime.interpreter import InterpretedFunction

from benchmarks import gpu_kernels
from benchmarks.gpu_shapes import SHAPES
from stanchion.backends.triton.kernels import TritonKernels
from tests.backends.device.ahead_of_time import CHIPS, NoWeights
from tests.backends.device.meta import MetaDevice
from tests.backends.device.support import KERNELS
from tests.support.server import ROOT

# What a bare GPU machine lacks.
SCRIPT = """
import runpy, sys
for name in ("llguidance", "starlette", "stanchion.backends.native"):
    sys.modules[name] = None
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def test_the_gpu_benchmark_runs_to_its_end_at_a_tiny_size(tmp_path):
    parts, saved = (
        ("repeats", "draws", "attention", "model", "worker", "Qwen2.5-7B-LoRA", "encoder"),
        tmp_path / "results.txt",
    )
    command = sys.executable, "-c", SCRIPT, *parts, "--smoke", "--results", saved
    ended = subprocess.run(command, cwd=ROOT, text=True, stdout=subprocess.PIPE)
    lines = ended.stdout.splitlines()
    assert (ended.returncode, lines[-1]) == (0, "0 checks failed"), ended.stdout
    assert sum(line.startswith("ok") for line in lines) == 26
    assert saved.read_text() == ended.stdout


def test_the_parts_after_one_that_raises_get_a_new_process(tmp_path):
    spoil = "import torch; torch.randn = torch.from_numpy = None"  # as a fault spoils a GPU
    parts, saved = ("repeats", "draws"), tmp_path / "results.txt"
    command = sys.executable, "-c", spoil + SCRIPT, *parts, "--smoke", "--results", saved
    assert subprocess.run(command, cwd=ROOT, stdout=subprocess.DEVNULL).returncode == 1
    lines = saved.read_text().splitlines()
    assert sum(line.startswith("ok") for line in lines) == 2 and lines[-1] == "1 checks failed"


def test_it_serves_a_model_and_races_a_peer_without_transformers(tiny, server, tmp_path):
    script = "import sys; sys.modules['transformers'] = None; import benchmarks.gpu as b; b.main()"
    race = "--serve", tiny, "--peer", server.url, "--flags=--threads 1 --kv-cache-memory-bytes 8M"
    before, saved = server.metric("vllm:prompt_tokens_total"), tmp_path / "results.txt"
    command = sys.executable, "-c", script, *race, "--smoke", "--results", saved
    subprocess.run(command, cwd=ROOT, check=True)
    assert "so the ratio is" in saved.read_text()
    assert server.metric("vllm:prompt_tokens_total") > before


def test_its_models_start_and_run_at_full_size_and_launch_every_kernel(monkeypatch):
    """On the meta device, so all the host's work is done, and nothing is computed."""
    launched = {"_mark_history", "_penalise", "_survey", "_pick"}  # by `draws`
    rotations, move = set(), torch.Tensor.to

    def note_launch(kernel, *_, **named):
        launched.add(kernel.__name__)
        rotations.add(named.get("ROTATIONS"))

    def stay_on_meta(x, *target, **named):
        return x if target == ("cpu",) else move(x, *target, **named)

    monkeypatch.setenv("TRITON_INTERPRET", "0")  # or bfloat16 would be refused
    monkeypatch.setattr(InterpretedFunction, "run", note_launch)
    monkeypatch.setattr(gpu_kernels, "open_accelerator", lambda config: MetaDevice())
    monkeypatch.setattr(gpu_kernels, "RandomWeights", NoWeights)
    monkeypatch.setattr(torch, "equal", torch.is_same_size)
    monkeypatch.setattr(torch.Tensor, "to", stay_on_meta)

    def on_hopper(device, dtype):
        return TritonKernels(device, dtype, CHIPS[90])

    for shape in SHAPES.values():
        assert len(gpu_kernels._hidden_states(shape, on_hopper, 2500, 1, is_smoke=False)) == 2501
    assert launched == KERNELS and 3 in rotations
