"""The table of flags, and the parser that is built from it."""

import argparse
import dataclasses
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from stanchion.server.config import ServerConfig
from stanchion.types.config import EngineConfig
from stanchion.types.errors import StartupError

SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def size(text: str) -> int:
    """A count. The suffixes k, m and g are powers of 1000, and K, M and G of 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?=.)|\d+)([kmgKMG]?)", text)
    if not match or ("." in match[1] and not match[2]):
        raise ValueError(text)
    return round(float(match[1]) * SUFFIXES[match[2]])


def length(text: str) -> int | None:
    return None if text in ("auto", "-1") else size(text)


def switch(text: str) -> bool:
    if text.lower() not in ("true", "1", "yes", "false", "0", "no"):
        raise ValueError(text)
    return text.lower() in ("true", "1", "yes")


def json_object(text: str) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError(text)
    return value


@dataclass(frozen=True, slots=True)
class Flag:
    name: str
    read: Callable[[str], Any]
    help: str
    many: bool = False


FLAGS: dict[str, list[Flag]] = {
    "model": [
        Flag("model", str, "a Hub name or a folder; may also come first, without the flag"),
        Flag("revision", str, "the Hub branch, tag or commit"),
        Flag("tokenizer", str, "take the tokenizer from this model instead"),
        Flag("tokenizer-revision", str, "the tokenizer's branch, tag or commit"),
        Flag("download-dir", str, "the Hub cache folder"),
        Flag("chat-template", str, "a Jinja template, or its file"),
        Flag("generation-config", str, "auto, vllm for neutral defaults, or a folder"),
        Flag("max-model-len", length, "prompt plus reply, in tokens (default: the model's)"),
        Flag("max-logprobs", int, "most top logprobs a request may ask for (default: 20)"),
        Flag("seed", int, "seeds the requests that bring no seed"),
    ],
    "server": [
        Flag("host", str, "address to listen on (default: 127.0.0.1)"),
        Flag("port", int, "(default: 8000)"),
        Flag("served-model-name", str, "names that clients use for the model", many=True),
        Flag("api-key", str, "keys that clients must send (or set VLLM_API_KEY)", many=True),
        Flag("max-num-queued-reqs", size, "past this, requests get a 503 (default: 2048)"),
        Flag("shutdown-timeout", float, "seconds to finish requests after SIGTERM (default: 25)"),
    ],
    "device and cache": [
        Flag("dtype", str, "the cache's type: float16 (default), bfloat16 or float32"),
        Flag("threads", int, "(default: the cores that the process may use)"),
        Flag("block-size", int, "tokens in a cache page (default: 16)"),
        Flag("kv-cache-memory-bytes", size, "the cache's size (default: half of free memory)"),
        Flag("num-gpu-blocks-override", size, "the cache's size in pages"),
    ],
    "scheduling": [
        Flag("max-num-seqs", size, "requests that run at once (default: 256)"),
        Flag("max-num-batched-tokens", size, "tokens in a step (default: sized for the device)"),
        Flag("enable-prefix-caching", switch, "reuse the cache for shared prefixes (default: on)"),
        Flag("enable-chunked-prefill", switch, "split long prompts over steps (default: on)"),
    ],
    "speculation": [
        Flag("speculative-config", json_object, '{"method":"ngram","num_speculative_tokens":4}'),
        Flag("speculative-model", str, "the older spelling: [ngram]"),
        Flag("num-speculative-tokens", int, "the longest draft"),
        Flag("ngram-prompt-lookup-max", int, "the longest suffix to look up"),
        Flag("ngram-prompt-lookup-min", int, "the shortest suffix to look up (default: 1)"),
    ],
}

OLDER_SPECULATION = {
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(message)


def _parser() -> Parser:
    parser = Parser("stanchion serve", "%(prog)s MODEL [flags]", argument_default=argparse.SUPPRESS)
    parser.add_argument("positional_model", nargs="?", help=argparse.SUPPRESS)
    for title, flags in FLAGS.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            name = f"--{flag.name}"
            if flag.read is switch:
                action = group.add_argument(
                    name, type=switch, nargs="?", const=True, help=flag.help
                )
                group.add_argument(
                    f"--no-{flag.name}", dest=action.dest, action="store_false", help="turn it off"
                )
            else:
                nargs = "+" if flag.many else None
                group.add_argument(name, type=flag.read, nargs=nargs, metavar="X", help=flag.help)
    return parser


def parse_serve(arguments: Sequence[str]) -> tuple[EngineConfig, ServerConfig]:
    dashed = [re.sub(r"^--[\w-]+", lambda m: m[0].replace("_", "-"), word) for word in arguments]
    values = vars(_parser().parse_args(dashed))
    if "positional_model" in values:
        values["model"] = values.pop("positional_model")
    if "model" not in values:
        raise StartupError("name a model: stanchion serve MODEL")
    if older := {key: values.pop(old) for old, key in OLDER_SPECULATION.items() if old in values}:
        if "speculative_config" in values:
            raise StartupError("use --speculative-config or the older flags, not both")
        values["speculative_config"] = {"prompt_lookup_min": 1} | older
    if "api_key" not in values and os.environ.get("VLLM_API_KEY"):
        values["api_key"] = [os.environ["VLLM_API_KEY"]]
    if "" in values.get("api_key", ()):
        raise StartupError("--api-key is empty")
    server: dict[str, Any] = {
        field.name: tuple(value) if isinstance(value := values.pop(field.name), list) else value
        for field in dataclasses.fields(ServerConfig)
        if field.name in values
    }
    return EngineConfig(**values), ServerConfig(**server)
