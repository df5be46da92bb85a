"""The one table of what becomes of each of vLLM's flags and variables."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stanchion.cli.parsing import CONFIG, Flag
from stanchion.cli.values import (
    integer,
    json_object,
    length,
    number,
    one_of,
    size,
    switch,
)

# fmt: off
ENGINE_FLAGS = {
    "model": [
        Flag("model", str, "a Hub name or a folder; the flag's name may be left out"),
        Flag("revision", str, "the Hub branch, tag or commit"),
        Flag("tokenizer", str, "take the tokenizer from this model instead"),
        Flag("tokenizer-revision", str, "the tokenizer's branch, tag or commit"),
        Flag("download-dir", str, "the Hub cache folder"),
        Flag("quantization", str, "int8, int4, awq, gptq, fp8 or ascend", ("-q",)),
        Flag("max-model-len", length, "prompt plus reply, in tokens (default: the model's)"),
        CONFIG,
    ],
    "requests": [
        Flag("served-model-name", str, "names that clients use for the model", many=True),
        Flag("chat-template", str, "a Jinja template, or its file"),
        Flag("default-chat-template-kwargs", json_object, "the template's variables, as JSON"),
        Flag("tool-call-parser", one_of("hermes", "llama3_json"),
             "hermes or llama3_json (default: picked from the template)"),
        Flag("reasoning-parser", one_of("deepseek_r1", "qwen3"), "deepseek_r1 or qwen3"),
        Flag("generation-config", str, "auto, vllm for neutral defaults, or a folder"),
        Flag("override-generation-config", json_object, "sampling defaults, as JSON"),
        Flag("max-logprobs", integer, "most top logprobs a request may ask for (default: 20)"),
        Flag("seed", integer, "seeds the requests that bring no seed"),
    ],
    "devices": [
        Flag("device", one_of("auto", "cpu", "cuda", "npu"), "auto, cpu, cuda or npu"),
        Flag("backend", str, "auto, native, triton, torch or an installed plugin"),
        Flag("threads", integer, "for each rank (default: its share of the usable cores)"),
        Flag("tensor-parallel-size", integer, "ranks that share each layer", ("-tp",)),
        Flag("pipeline-parallel-size", integer, "stages of consecutive layers", ("-pp",)),
        Flag("distributed-executor-backend", str, "mp (default) or ray"),
        Flag("enforce-eager", switch, "capture no CUDA graphs"),
        Flag("compilation-config", json_object, '{"cudagraph_capture_sizes":[1,8]}', ("-cc",)),
    ],
    "cache": [
        Flag("dtype", str, "float16, bfloat16 or float32; on native, for the cache alone"),
        Flag("block-size", integer, "tokens in a cache page (default: 16)"),
        Flag("gpu-memory-utilization", number, "share of a GPU's memory to use (default: 0.92)"),
        Flag("kv-cache-memory-bytes", size, "the cache's size (on a CPU: half of free memory)"),
        Flag("num-gpu-blocks-override", size, "the cache's size in pages"),
        Flag("enable-prefix-caching", switch, "reuse the cache for shared prefixes (default: on)"),
    ],
    "scheduling": [
        Flag("max-num-seqs", size, "requests that run at once (default: 256)"),
        Flag("max-num-batched-tokens", size, "tokens in a step (default: sized for the device)"),
        Flag("enable-chunked-prefill", switch, "split long prompts over steps (default: on)"),
        Flag("speculative-config", json_object, '{"method":"ngram","num_speculative_tokens":4}',
             ("-sc",)),
    ],
}

SERVER_FLAGS = [
    Flag("host", str, "address to listen on (default: 127.0.0.1)"),
    Flag("port", integer, "(default: 8000)"),
    Flag("api-key", str, "keys that clients must send (or set VLLM_API_KEY)", many=True),
    Flag("max-num-queued-reqs", size, "past this, requests get a 503 (default: 2048)"),
    Flag("shutdown-timeout", number, "seconds to finish requests after SIGTERM (default: 25)"),
    Flag("enable-log-requests", switch, "log each request's id and size, never its text"),
    Flag("disable-log-stats", switch, "leave out the periodic line of statistics"),
    Flag("dry-run", switch, "show what becomes of each flag, and the memory plan"),
]

# The older spelling of --speculative-config. Each flag's help is the key that it sets there.
OLDER_SPECULATION = [
    Flag("speculative-model", str, "model"),
    Flag("num-speculative-tokens", integer, "num_speculative_tokens"),
    Flag("ngram-prompt-lookup-max", integer, "prompt_lookup_max"),
    Flag("ngram-prompt-lookup-min", integer, "prompt_lookup_min"),
]

ALWAYS_ON = "it is always on"
OWN_KERNELS = "the back end picks its own kernels"
OWN_SCHEDULER = "the scheduler has one way of working"

# No value of these can change a reply. Each flag's help is the reason in its notice.
IGNORED = [
    Flag("trust-remote-code", switch, "code from a model's repository is never run"),
    Flag("code-revision", str, "code from a model's repository is never run"),
    Flag("enable-auto-tool-choice", switch, ALWAYS_ON),
    Flag("enable-server-load-tracking", switch, ALWAYS_ON),
    Flag("enable-prompt-tokens-details", switch, ALWAYS_ON),
    Flag("enable-request-id-headers", switch, ALWAYS_ON),
    Flag("enable-reasoning", switch, "--reasoning-parser alone turns it on"),
    Flag("scheduling-policy", str, "requests go by priority, then by arrival"),
    Flag("max-log-len", str, "prompts are never logged"),
    Flag("uvicorn-log-level", str, "there is no access log"),
    Flag("disable-uvicorn-access-log", switch, "there is no access log"),
    Flag("disable-fastapi-docs", switch, "there are no such pages"),
    Flag("disable-frontend-multiprocessing", switch, "workers are always child processes"),
    Flag("api-server-count", str, "one process serves HTTP"),
    Flag("use-v2-block-manager", switch, "there is one block manager"),
    Flag("swap-space", str, "a preempted request is recomputed"),
    Flag("preemption-mode", str, "a preempted request is recomputed"),
    Flag("prefix-caching-hash-algo", str, "cache keys are always SHA-256"),
    Flag("async-scheduling", switch, OWN_SCHEDULER),
    Flag("num-scheduler-steps", str, OWN_SCHEDULER),
    Flag("max-num-partial-prefills", str, OWN_SCHEDULER),
    Flag("long-prefill-token-threshold", str, OWN_SCHEDULER),
    Flag("stream-interval", str, "tokens are sent as they come"),
    Flag("attention-backend", str, OWN_KERNELS),
    Flag("disable-cascade-attn", switch, OWN_KERNELS),
    Flag("disable-custom-all-reduce", switch, "ranks only gather; they never reduce"),
    Flag("enable-expert-parallel", switch, "experts are split as other layers are"),
    Flag("max-seq-len-to-capture", str, "graphs are captured for every length"),
    Flag("optimization-level", str, "nothing is compiled", ("-O",)),
    Flag("guided-decoding-backend", str, "llguidance runs every grammar"),
    Flag("chat-template-content-format", str, "a message's parts are joined into one string"),
    Flag("limit-mm-per-prompt", str, "models take only text"),
]


@dataclass(frozen=True, slots=True)
class Unsupported:
    """A flag that would change results or safety. Only its harmless values are taken."""

    flag: Flag
    harmless: tuple[object, ...]


def _refused(name: str, read: Callable[[str], Any], reason: str, *harmless: object) -> Unsupported:
    return Unsupported(Flag(name, read, reason, many=name == "lora-modules"), harmless)


NO_LORA = "there is no LoRA; merge the adapter into the weights"
EDIT_CONFIG = "edit config.json in a copy of the model's folder"
USE_PROXY = "put a proxy in front of the server"

UNSUPPORTED = [
    _refused("kv-cache-dtype", str, "--dtype sets the cache's type", "auto"),
    _refused("logprobs-mode", str, "logprobs are always raw", "raw_logprobs"),
    _refused("load-format", str, "weights are read from safetensors", "auto", "safetensors"),
    _refused("config-format", str, "config.json is the only format", "auto", "hf"),
    _refused("tokenizer-mode", str, "tokenizer.json is the only format", "auto", "hf"),
    _refused("model-impl", str, "only the built-in models run", "auto", "vllm"),
    _refused("task", str, "models only generate", "auto", "generate"),
    _refused("runner", str, "models only generate", "auto", "generate"),
    _refused("response-role", str, "replies come from the assistant", "assistant"),
    _refused("data-parallel-size", integer, "start a server for each replica", 1),
    _refused("cpu-offload-gb", number, "weights stay on their device", 0),
    _refused("hf-overrides", json_object, EDIT_CONFIG, {}),
    _refused("rope-scaling", json_object, EDIT_CONFIG, {}),
    _refused("rope-theta", str, EDIT_CONFIG),
    _refused("disable-sliding-window", switch, EDIT_CONFIG, False),
    _refused("enable-lora", switch, NO_LORA, False),
    _refused("lora-modules", str, NO_LORA),
    _refused("skip-tokenizer-init", switch, "the tokenizer is always loaded", False),
    _refused("trust-request-chat-template", switch, "clients cannot send templates", False),
    _refused("return-tokens-as-token-ids", switch, "set it in each request", False),
    _refused("enable-force-include-usage", switch, "set stream_options in each request", False),
    _refused("structured-outputs-config", json_object, "use --reasoning-parser", {}),
    _refused("logits-processors", str, "there are no plugins"),
    _refused("tool-parser-plugin", str, "there are no plugins"),
    _refused("middleware", str, "there are no plugins"),
    _refused("kv-transfer-config", json_object, "caches are not shared between servers"),
    _refused("hf-token", str, "set HF_TOKEN"),
    _refused("ssl-keyfile", str, USE_PROXY),
    _refused("ssl-certfile", str, USE_PROXY),
    _refused("allowed-origins", str, USE_PROXY),
    _refused("root-path", str, USE_PROXY),
]

# What each variable that is read does. Any other that starts with VLLM_ gets a notice.
VARIABLES = {
    "VLLM_API_KEY": "the default of --api-key",
    "VLLM_LOG_STATS_INTERVAL": "seconds between lines of statistics",
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "lets --max-model-len pass the model's limit",
}
# fmt: on
