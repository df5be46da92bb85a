"""Embeds texts of mixed length with Stanchion, sentence-transformers and ONNX Runtime.

    python -m benchmarks.retrieval [--texts 256] [--rounds 7] [--threads 2]

Each is timed from strings to vectors, and Stanchion over HTTP. They take turns, and each keeps
its best round. The libraries sort by length, and get their best batch size, found beforehand.
"""

import argparse
import base64
import os
import pydoc_data.topics
import random
import time
from contextlib import ExitStack
from functools import partial

import numpy as np

from benchmarks.serving import serve

MODEL, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
MAX_LENGTH = 256
BATCH_SIZES = (4, 8, 32)
REFERENCE = "sentence-transformers"
ENTRANTS = {
    "Stanchion": (),
    "Stanchion, float32 products": ("--product-dtype", "float32"),
    "Stanchion, int8": ("-q", "int8"),
}


def mixed_texts(count):
    """Passages of Python's manual, from a query's length to a full context, evenly in the log."""
    words = [word for word in " ".join(pydoc_data.topics.topics.values()).split() if word.isalpha()]
    rng = random.Random(0)
    lengths = (round(5 * 40 ** rng.random()) for _ in range(count))
    return [" ".join(words[(at := rng.randrange(len(words) - n)) : at + n]) for n in lengths]


def stanchion(server, texts):
    body = {"input": texts, "encoding_format": "base64", "truncate_prompt_tokens": -1}
    data = server.ok("/v1/embeddings", **body)["data"]
    return np.array([np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in data])


def sentence_transformers(threads):
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(MODEL, device="cpu")
    return lambda batch_size, texts: model.encode(texts, batch_size=batch_size)


def onnx_runtime(file, threads):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(EXPORT, f"onnx/{file}"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(EXPORT, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_LENGTH)

    def embed(batch_size, texts):
        prompts = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order, sums = sorted(range(len(texts)), key=lambda i: len(prompts[i])), {}
        for first in range(0, len(order), batch_size):
            batch = order[first : first + batch_size]
            longest = len(prompts[batch[-1]])
            ids = np.array([prompts[i] + [0] * (longest - len(prompts[i])) for i in batch])
            mask = (ids != 0).astype(np.int64)
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            states = session.run(None, inputs)[0]
            sums.update(zip(batch, (mask[:, None].astype(np.float32) @ states)[:, 0], strict=True))
        vectors = np.array([sums[i] for i in range(len(texts))])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def timed(embed, texts):
    time.sleep(0.1)  # for the threads of the one before to stop spinning
    start = time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - start, vectors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    texts, threads = mixed_texts(arguments.texts), arguments.threads
    libraries = {
        REFERENCE: sentence_transformers(threads),
        "ONNX Runtime": onnx_runtime("model.onnx", threads),
        "ONNX Runtime, int8": onnx_runtime("model_quantized.onnx", threads),
    }
    engines = {}
    for name, embed in libraries.items():
        embed(8, texts[:8])
        size = min(BATCH_SIZES, key=lambda size: timed(partial(embed, size), texts)[0])
        engines[f"{name} (batches of {size})"] = partial(embed, size)
    with ExitStack() as servers:
        for name, flags in ENTRANTS.items():
            server = servers.enter_context(serve(MODEL, "--threads", threads, *flags))
            engines[name] = partial(stanchion, server)
        rounds = [
            {name: timed(embed, texts) for name, embed in engines.items()}
            for _ in range(arguments.rounds)
        ]
        usage = server.ok("/v1/embeddings", input=texts, truncate_prompt_tokens=-1)["usage"]
    best = {name: min(each[name][0] for each in rounds) for name in engines}
    reference = next(iter(engines))
    print(f"{len(texts)} texts, {usage['prompt_tokens']} tokens, {threads} threads")
    print(f"{'':42} texts/s  ratio  least cosine to {REFERENCE}")
    for name, seconds in best.items():
        cosine = (rounds[0][name][1] * rounds[0][reference][1]).sum(axis=1).min()
        print(
            f"{name:42} {len(texts) / seconds:7.0f}  {best[reference] / seconds:5.2f}  {cosine:.6f}"
        )


if __name__ == "__main__":
    main()
