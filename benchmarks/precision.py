"""How far each way of multiplying moves logprobs from those of transformers in float32.

python -m benchmarks.precision [MODEL ...]
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.perplexity import logprobs, text_and_tokens
from stanchion import LLM
from stanchion.checkpoint.hub import model_folder

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
TOKENS = 1000


def reference(folder: Path, ids: list[int], dtype: torch.dtype) -> np.ndarray:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.inference_mode():
        scores = model(torch.tensor([ids])).logits[0, :-1].float().log_softmax(-1)
    return scores[range(len(ids) - 1), ids[1:]].numpy()


def compare(name: str) -> None:
    folder = model_folder(name, None, None)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(text_and_tokens()[0], truncation=True, max_length=TOKENS)
    results = {"transformers in bfloat16": reference(folder, ids, torch.bfloat16)}
    for kind in ("int16", "float32"):
        with LLM(folder, product_dtype=kind) as llm:
            results[f"{kind} products"] = np.array(logprobs(llm, ids))
    wanted = reference(folder, ids, torch.float32)
    for label, scores in results.items():
        errors = abs(scores - wanted)
        print(f"{name}, {label}: mean {errors.mean():.2g}, worst {errors.max():.2g}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    for model in parser.parse_args().models:
        compare(model)
