"""Checks that the wheel, installed in the environment given, serves a real model.

It is started as the Containerfile starts it, with no compiler on the path and no PyTorch.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

from huggingface_hub import constants

from tests.support.server import ROOT, serve
from tests.support.tiny import REAL_MODEL

# As a container running vLLM's image was given them, but for the port and the cache's folder.
ARGUMENTS = f"""--seed 1234 --trust-remote-code --tensor-parallel-size=1 --max-model-len=8192
    --gpu-memory-utilization=0.99 --max-num-batched-tokens=131072 --max-log-len=100
    --use-v2-block-manager --num-speculative-tokens=5 --ngram-prompt-lookup-max=4
    --enable-prefix-caching --speculative-model=[ngram] --download-dir={constants.HF_HUB_CACHE}"""

environment = Path(sys.argv[1]).absolute()
assert not list(environment.glob("lib/*/site-packages/torch"))
recipe = (ROOT / "Containerfile").read_text()
entry_point = json.loads(re.search(r"^ENTRYPOINT (.*)", recipe, re.MULTILINE)[1])
command = entry_point[entry_point.index("stanchion") :]
variables = re.search(r"^ENV (HOME=.*)", recipe, re.MULTILINE)[1]

with tempfile.TemporaryDirectory() as cache:
    env = dict(pair.split("=") for pair in variables.replace("/cache", cache).split())
    env |= {"PATH": str(environment / "bin"), "PYTHONPATH": ""}
    with serve(f"--model={REAL_MODEL}", *ARGUMENTS.split(), command=command, env=env) as server:
        assert "//0.0.0.0:" in server.url
        assert server.try_complete(prompt="", stream=True).status_code == 400
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.ok("/v1/chat/completions", messages=question, temperature=0)
        assert "Paris" in reply["choices"][0]["message"]["content"]
        assert server.choice(guided_regex="[0-9]{3}")["text"].isdigit()
        assert server.status("/") == server.status("/static/main.js") == 200
print("The wheel serves, with no compiler.")
