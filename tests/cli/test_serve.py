import shutil
import socket
import subprocess

import pytest

from tests.support.server import SERVE, serve
from tests.support.tiny import REAL_MODEL, edit_json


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
    edit_json(folder / "config.json", architectures=["MambaForCausalLM"])
    assert "unsupported architecture MambaForCausalLM" in failure(folder, "--port", 0)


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
