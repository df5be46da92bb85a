import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from stanchion.backends import available, registry
from stanchion.backends.device import accelerator
from stanchion.backends.torch.kernels import TorchKernels
from stanchion.backends.triton.chip import Chip
from stanchion.checkpoint.identity import identify
from stanchion.types.errors import StartupError
from stanchion.types.worker import Rank, WorkerConfig
from stanchion.worker.runner import Runner
from tests.backends.device.support import OnTensors, StandInRuntime
from tests.support.tiny import largest_gap, reference_scores, token_ids


def start(folder, **settings):
    return Runner(WorkerConfig(identify(folder), settings.pop("dtype", "auto"), 1, **settings))


def hide(monkeypatch, package):
    find_spec = registry.find_spec
    for module in (available, registry):
        monkeypatch.setattr(module, "find_spec", lambda n: None if n == package else find_spec(n))


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """A driver's file, and a PyTorch that sees an A100 behind it."""
    (driver := tmp_path / "nvidiactl").touch()
    monkeypatch.setitem(
        available.ACCELERATORS, "cuda", ((driver,), "CUDA_VISIBLE_DEVICES", "torch")
    )
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    return driver


def test_a_start_on_the_cpu_does_not_import_pytorch(tiny):
    script = f"""
import os, sys
from stanchion.checkpoint.identity import identify
from stanchion.types.worker import WorkerConfig
from stanchion.worker.runner import Runner
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["ASCEND_RT_VISIBLE_DEVICES"] = ""
config = WorkerConfig(identify({str(tiny)!r}), "auto", 1)
print(Runner(config).load().backend, "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "native False\n"


@pytest.mark.parametrize(
    "visible, device", [("1,0", "cuda"), ("MIG-4c0f", "cuda"), ("", "cpu"), ("-1", "cpu")]
)
def test_a_visible_gpu_is_the_default(gpu, monkeypatch, visible, device):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert registry.best_device() == device
    gpu.unlink()
    assert registry.best_device() == "cpu"


def test_a_gpu_that_the_install_cannot_use_is_mentioned(gpu, monkeypatch, caplog):
    hide(monkeypatch, "torch")
    assert registry.best_device() == "cpu"
    assert "a cuda driver, but no torch" in caplog.text


def test_a_driver_that_pytorch_cannot_use_is_mentioned(gpu, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert registry.best_device() == "cpu"
    assert f"torch {torch.__version__} cannot use it, so the model runs on the CPU" in caplog.text


def test_a_gpu_without_bfloat16_says_which_type_to_use(monkeypatch):
    runtime = StandInRuntime()
    runtime.is_available, runtime.device_count = lambda: True, lambda: 1
    runtime.is_bf16_supported = lambda including_emulation: including_emulation
    monkeypatch.setattr(torch, "cuda", runtime)
    accelerator.open_accelerator(WorkerConfig(None, "float16", 1, device="cuda"))
    with pytest.raises(StartupError, match="no bfloat16 arithmetic; use --dtype float16"):
        accelerator.open_accelerator(WorkerConfig(None, "bfloat16", 1, device="cuda"))


def test_a_triton_that_cannot_build_its_launcher_says_what_it_lacks(monkeypatch):
    class Driver:
        @property
        def active(self):
            raise subprocess.CalledProcessError(1, "gcc")

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=9))
    monkeypatch.setattr("triton.runtime.driver", Driver())
    with pytest.raises(StartupError, match=r"needs a C compiler and Python\.h"):
        Chip.of(torch.device("cuda", 0))


def test_the_default_back_end_is_the_best_that_the_device_can_run(gpu, monkeypatch):
    assert list(map(registry.best_backend, ["cpu", "cuda", "npu"])) == ["native", "triton", "torch"]
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
        assert registry.best_backend("cuda") == "torch"
    hide(monkeypatch, "triton")
    assert registry.best_backend("cuda") == "torch"


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"backend": "native", "device": "cuda"}, "native runs on the CPU"),
        ({"backend": "jax"}, "no back end named jax; there are native, torch, triton"),
        ({"backend": "torch", "device": "abacus"}, "no accelerator named abacus"),
        ({"device": "cuda", "rank": Rank(device_index=63)}, "needs 64 on this host"),
        ({"backend": "triton", "device": "cpu", "dtype": "bfloat16"}, "lacks bfloat16"),
    ],
)
def test_what_cannot_start_says_why(tiny, settings, message):
    with pytest.raises(StartupError, match=message):
        start(tiny, **settings)


def test_what_is_not_installed_is_named(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(StartupError, match="--device npu needs torch_npu"):
        start(tiny, device="npu")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(StartupError, match="needs an NVIDIA GPU"):
        start(tiny, backend="triton", device="cpu")
    hide(monkeypatch, "triton")
    with pytest.raises(StartupError, match=r"needs triton; .* pip install '.\[gpu\]'"):
        start(tiny, backend="triton")


def test_each_rank_opens_its_own_npu(monkeypatch):
    runtime, opened = StandInRuntime(), []
    runtime.is_available, runtime.device_count = lambda: True, lambda: 2
    runtime.set_device = opened.append
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace())
    monkeypatch.setattr(accelerator, "torch", SimpleNamespace(npu=runtime, device="{}:{}".format))
    config = WorkerConfig(None, "auto", 1, device="npu", rank=Rank(device_index=1))
    assert accelerator.open_accelerator(config).description == "a stand-in"
    assert opened == ["npu:1"]


class CountingKernels(TorchKernels):
    norms = 0

    def norm(self, x, norm, dtype):
        CountingKernels.norms += 1
        return super().norm(x, norm, dtype)


def test_another_package_supplies_kernels_through_an_entry_point(tiny, tmp_path, monkeypatch):
    (info := tmp_path / "plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        f"[stanchion.backends]\ncounting = {__name__}:CountingKernels\nbroken = absent:Kernels\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    engine, ids = OnTensors(tiny, "counting"), token_ids(20)
    assert largest_gap(engine.scores(ids), reference_scores(tiny, ids)) < 3e-4
    assert (engine.device.backend, CountingKernels.norms) == ("counting", 5)
    with pytest.raises(StartupError, match="the broken back end cannot be imported"):
        start(tiny, backend="broken")
