"""Runs llama.cpp on the same weights. docs/performance.md says how to build it."""

import json
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

from benchmarks.workloads import LOCAL
from stanchion.ops.host import available_cores
from tests.support.server import eventually

# llama.cpp's counterpart of each of our weight formats.
PEER_FORMATS = {"16-bit": "F16", "int8": "Q8_0", "int4": "Q4_0"}


def gguf_file(peer: Path, folder: Path, name: str, format: str) -> Path:
    """Converts the model once, and keeps the result beside the peer's programs."""
    whole, path = (peer / f"{name}-{kind}.gguf" for kind in ("F16", PEER_FORMATS[format]))
    if not whole.exists():
        _convert(folder, whole)
    if not path.exists():
        command = [peer / "llama-quantize", whole, path, PEER_FORMATS[format]]
        subprocess.run(command, check=True, capture_output=True)
    return path


@contextmanager
def serve_peer(peer: Path, model: Path) -> Iterator[str]:
    """With the fastest of the settings that were tried. Yields its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"-t {available_cores()} -np 16 -c 73728 -no-kvu -fa on --host 127.0.0.1 --port {port}"
    url, quiet = f"http://127.0.0.1:{port}", subprocess.DEVNULL

    def is_up() -> bool:
        assert process.poll() is None, "llama-server did not start"
        try:
            return bool(LOCAL.open(f"{url}/health"))
        except OSError:
            return False

    command = [peer / "llama-server", "-m", model, *flags.split()]
    with subprocess.Popen(command, stdout=quiet, stderr=quiet) as process:
        try:
            eventually(is_up, 300)
            yield url
        finally:
            process.kill()


def _interleave_rotary(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """GGUF rotates neighbouring rows of a head; Hugging Face rotates its two halves."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).reshape(weight.shape)


def _add_tokenizer(out: gguf.GGUFWriter, folder: Path) -> None:
    spec = json.loads((folder / "tokenizer.json").read_text())
    special = {token["content"]: token["id"] for token in spec["added_tokens"]}
    vocab = spec["model"]["vocab"] | special
    tokens, kinds = sorted(vocab, key=vocab.__getitem__), gguf.TokenType
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types([kinds.CONTROL if token in special else kinds.NORMAL for token in tokens])
    out.add_token_merges(
        [m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]]
    )
    out.add_add_bos_token(False)


def _convert(folder: Path, target: Path) -> None:
    """For Llama checkpoints with SmolLM2's tokenizer."""
    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    out = gguf.GGUFWriter(target, "llama")
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads)
    out.add_head_count_kv(kv_heads)
    out.add_rope_freq_base(config["rope_theta"])
    out.add_rope_dimension_count(config["hidden_size"] // heads)
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    _add_tokenizer(out, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _interleave_rotary(weight, heads if "q_proj" in name else kv_heads)
        stored = weight.to(torch.float16 if weight.ndim == 2 else torch.float32)
        out.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored.numpy())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
