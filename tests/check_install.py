"""Checks that a plain install, in the environment given, serves a real model without PyTorch."""

import sys
from pathlib import Path

from tests.support.server import serve
from tests.support.tiny import REAL_MODEL

environment = Path(sys.argv[1]).absolute()
assert not list(environment.glob("lib/*/site-packages/torch"))
with serve(REAL_MODEL, command=(environment / "bin/stanchion", "serve")) as server:
    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = server.ok("/v1/chat/completions", messages=question, temperature=0)
    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert server.choice(guided_regex="[0-9]{3}")["text"].isdigit()
print("The plain install serves.")
