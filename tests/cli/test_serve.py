import shutil
import socket
import subprocess

import pytest

from stanchion.cli.flags import parse_serve
from stanchion.types.config import Speculation
from stanchion.types.errors import StartupError
from tests.support.server import SERVE, serve
from tests.support.tiny import REAL_MODEL, edit_json


def test_flags_take_vllms_spellings():
    line = """--model=m --max_model_len 2K --kv-cache-memory-bytes=1.5g --no-enable-prefix-caching
        --enable-chunked-prefill false --served-model-name a b"""
    engine, server = parse_serve(line.split())
    assert (engine.model, engine.max_model_len) == ("m", 2048)
    assert engine.kv_cache_memory_bytes == 1_500_000_000
    assert not engine.enable_prefix_caching and not engine.enable_chunked_prefill
    assert (server.host, server.served_model_name) == ("127.0.0.1", ("a", "b"))


@pytest.mark.parametrize(
    "flags, wanted",
    [
        ('--speculative_config {"method":"ngram","num_speculative_tokens":2}', (2, 5, 5)),
        (
            '--speculative-config {"model":"[ngram]",'
            '"num_speculative_tokens":2,"prompt_lookup_max":4}',
            (2, 4, 4),
        ),
        (
            "--speculative-model=[ngram] --num-speculative-tokens=5 --ngram-prompt-lookup-max=4",
            (5, 1, 4),
        ),
    ],
)
def test_new_and_old_speculation_flags_keep_their_own_defaults(flags, wanted):
    assert parse_serve(["m", *flags.split()])[0].speculation == Speculation(*wanted)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--block-size 0", "block.size"),
        ("--max-num-seqs many", "max-num-seqs"),
        ("--dtype int8", "dtype"),
        ('--speculative-config {"method":"eagle","num_speculative_tokens":2}', "ngram"),
        ("--speculative-model [ngram]", "num_speculative_tokens"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(StartupError, match=message):
        parse_serve(["m", *flags.split()])


def failure(*arguments):
    """The one line that a failed start prints, beside its log."""
    result = subprocess.run(
        [*SERVE, *map(str, arguments)], capture_output=True, text=True, timeout=120
    )
    (line,) = (line for line in result.stderr.splitlines() if " INFO " not in line)
    assert result.returncode == 1 and line.startswith("stanchion: error: ")
    return line


def test_a_failed_start_is_one_clear_line(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "no model folder" in failure(tmp_path / "absent", "--port", 0)
    assert "cannot get the model absent/model" in failure("absent/model", "--port", 0)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "already in use" in failure(tiny, "--port", busy.getsockname()[1])
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"version https://git-lfs")
    assert "model.safetensors is damaged" in failure(folder, "--port", 0)
    edit_json(folder / "config.json", architectures=["GPT2LMHeadModel"])
    assert "unsupported architecture GPT2LMHeadModel" in failure(folder, "--port", 0)


def test_a_cached_model_starts_without_the_network_and_without_pytorch(real_server):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        with serve(REAL_MODEL, env=env) as server:
            assert "this machine only" in server.log()
            (worker,) = server.workers()
            mapped = [
                m.path for process in (worker, worker.parent()) for m in process.memory_maps()
            ]
            assert mapped and not any("libtorch" in path for path in mapped)
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()
