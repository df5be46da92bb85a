"""Fetching a model, from a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import select
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download
from safetensors.numpy import save

from stanchion.engine.launch import resolve
from stanchion.engine.plan import LaunchPlan
from stanchion.models.towers.tower import VISION
from stanchion.types.config import EngineConfig
from stanchion.types.errors import StartupError
from tests.support.adapters import make_adapter
from tests.support.tiny import make_checkpoint
from tests.support.vision import make_vision_checkpoint

COMMIT = "a" * 40
NAME = "org/tiny"


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        files, path = self.server.files, self.path.partition("?")[0]
        name = path.partition("/resolve/")[2].partition("/")[2]
        self.server.requests += 1
        if self.server.refused and self.server.refused in path:
            self.send_response(403)
            self.send_header("X-Error-Message", "Enable gated repositories for your token")
            self.end_headers()
            return b""
        commit = COMMIT if COMMIT in path else self.server.newest
        if "/tree/" in path:
            entries = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": COMMIT} for n in files
            ]
            body = json.dumps(entries).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode()
        else:
            body = files[name]
            self.server.fetched.add(name)
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return body

    def do_GET(self):
        if self.server.is_silent:
            select.select([self.connection], [], [], 5)  # until the client leaves
            return
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("published"), shard_size="100KB")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(published, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.fetched = dict(published), set()
        server.newest, server.requests = COMMIT, 0
        server.refused, server.is_silent = None, False
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        template = constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    """Resolves the model, and says which files that fetched."""

    def run(**flags):
        hub.fetched.clear()
        resolve(EngineConfig(model=NAME, download_dir=str(tmp_path), **flags))
        return hub.fetched

    return run


def test_only_what_is_needed_is_fetched_and_then_the_hub_is_left_alone(hub, fetch, published):
    others = "modeling.py", "consolidated.safetensors", "model.bin", "vocab.json"
    hub.files |= dict.fromkeys(others, b"x")
    assert fetch() == set(published)
    hub.requests = 0
    assert not fetch() and hub.requests == 0


def test_an_embedder_brings_its_modules(hub, fetch, published):
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    modules = {
        "modules.json": json.dumps([{"path": p, "type": k} for p, k in kinds.items()]).encode(),
        "sentence_bert_config.json": b"{}",
        "1_Pooling/config.json": b"{}",
        "2_Dense/config.json": b'{"out_features": 5, "bias": false}',
        "2_Dense/model.safetensors": save({"linear.weight": np.ones((5, 72), np.float32)}),
    }
    hub.files |= modules | dict.fromkeys(("2_Dense/pytorch_model.bin", "onnx/config.json"), b"x")
    assert fetch() == {*published, *modules}


def test_a_lost_shard_is_fetched_from_the_cached_commit(hub, fetch, tmp_path):
    fetch()
    shard = min(tmp_path.glob("*/snapshots/*/*.safetensors"))
    shard.resolve().unlink()
    shard.unlink()
    hub.newest = "b" * 40
    assert fetch() == {shard.name} and shard.exists()


@pytest.mark.parametrize(
    "is_cached",
    [
        lambda name: not name.startswith("model") or name.startswith("model-00001"),
        lambda name: not name.startswith("model"),
        lambda name: not name.startswith("tokenizer"),
        lambda name: name != "chat_template.jinja",
    ],
    ids=["one shard and no index", "consolidated alone", "no tokenizer", "no template"],
)
def test_what_another_program_left_out_is_fetched(hub, fetch, published, tmp_path, is_cached):
    hub.files["consolidated.safetensors"] = b"x"
    for name in filter(is_cached, hub.files):
        hf_hub_download(NAME, name, cache_dir=tmp_path)
    assert fetch() == {name for name in published if not is_cached(name)}


def test_offline_a_whole_cache_starts_and_a_partial_one_is_refused(fetch, tmp_path, monkeypatch):
    fetch()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (template,) = tmp_path.glob("*/snapshots/*/chat_template.jinja")
    moved = template.rename(template.with_suffix(".moved"))
    with pytest.raises(StartupError, match="not wholly in the cache"):
        fetch()
    moved.rename(template)
    assert not fetch()


@pytest.mark.parametrize("refused", ["/api/", "/resolve/"])
def test_the_hubs_reason_for_a_refusal_is_given(hub, fetch, refused):
    hub.refused = refused
    with pytest.raises(StartupError, match=r"403.*Enable gated repositories"):
        fetch()


def test_a_web_page_in_place_of_the_hub_is_named(fetch, monkeypatch):
    def answer(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n<html>Sign in</html>")

    monkeypatch.setattr(Hub, "do_GET", answer)
    with pytest.raises(StartupError, match="not JSON; check HF_ENDPOINT"):
        fetch()


def test_the_reason_why_the_hub_is_not_reached_is_given(fetch, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(StartupError, match="Connection refused"):
            fetch()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match="HF_HUB_OFFLINE"):
        fetch()


def test_a_cache_without_a_list_does_not_wait_for_a_silent_hub(
    hub, fetch, tmp_path, monkeypatch, caplog
):
    for name in hub.files:
        hf_hub_download(NAME, name, cache_dir=tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    hub.is_silent = True
    assert not fetch() and "Going on with the cached files of org/tiny" in caplog.text
    assert "timed out" in caplog.text


def test_a_cache_under_a_tilde_keeps_its_commit(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for hub.newest in (COMMIT, "b" * 40):
        plan = LaunchPlan(EngineConfig(model=NAME, download_dir="~/models"))
        assert plan.repository.commit == COMMIT


def test_a_cache_that_cannot_be_read_is_named(fetch, monkeypatch):
    fetch()
    monkeypatch.setattr(os, "listdir", Mock(side_effect=PermissionError(13, "Permission denied")))
    with pytest.raises(StartupError, match=r"cannot read the Hub's cache.*Permission denied"):
        fetch()


@pytest.mark.parametrize("name", ["tokenizer.json", "model-00001-of-00003.safetensors"])
def test_a_link_into_another_users_folder_is_named(fetch, tmp_path, monkeypatch, name):
    def stat(path, *, follow_symlinks=True, real=os.stat, **options):
        if follow_symlinks and str(path).endswith(name):  # a mode would not stop root
            raise PermissionError(13, "Permission denied")
        return real(path, follow_symlinks=follow_symlinks, **options)

    fetch()
    (folder,) = tmp_path.glob("*/snapshots/*")
    monkeypatch.setattr(os, "stat", stat)
    for model in NAME, str(folder):
        with pytest.raises(StartupError, match=f"{name}: Permission denied"):
            _ = resolve(EngineConfig(model=model, download_dir=str(tmp_path)))[0].text


def test_offline_a_cache_without_its_processor_serves_text(hub, tmp_path, monkeypatch, caplog):
    folder = make_vision_checkpoint("idefics3", tmp_path / "published")
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    config = EngineConfig(model=NAME, download_dir=str(tmp_path))
    # As the first release filled it.
    snapshot_download(NAME, cache_dir=tmp_path, ignore_patterns="*processor_config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert VISION not in resolve(config)[1].config and "Images will be refused" in caplog.text
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert VISION in resolve(config)[1].config


def test_an_adapter_is_fetched_by_name_at_its_newest_commit(hub, tiny, tmp_path, monkeypatch):
    def read(path):
        flags = {"model": str(tiny), "download_dir": str(tmp_path), "lora_modules": (f"a={path}",)}
        return LaunchPlan(EngineConfig(**flags)).adapters.named["a"].adapter

    for seed, hub.newest in enumerate((COMMIT, "b" * 40)):
        make_adapter(tiny, folder := tmp_path / str(seed), seed)
        hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        hub.files["checkpoint-9/adapter_model.safetensors"] = b"x"
        assert read(NAME) == read(folder)
    assert hub.fetched == {"adapter_config.json", "adapter_model.safetensors"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read(NAME) == read(folder) != read(tmp_path / "0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hub.newest = "c" * 40
    hub.files["adapter_model.bin"] = hub.files.pop("adapter_model.safetensors")
    with pytest.raises(StartupError, match="pickled"):
        read(NAME)


def with_config(**changes):
    return lambda files: {"config.json": json.dumps(json.loads(files["config.json"]) | changes)}


@pytest.mark.parametrize(
    "change, flags, message",
    [
        (with_config(architectures=["Mamba"], model_type="m"), {}, "unsupported architecture"),
        (with_config(quantization_config={"quant_method": "hqq"}), {}, "hqq is not supported"),
        (with_config(), {"quantization": "awq"}, "not quantised"),
        (with_config(), {"max_model_len": 2000}, "above the model's limit"),
        (with_config(), {"max_model_len": 1000, "num_gpu_blocks_override": 2}, "room for 32"),
        (with_config(), {"backend": "jax"}, "no back end named jax"),
        (lambda _: {"tokenizer.json": "{"}, {}, "tokenizer.json"),
        (lambda _: {"generation_config.json": '{"top_p": 7}'}, {}, "top_p"),
    ],
)
def test_the_small_files_refuse_before_weights_are_fetched(hub, fetch, change, flags, message):
    hub.files |= {name: text.encode() for name, text in change(hub.files).items()}
    with pytest.raises(StartupError, match=message):
        fetch(**flags)
    assert not any(name.endswith(".safetensors") for name in hub.fetched)


@pytest.mark.parametrize(
    "names, message",
    [
        (["tiny.Q4_K_M.gguf"], "is GGUF"),
        (["config.json", "tiny.Q4_K_M.gguf"], "is GGUF"),
        (["adapter_config.json", "adapter_model.safetensors"], "is a LoRA adapter"),
        (["adapter_config.json", "checkpoint-9/adapter_model.safetensors"], "is a LoRA adapter"),
        (["Q4_K_M/tiny-00001-of-00002.gguf"], "is GGUF"),
        (["params.json", "consolidated.safetensors"], "Mistral's own format"),
        (["config.json", "pytorch_model.bin"], "is pickled"),
    ],
)
def test_what_is_not_a_model_is_named_on_the_hub_and_on_disk(hub, fetch, tmp_path, names, message):
    hub.files = dict.fromkeys(names, b"{}")
    with pytest.raises(StartupError, match=message):
        fetch()
    folder = tmp_path / "local"
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")
    with pytest.raises(StartupError, match=message):
        resolve(EngineConfig(model=str(folder)))


def test_a_models_folder_in_the_cache_is_named(fetch, tmp_path):
    fetch()
    with pytest.raises(StartupError, match="folders in its snapshots"):
        resolve(EngineConfig(model=str(tmp_path / "models--org--tiny")))


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("tiny.gguf", b"", "is GGUF"),
        ("sha256-6a07", b"GGUF\3\0\0\0", "is GGUF"),
        ("adapter_model.safetensors", b"", "is from a LoRA adapter"),
        ("model.safetensors", b"", "is a file; give the folder"),
    ],
)
def test_a_file_in_place_of_a_folder_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(StartupError, match=f"{name} {message}"):
        resolve(EngineConfig(model=str(tmp_path / name)))
