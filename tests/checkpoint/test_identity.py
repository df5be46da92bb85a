import os
import shutil
from dataclasses import replace

import pytest

from stanchion.checkpoint import identity as identities
from stanchion.checkpoint.config import read_config
from stanchion.checkpoint.identity import identify, open_model, scores_digest
from stanchion.checkpoint.precision import settle
from stanchion.ops import Norm
from stanchion.types.errors import StartupError
from stanchion.types.worker import WorkerConfig
from tests.support.tiny import edit_json, edit_tensors

CHANGED = "is not the file that this engine started with"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def retrain(folder):
    edit_tensors(folder, lambda tensors: [tensor.mul_(2) for tensor in tensors.values()])


def set_time(folder, nanoseconds):
    os.utime(folder / "model.safetensors", ns=(nanoseconds, nanoseconds))


def test_other_weights_are_refused_even_with_the_same_size_and_time(folder):
    identity = identify(folder)
    retrain(folder)
    set_time(folder, identity.files[0].modified)
    with pytest.raises(StartupError, match=CHANGED):
        open_model(identity, None)


def test_another_time_is_refused_only_on_the_engines_own_host(folder):
    identity = identify(folder)
    set_time(folder, 1)
    open_model(replace(identity, host="another"), None)
    with pytest.raises(StartupError, match=CHANGED):
        open_model(identity, None)


def test_a_file_that_changes_while_it_loads_is_refused(folder):
    _, source = open_model(identify(folder), None)
    retrain(folder)
    with pytest.raises(StartupError, match="changed while it was being read"):
        source.norm(Norm("model.norm", 72, 1e-6))


def test_a_worker_keeps_the_config_that_the_engine_read(folder):
    identity = identify(folder)
    (folder / "config.json").write_text("not JSON")
    model, _ = open_model(identity, None)
    assert model.max_length == 1024


def test_the_digest_follows_the_weights_and_the_config_but_not_the_place(tiny, folder):
    digests = [identify(folder).digest]
    set_time(folder, 1)
    assert identify(folder, read_config(folder, 64)).digest == identify(tiny).digest == digests[0]
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"][100, :1].add_(1))
    digests.append(identify(folder).digest)
    edit_json(folder / "config.json", rms_norm_eps=0.1)
    assert len({*digests, identify(folder).digest}) == 3


def test_heavy_files_are_known_by_samples_and_time(folder, monkeypatch):
    monkeypatch.setattr(identities, "HASHED_BYTES", 0)
    set_time(folder, 1)
    digests = {identify(folder).digest}
    retrain(folder)
    for time in (1, 2):
        set_time(folder, time)
        digests.add(identify(folder).digest)
    assert len(digests) == 3


def test_under_longrope_the_digest_follows_the_context(family):
    folder = family("phi3-longrope")[0]
    assert identify(folder, read_config(folder, 32)).digest != identify(folder).digest


@pytest.mark.parametrize(
    "name, backend, device, wanted",
    [
        ("llama", "native", "cpu", "float16"),
        ("llama", "torch", "cpu", "float32"),
        ("llama", "triton", "cuda", "bfloat16"),
        ("llama-sharded-float32", "torch", "npu", "bfloat16"),
        ("llama-tied-float16", "triton", "cuda", "float16"),
        ("gemma3", "native", "cpu", "bfloat16"),
    ],
)
def test_auto_follows_the_back_end_and_the_checkpoint(family, name, backend, device, wanted):
    settled = settle(WorkerConfig(identify(family(name)[0]), "auto", 1), backend, device)
    cache = "int16" if backend == "native" else wanted
    assert (settled.dtype, settled.kv_cache_dtype) == (wanted, cache)
    assert settle(settled, backend, device) == settled


def test_float16_is_refused_where_it_overflows(family):
    with pytest.raises(StartupError, match="overflows --dtype half"):
        settle(WorkerConfig(identify(family("gemma3")[0]), "half", 1), "native", "cpu")


def test_scores_are_known_by_what_flags_mean_and_not_by_their_spelling(tiny):
    def digest(dtype, cache="auto"):
        config = WorkerConfig(identify(tiny), dtype, 1, kv_cache_dtype=cache)
        return scores_digest(settle(config, "native", "cpu"))

    assert digest("auto") == digest("half") != digest("bfloat16")
    assert digest("auto") != digest("auto", "fp8") == digest("float16", "fp8_e4m3")
