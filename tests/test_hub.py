"""Fetching a model, from a stand-in for the Hub on loopback."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.tiny import make_checkpoint

COMMIT = "a" * 40
FETCH = "import sys, stanchion.hub as hub; print(hub.model_folder('org/tiny', None, sys.argv[1]))"


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        files, path = self.server.files, self.path.partition("?")[0]
        name = path.rpartition("/")[2]
        if "/tree/" in path:
            entries = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": COMMIT} for n in files
            ]
            body = json.dumps(entries).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "org/tiny", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            body = files[name]
            self.server.fetched.add(name)
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = make_checkpoint(tmp_path / "source", shard_size="100KB")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        server.fetched = set()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def fetch(cache):
    return subprocess.run([sys.executable, "-c", FETCH, cache], capture_output=True, text=True)


def test_only_what_is_needed_is_fetched_and_only_what_is_missing_again(hub, tmp_path):
    needed = set(hub.files)
    hub.files |= dict.fromkeys(("modeling.py", "consolidated.safetensors", "model.bin"), b"x")
    first = fetch(tmp_path / "cache")
    assert hub.fetched == needed and "100%" in first.stderr, first.stderr
    hub.fetched.clear()
    assert (fetch(tmp_path / "cache").stdout, hub.fetched) == (first.stdout, set())
    shard = min((tmp_path / "cache").glob("*/snapshots/*/*.safetensors"))
    shard.resolve().unlink()
    shard.unlink()
    fetch(tmp_path / "cache")
    assert hub.fetched == {shard.name} and shard.exists()


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    hub.files["config.json"] = b'{"architectures": ["MambaForCausalLM"]}'
    assert "unsupported architecture" in fetch(tmp_path / "cache").stderr
    assert not any(name.endswith(".safetensors") for name in hub.fetched)
