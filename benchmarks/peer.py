"""Runs llama.cpp and OpenVINO on the same weights. docs/performance.md says how to get them."""

import re
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from benchmarks.serving import eventually
from benchmarks.workloads import LOCAL
from stanchion.backends.host import available_cores

# llama.cpp's counterpart of each of our weight formats.
PEER_FORMATS = {"16-bit": "F16", "int8": "Q8_0", "int4": "Q4_0"}
OPENVINO_FORMATS = {"16-bit": "fp16", "int8": "int8", "int4": "int4"}


def gguf_file(peer: Path, folder: Path, name: str, format: str) -> Path:
    """Converts the model once, and keeps the result beside the peer's programs."""
    whole, path = (peer / f"{name}-{kind}.gguf" for kind in ("F16", PEER_FORMATS[format]))
    if not whole.exists():
        _convert(peer, folder, whole)
    if not path.exists():
        command = [peer / "llama-quantize", whole, path, PEER_FORMATS[format]]
        subprocess.run(command, check=True, capture_output=True)
    return path


def serve_llama_cpp(
    peer: Path, folder: Path, name: str, format: str
) -> AbstractContextManager[str]:
    """With the fastest of the settings that were tried."""
    flags = f"-t {available_cores()} -np 16 -c 73728 -no-kvu -fa on --host 127.0.0.1 --port"
    model = gguf_file(peer, folder, name, format)
    return _serve(peer / "llama-server", "-m", model, *flags.split())


def serve_openvino(
    environment: Path, folder: Path, name: str, format: str
) -> AbstractContextManager[str]:
    """Exports the model once, and keeps the result beside the environment."""
    weights = OPENVINO_FORMATS[format]
    model = environment.parent / f"{name}-{weights}"
    if not model.exists():
        flags = f"--task text-generation-with-past --weight-format {weights}".split()
        export = [environment / "bin/optimum-cli", "export", "openvino", "-m", folder, *flags]
        subprocess.run([*export, model], check=True)
    return _serve(environment / "bin/python", Path(__file__).with_name("openvino_server.py"), model)


@contextmanager
def _serve(*program: Path | str) -> Iterator[str]:
    """The port is the program's last argument. Yields its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, quiet = f"http://127.0.0.1:{port}", subprocess.DEVNULL

    def is_up() -> bool:
        assert process.poll() is None, f"{program[0]} did not start"
        try:
            return bool(LOCAL.open(f"{url}/health"))
        except OSError:
            return False

    with subprocess.Popen([*program, str(port)], stdout=quiet, stderr=quiet) as process:
        try:
            eventually(is_up, 300)
            yield url
        finally:
            process.kill()


def _convert(peer: Path, folder: Path, target: Path) -> None:
    """With llama.cpp's own converter, from the sources that the peer was built from."""
    settings = (peer.parent / "CMakeCache.txt").read_text()
    sources = Path(re.search(r"^CMAKE_HOME_DIRECTORY:INTERNAL=(.+)", settings, re.MULTILINE)[1])
    command = [sys.executable, sources / "convert_hf_to_gguf.py", folder, "--outfile", target]
    # It expects a draft layer in Qwen3.5, and refuses the flag for a family that has none.
    flags = ["--no-mtp"] if "Qwen3_5" in (folder / "config.json").read_text() else []
    subprocess.run([*command, "--outtype", "f16", *flags], check=True)
