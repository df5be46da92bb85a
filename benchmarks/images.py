"""Time to the first token for an image that is new, against transformers in the same run.

python -m benchmarks.images [--model NAME] [--longest-edge 2048] [--rounds 3]

Both start from a JPEG's bytes, on the same cores. They take turns, and each gives its median.
"""

import argparse
import base64
import io
import json
import statistics
import time
from functools import partial

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.serving import serve
from stanchion.backends.host import available_cores

QUESTION = {"type": "text", "text": "Describe this image."}


def photo(seed):
    blotches = np.random.default_rng(seed).integers(0, 256, (30, 40, 3), np.uint8)
    Image.fromarray(blotches).resize((1600, 1200)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def ask_stanchion(server, jpeg):
    url = "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, QUESTION]
    messages = [{"role": "user", "content": content}]
    reply = server.ok("/v1/chat/completions", messages=messages, max_tokens=1, temperature=0)
    assert not reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["usage"]["prompt_tokens"]


@torch.inference_mode()
def ask_transformers(processor, model, jpeg):
    chat = [{"role": "user", "content": [{"type": "image"}, QUESTION]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(io.BytesIO(jpeg))], return_tensors="pt")
    model.generate(**inputs.to(model.dtype), max_new_tokens=1, do_sample=False)
    return inputs.input_ids.shape[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--longest-edge", type=int, default=2048, help="512 gives one tile")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    args = parser.parse_args()
    torch.set_num_threads(available_cores())
    settings = {"size": {"longest_edge": args.longest_edge}}
    processor = transformers.AutoProcessor.from_pretrained(args.model, **settings)
    load = partial(transformers.AutoModelForImageTextToText.from_pretrained, args.model)
    flags = "--mm-processor-kwargs", json.dumps(settings), "--kv-cache-memory-bytes", "256M"
    with serve(args.model, *flags) as server:
        runners = {"Stanchion": partial(ask_stanchion, server)}
        for dtype in args.dtypes:
            runners[f"transformers, {dtype}"] = partial(
                ask_transformers, processor, load(dtype=dtype)
            )
        seconds, lengths = {name: [] for name in runners}, set()
        for jpeg in map(photo, range(1 + args.rounds)):
            for name, ask in runners.items():
                start = time.perf_counter()
                lengths.add(ask(jpeg))
                seconds[name].append(time.perf_counter() - start)
    (length,) = lengths
    medians = {name: statistics.median(own[1:]) for name, own in seconds.items()}  # warm ones
    print(f"A prompt of {length} tokens")
    for name, median in medians.items():
        print(f"{name:24}{median:7.2f} s{median / medians['Stanchion']:7.2f} x")


if __name__ == "__main__":
    main()
