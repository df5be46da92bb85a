import shutil
import sys

import pytest

from stanchion.backends import available
from stanchion.checkpoint.identity import identify
from stanchion.cli.main import main
from stanchion.engine.plan import LaunchPlan
from stanchion.engine.plan_memory import forecast
from stanchion.types.config import EngineConfig
from stanchion.types.worker import Grid
from tests.backends.device.support import OnTensors
from tests.support.offline import Offline
from tests.support.quantised import QUANTISED
from tests.support.tiny import edit_json, edit_tensors


@pytest.fixture
def dry_run(capsys):
    """Its status and what it said."""

    def run(folder, flags=""):
        capsys.readouterr()
        status = main(["serve", str(folder), "--dry-run", *flags.split()])
        return status, " ".join("".join(capsys.readouterr()).split())

    return run


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def test_it_needs_only_a_config_and_shows_no_key(tiny, tmp_path, dry_run):
    shutil.copy(tiny / "config.json", tmp_path)
    status, said = dry_run(tmp_path, "--api-key hunter2 --swap-space 4 --kv-cache-memory-bytes 1M")
    assert status == 0 and "--swap-space 4 no effect" in said and "hunter2" not in said
    assert "tensors not here" in said and "tokenizer not here" in said
    # Two layers of keys and values, for two heads of 12 and a scale, in two bytes each.
    assert "208 bytes a token" in said and f"{2**20 // 208 // 16 * 16:,} tokens" in said


@pytest.mark.parametrize(
    "flags, token_bytes",
    [("-tp 2", 104), ("-tp 6", 104), ("-tp 2 -pp 2", 52), ("-tp 2 --kv-cache-dtype fp8", 48)],
)
def test_it_plans_for_one_rank(tiny, dry_run, flags, token_bytes):
    """Each of two layers has two KV heads, which cannot be cut any finer."""
    _, said = dry_run(tiny, f"{flags} --kv-cache-memory-bytes 1M")
    assert f" {token_bytes} bytes a token on each rank" in said
    assert f"{2**20 // token_bytes // 16 * 16:,} tokens" in said


def test_it_checks_quantization_against_the_model(folder, dry_run):
    assert dry_run(folder, "-q int4")[0] == 0
    assert "is not quantised" in dry_run(folder, "-q awq")[1]
    edit_json(folder / "config.json", quantization_config={"quant_method": "awq", "bits": 4})
    assert dry_run(folder, "-q awq_marlin")[0] == 0
    assert "is already awq" in dry_run(folder, "-q int4")[1]


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda f: edit_tensors(f, lambda t: t.pop("model.norm.weight")), "lacks the tensor"),
        (lambda f: (f / "tokenizer.json").unlink(), "tokenizer.json"),
        (lambda f: edit_json(f / "generation_config.json", top_p=7), "top_p"),
    ],
)
def test_it_refuses_files_that_a_start_would(folder, dry_run, spoil, message):
    spoil(folder)
    status, said = dry_run(folder)
    assert status and message in said


@pytest.mark.parametrize("name", QUANTISED)
def test_the_config_alone_foretells_the_size_of_the_tensors(family, name):
    folder = family(name)[0]
    plan = LaunchPlan(EngineConfig(model=str(folder)))
    foretold, found = (forecast(plan, known).device for known in (None, identify(folder)))
    # Which small modules were left as floats, only the tensors tell.
    tolerance = 0.25 if "deepseek" in name else 0
    assert foretold.weight_bytes == pytest.approx(found.weight_bytes, tolerance)


@pytest.mark.parametrize("name, grid", [("mistral", None), ("qwen3.5", Grid(2, 2))])
def test_the_plan_has_the_cache_that_the_workers_report(family, name, grid):
    folder, split = family(name)[0], grid or Grid()
    sizes = {"tensor_parallel_size": split.tensor_size, "pipeline_parallel_size": split.stages}
    planned = forecast(
        LaunchPlan(EngineConfig(model=str(folder), **sizes)), identify(folder)
    ).device
    assert planned.cache_groups == Offline(folder, grid=grid).device.cache_groups


def test_the_plan_counts_a_devices_adapter_slots(tiny):
    def planned(**flags):
        return forecast(LaunchPlan(EngineConfig(model=str(tiny), **flags)), identify(tiny)).device

    slots = {"enable_lora": True, "max_loras": 3, "max_lora_rank": 20}
    torch = {"backend": "torch", "dtype": "float32"}
    worker = {"adapter_slots": 3, "max_adapter_rank": 20}
    real = [OnTensors(tiny, "torch", own).device.weight_bytes for own in (worker, {})]
    more = planned(**torch, **slots).weight_bytes - planned(**torch).weight_bytes
    assert more == real[0] - real[1] > 0
    assert planned(**slots).weight_bytes == planned().weight_bytes


def test_it_names_every_flag_that_the_model_or_the_host_refuses(family, dry_run):
    flags = "-q awq --max-model-len 1M --dtype half --backend jax"
    status, said = dry_run(family("gemma3")[0], flags)
    causes = "is not quantised", "above the model's limit", "overflows", "no back end named jax"
    assert status and all(cause in said for cause in causes)


@pytest.mark.parametrize(
    "flags, missing, message",
    [
        ("--backend native --device cuda", "ray", "native runs on the CPU"),
        ("--backend triton", "triton", "needs triton"),
        ("--device cuda", "torch", "needs torch"),
        ("--device npu", "torch_npu", "needs torch_npu"),
        ("--distributed-executor-backend ray", "ray", "needs ray"),
        ("--tool-call-parser hf", "ray", "needs a model that has a response_template"),
    ],
)
def test_it_refuses_flags_that_a_start_would(tiny, dry_run, monkeypatch, flags, missing, message):
    monkeypatch.setitem(sys.modules, missing, None)
    status, said = dry_run(tiny, flags)
    assert status and message in said


def test_it_plans_for_the_accelerator_that_a_start_would_take(tiny, dry_run, monkeypatch):
    found = (tiny / "config.json",), "CUDA_VISIBLE_DEVICES", "torch"
    monkeypatch.setattr(available, "ACCELERATORS", {"cuda": found})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert "triton, on --device cuda types --dtype bfloat16" in dry_run(tiny)[1]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "native, on --device cpu types --dtype float16" in dry_run(tiny)[1]


@pytest.mark.parametrize(
    "machine, flags, cache, products",
    [
        ("x86_64", "", "int16", "int16"),
        ("x86_64", "--product-dtype float32", "float16", "float32"),
        ("x86_64", "--dtype float32", "float32", "float32"),
        ("x86_64", "--kv-cache-dtype fp8", "fp8", "int16"),
        ("aarch64", "", "float16", "float32"),
        ("aarch64", "--product-dtype int16", "int16", "int16"),
    ],
)
def test_it_names_the_number_formats(tiny, dry_run, monkeypatch, machine, flags, cache, products):
    monkeypatch.setattr("platform.machine", lambda: machine)
    assert f"a cache in {cache} products --product-dtype {products}" in dry_run(tiny, flags)[1]


def test_it_shows_what_a_draft_holds_and_costs(tiny, dry_run):
    status, said = dry_run(tiny, f"-sc.model {tiny} -sc.num_speculative_tokens 3")
    assert status == 0 and "of them; its cache is in the pages below" in said
    assert "a guess costs about 100% of the target's pass" in said


def test_it_says_when_states_leave_fewer_seats_than_were_asked_for(family, tiny, dry_run):
    flags = "--kv-cache-memory-bytes 4M --max-model-len 64 --max-num-seqs"
    assert "sequences at once" in dry_run(family("qwen3.5")[0], f"{flags} 10000")[1]
    assert "sequences at once" not in dry_run(family("qwen3.5")[0], f"{flags} 1")[1]
    assert "sequences at once" not in dry_run(tiny, f"{flags} 10000")[1]


def test_a_local_folder_must_have_all_its_shards_or_none(family, tiny, tmp_path, dry_run):
    folder = shutil.copytree(family("llama-sharded-float32")[0], tmp_path / "model")
    first, *others = sorted(folder.glob("*.safetensors"))
    first.unlink()
    as_draft = f"-sc.model {folder} -sc.num_speculative_tokens 3"
    for status, said in dry_run(folder), dry_run(tiny, as_draft):
        assert status and f"{first.name} is missing" in said
    for shard in others:
        shard.unlink()
    assert "tensors not here" in dry_run(folder)[1]


def test_it_reports_stores_that_this_host_lacks_and_writes_nothing(tiny, tmp_path, dry_run):
    flags = f"--kv-offloading-size 1e6 --kv-cache-dir {tiny}/config.json/x"
    status, said = dry_run(tiny, flags)
    assert status == 0 and "A start on this host would fail" in said
    assert "GiB of memory are free" in said and "config.json is not a folder" in said
    assert "would fail" not in dry_run(tiny, f"--kv-cache-dir {tmp_path}/new/pages")[1]
    assert not list(tmp_path.iterdir())


def test_it_refuses_a_port_that_cannot_exist(tiny, dry_run):
    assert "--port must be from 0 to 65535" in dry_run(tiny, "--port 99999")[1]
