"""Perplexity of SmolLM2-135M-Instruct, on the prose of Python's language reference.

python -m benchmarks.perplexity formats --peer LLAMA_CPP/build/bin
python -m benchmarks.perplexity cache
python -m benchmarks.perplexity products
python -m benchmarks.perplexity dual-chunk
"""

import argparse
import json
import math
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers

from benchmarks.models import folder_of
from benchmarks.peer import PEER_FORMATS, gguf_file
from stanchion import LLM, SamplingParams

WINDOW, WINDOWS = 512, 24
LONG, STRETCH = 16384, 4096
DUAL_CHUNK = {"chunk_size": 6144, "local_size": 1024, "original_max_position_embeddings": 8192}


def text_and_tokens() -> tuple[str, list[int]]:
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    # Topics overlap, and a repeated paragraph would measure copying.
    text = "\n\n".join(dict.fromkeys(" ".join(part.split()) for part in paragraphs))
    # The file's own rules, which llama.cpp follows too.
    tokenizer = tokenizers.Tokenizer.from_file(str(folder_of("135M") / "tokenizer.json"))
    return text, tokenizer.encode(text).ids


def logprobs(llm: LLM, ids: list[int]) -> list[float]:
    """Of each token after the first."""
    params = SamplingParams(max_tokens=0, prompt_logprobs=0, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": ids}, params, use_tqdm=False)
    pairs = zip(output.prompt_logprobs[1:], ids[1:], strict=True)
    return [entries[token].logprob for entries, token in pairs]


def perplexity(scores: list[float]) -> float:
    return math.exp(-sum(scores) / len(scores))


def windowed_perplexity(ids: list[int], **options: str | None) -> float:
    """As llama-perplexity scores: the second half of each window."""
    windows = [ids[i * WINDOW : (i + 1) * WINDOW] for i in range(WINDOWS)]
    with LLM(folder_of("135M"), **options) as llm:
        return perplexity([s for w in windows for s in logprobs(llm, w)[WINDOW // 2 :]])


def compare_caches() -> None:
    ids = text_and_tokens()[1]
    for kind in ("auto", "fp8"):
        print(f"{kind}: {windowed_perplexity(ids, kv_cache_dtype=kind):.4f}", flush=True)


def compare_products() -> None:
    ids = text_and_tokens()[1]
    for kind in ("float32", "int16"):
        print(f"{kind}: {windowed_perplexity(ids, product_dtype=kind):.4f}", flush=True)


def compare_formats(peer: Path) -> None:
    (text, ids), folder = text_and_tokens(), folder_of("135M")
    with tempfile.NamedTemporaryFile("w") as file:
        print(text, file=file, flush=True)
        for format, name in PEER_FORMATS.items():
            ours = windowed_perplexity(ids, quantization=None if format == "16-bit" else format)
            flags = f"-f {file.name} -c {WINDOW} --chunks {WINDOWS} --no-escape".split()
            command = [peer / "llama-perplexity", "-m", gguf_file(peer, folder, "135M", format)]
            log = subprocess.run([*command, *flags], capture_output=True, text=True, check=True)
            theirs = re.search(r"PPL = ([\d.]+)", log.stdout + log.stderr)[1]
            print(f"{format}: {ours:.4f}    llama.cpp {name}: {theirs}", flush=True)


def compare_attention() -> None:
    ids = text_and_tokens()[1][:LONG]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(shutil.copytree(folder_of("135M"), temporary, dirs_exist_ok=True))
        config = json.loads((folder / "config.json").read_text())
        for name, dual_chunk in (("plain", None), ("dual chunk", DUAL_CHUNK)):
            config |= {"max_position_embeddings": LONG, "dual_chunk_attention_config": dual_chunk}
            (folder / "config.json").write_text(json.dumps(config))
            with LLM(folder) as llm:
                scores = logprobs(llm, ids)
            parts = [f"{perplexity(scores[i : i + STRETCH]):.1f}" for i in range(0, LONG, STRETCH)]
            print(f"{name}: {perplexity(scores):.1f}; by {STRETCH} tokens: {', '.join(parts)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=["formats", "cache", "products", "dual-chunk"])
    parser.add_argument("--peer", type=Path, help="the folder with llama-perplexity")
    given = parser.parse_args()
    if given.comparison == "dual-chunk":
        compare_attention()
    elif given.comparison == "cache":
        compare_caches()
    elif given.comparison == "products":
        compare_products()
    elif given.peer is None:
        parser.error("comparing formats needs --peer")
    else:
        compare_formats(given.peer)
