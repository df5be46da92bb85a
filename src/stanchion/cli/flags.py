"""The one table of what becomes of each of vLLM's flags and variables."""

from collections.abc import Callable
from dataclasses import dataclass
from os.path import expanduser
from typing import Any

from stanchion.cli.parsing import CONFIG, Flag
from stanchion.cli.values import (
    integer,
    json_object,
    length,
    media_limits,
    number,
    one_of,
    size,
    strings,
    switch,
    url_path,
)
from stanchion.text.formats.table import REASONING_PARSERS, TOOL_PARSERS

# fmt: off
ENGINE_FLAGS = {
    "model": [
        Flag("model", str, "a Hub name or a folder; the flag's name may be left out"),
        Flag("revision", str, "the Hub branch, tag or commit"),
        Flag("tokenizer", str, "take the tokenizer from this model instead"),
        Flag("tokenizer-revision", str, "the tokenizer's branch, tag or commit"),
        Flag("download-dir", expanduser, "the Hub cache folder"),
        Flag("quantization", str, "int8 or int4 at load, or the checkpoint's own method", ("-q",)),
        Flag("max-model-len", length, "prompt plus reply, in tokens (default: the model's)"),
        CONFIG,
    ],
    "images": [
        Flag("language-model-only", switch, "load no vision tower, and refuse images"),
        Flag("limit-mm-per-prompt", media_limits, '{"image":4} (default: 999)'),
        Flag("mm-processor-kwargs", json_object, '{"max_pixels":1048576}'),
        Flag("allowed-local-media-path", expanduser, "the folder that file: URLs may be read from"),
        Flag("allowed-media-domains", str, "hosts from which images may be fetched", many=True),
    ],
    "pooling": [
        Flag("runner", str, "auto, generate or pooling"),
        Flag("convert", str, "auto, none, embed or classify: what a pooling model gives"),
        Flag("task", str, "the older spelling of both: generate, embed, classify or score"),
        Flag("pooler-config", json_object, '{"pooling_type":"MEAN","use_activation":false}',
             ("--override-pooler-config",)),
    ],
    "requests": [
        Flag("served-model-name", str, "names that clients use for the model", many=True),
        Flag("chat-template", expanduser, "a Jinja template, or its file"),
        Flag("default-chat-template-kwargs", json_object, "the template's variables, as JSON"),
        Flag("tool-call-parser", one_of(*TOOL_PARSERS, "hf"),
             "as vLLM names it, such as hermes (default: picked from the model's files)"),
        Flag("reasoning-parser", one_of(*REASONING_PARSERS, "hf"), "such as qwen3 or deepseek_r1"),
        Flag("generation-config", expanduser, "auto, vllm for neutral defaults, or a folder"),
        Flag("override-generation-config", json_object, "sampling defaults, as JSON"),
        Flag("max-logprobs", integer, "most top logprobs a request may ask for (default: 20)"),
        Flag("stream-interval", integer, "tokens that a stream gathers into a chunk (default: 1)"),
        Flag("structured-outputs-config", json_object, '{"disable_additional_properties":true}'),
        Flag("request-memory-bytes", size, "for all bodies, prompts and replies (default: 1G)"),
        Flag("seed", integer, "seeds the requests that bring no seed"),
    ],
    "adapters": [
        Flag("enable-lora", switch, "let requests name LoRA adapters"),
        Flag("lora-modules", str, "NAME=PATH for each, where PATH is a folder or a Hub name",
             many=True),
        Flag("max-loras", integer, "adapters that run at once; others wait (default: 8)"),
        Flag("max-lora-rank", integer, "(default: 16, or the largest in --lora-modules)"),
        Flag("lora-target-modules", str, "experts, kv_b_proj or both, to give them slots too",
             many=True),
    ],
    "devices": [
        Flag("device", one_of("auto", "cpu", "cuda", "npu"), "auto, cpu, cuda or npu"),
        Flag("backend", str, "auto, native, triton, torch or an installed plugin"),
        Flag("threads", integer, "for each rank (default: its share of the usable cores)"),
        Flag("tensor-parallel-size", integer, "ranks that share each layer", ("-tp",)),
        Flag("pipeline-parallel-size", integer, "stages of consecutive layers", ("-pp",)),
        Flag("data-parallel-size", integer, "replicas behind this one address", ("-dp",)),
        Flag("distributed-executor-backend", str, "mp (default) or ray"),
        Flag("data-parallel-backend", str, "ray here has the same effect as above", ("-dpb",)),
        Flag("enforce-eager", switch, "capture no CUDA graphs"),
        Flag("compilation-config", json_object, '{"cudagraph_capture_sizes":[1,8]}', ("-cc",)),
    ],
    "cache": [
        Flag("dtype", str, "float16, bfloat16 or float32; on native, for the cache alone"),
        Flag("kv-cache-dtype", str, "auto for the type of --dtype, or fp8 (also fp8_e4m3)"),
        Flag("product-dtype", str, "on native: int16 (default on x86-64) or float32"),
        Flag("block-size", integer, "tokens in a cache page (default: 16)"),
        Flag("gpu-memory-utilization", number, "share of a GPU's memory to use (default: 0.92)"),
        Flag("kv-cache-memory-bytes", size, "the cache's size (on a CPU: half of free memory)"),
        Flag("num-gpu-blocks-override", size, "the cache's size in pages"),
        Flag("enable-prefix-caching", switch, "reuse the cache for shared prefixes (default: on)"),
        Flag("kv-offloading-size", number, "GiB of host memory for copies of the cache's pages"),
        Flag("kv-cache-dir", str, "a folder for such copies, which outlive the server"),
        Flag("kv-cache-dir-bytes", size, "the most that the folder holds (default: 16G)"),
    ],
    "scheduling": [
        Flag("max-num-seqs", size, "requests that run at once (default: 256)"),
        Flag("max-num-batched-tokens", size, "tokens in a step (default: sized for the device)"),
        Flag("long-prefill-token-threshold", size, "most tokens of one prompt in a step"),
        Flag("enable-chunked-prefill", switch, "split long prompts over steps (default: on)"),
        Flag("speculative-config", json_object, '{"method":"ngram","num_speculative_tokens":4}',
             ("-sc",)),
    ],
}

# vLLM's `run-batch` and `LLM` take these too.
LOGGING = [
    Flag("enable-log-requests", switch, "log each request's id and size, never its text"),
    Flag("disable-log-stats", switch, "leave out the periodic line of statistics"),
]
# A secret that was made with `echo` ends in a newline, which no client can send.
API_KEY = Flag("api-key", str.strip, "keys that clients must send (or set VLLM_API_KEY)", many=True)

SERVER_FLAGS = [
    Flag("host", str, "address to listen on (default: 127.0.0.1)"),
    Flag("port", integer, "(default: 8000)"),
    Flag("uds", expanduser, "listen on this Unix socket instead"),
    Flag("root-path", url_path, "the prefix that a proxy serves it under"),
    Flag("ssl-certfile", expanduser, "serve HTTPS with this PEM certificate"),
    Flag("ssl-keyfile", expanduser, "its key, unless the same file holds it"),
    Flag("ssl-ca-certs", expanduser, "the authorities that sign clients' certificates"),
    Flag("ssl-cert-reqs", integer, "a client's certificate: 0 none, 1 optional or 2 required"),
    Flag("ssl-ciphers", str, "an OpenSSL cipher list, for TLS 1.2"),
    Flag("allowed-origins", strings, "sites whose pages may call, as a JSON list (default: none)"),
    Flag("allowed-methods", strings, "that those pages may use (default: all)"),
    Flag("allowed-headers", strings, "that those pages may send (default: all)"),
    Flag("allow-credentials", switch, "let those pages send cookies"),
    API_KEY,
    Flag("max-num-queued-reqs", size, "past this, requests get a 503 (default: 2048)"),
    Flag("shutdown-timeout", number, "seconds to finish requests after SIGTERM (default: 25)"),
    *LOGGING,
    Flag("disable-uvicorn-access-log", switch, "leave out the line for each HTTP request"),
    Flag("disable-access-log-for-endpoints", str, "paths, with commas (default: the probes)"),
    Flag("uvicorn-log-level", one_of("trace", "debug", "info", "warning", "error", "critical"),
         "above info there is no access log"),
    Flag("otlp-traces-endpoint", str, "send OpenTelemetry traces to this collector"),
    Flag("dry-run", switch, "show what becomes of each flag, and the memory plan"),
]

# Shorter and older spellings of --speculative-config. Each one's help is the key that it sets.
SPECULATION_KEYS = [
    Flag("spec-method", str, "method"),
    Flag("spec-model", str, "model"),
    Flag("spec-tokens", integer, "num_speculative_tokens"),
    Flag("speculative-model", str, "model"),
    Flag("num-speculative-tokens", integer, "num_speculative_tokens"),
    Flag("ngram-prompt-lookup-max", integer, "prompt_lookup_max"),
    Flag("ngram-prompt-lookup-min", integer, "prompt_lookup_min"),
]

ALWAYS_ON = "it is always on"
OWN_KERNELS = "the back end picks its own kernels"
NO_COORDINATOR = "replicas talk only to the server that started them"
NO_IMAGE_CACHE = "encoded images are kept, and decoded ones are not"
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
    Flag("scheduling-policy", str, "requests go by priority, then take turns"),
    Flag("max-log-len", str, "prompts are never logged"),
    Flag("enable-sleep-mode", switch, ALWAYS_ON),
    Flag("collect-detailed-traces", str, "traces have one level of detail"),
    Flag("use-tqdm-on-load", switch, "weights are read in one way"),
    Flag("safetensors-load-strategy", str, "weights are read in one way"),
    Flag("disable-fastapi-docs", switch, "there are no such pages"),
    Flag("disable-frontend-multiprocessing", switch, "workers are always child processes"),
    Flag("api-server-count", str, "one process serves HTTP", ("-asc",)),
    Flag("data-parallel-size-local", str, "all replicas are local, or Ray places them", ("-dpl",)),
    Flag("data-parallel-address", str, NO_COORDINATOR, ("-dpa",)),
    Flag("data-parallel-rpc-port", str, NO_COORDINATOR, ("-dpp",)),
    Flag("use-v2-block-manager", switch, "there is one block manager"),
    Flag("max-cpu-loras", str, "the system pages out adapters that are not in use"),
    Flag("lora-dtype", str, "adapters are held in the type of --dtype"),
    Flag("fully-sharded-loras", switch, "no floats are added across ranks"),
    Flag("lora-extra-vocab-size", str, "adapters that add tokens are refused"),
    Flag("swap-space", str, "a preempted request is recomputed"),
    Flag("preemption-mode", str, "a preempted request is recomputed"),
    Flag("kv-offloading-backend", str, "pages are offloaded by the worker itself"),
    Flag("prefix-caching-hash-algo", str, "cache keys are always SHA-256"),
    Flag("async-scheduling", switch, OWN_SCHEDULER),
    Flag("num-scheduler-steps", str, OWN_SCHEDULER),
    Flag("max-num-partial-prefills", str, OWN_SCHEDULER),
    Flag("attention-backend", str, OWN_KERNELS),
    Flag("moe-backend", str, OWN_KERNELS),
    Flag("all2all-backend", str, OWN_KERNELS),
    Flag("enable-flashinfer-autotune", switch, OWN_KERNELS),
    Flag("disable-cascade-attn", switch, OWN_KERNELS),
    Flag("disable-custom-all-reduce", switch, "ranks only gather; they never reduce"),
    Flag("enable-expert-parallel", switch, "experts are split as other layers are", ("-ep",)),
    Flag("max-seq-len-to-capture", str, "graphs are captured for every length"),
    Flag("optimization-level", str, "nothing is compiled", ("-O",)),
    Flag("guided-decoding-backend", str, "llguidance runs every grammar"),
    Flag("chat-template-content-format", str, "it is found by rendering the template"),
    Flag("mm-processor-cache-gb", str, NO_IMAGE_CACHE),
    Flag("mm-processor-cache-type", str, NO_IMAGE_CACHE),
    Flag("disable-mm-preprocessor-cache", switch, NO_IMAGE_CACHE),
    Flag("mm-encoder-tp-mode", str, "each rank of the first stage runs the whole tower"),
    Flag("skip-mm-profiling", switch, "nothing is profiled"),
]


@dataclass(frozen=True, slots=True)
class Unsupported:
    """A flag that would change results or safety. Only its harmless values are taken."""

    flag: Flag
    harmless: tuple[object, ...]


def _refused(name: str, read: Callable[[str], Any], reason: str, *harmless: object) -> Unsupported:
    return Unsupported(Flag(name, read, reason), harmless)


NO_LORA = "towers take no adapters; merge it into the weights"
ONE_SERVER = "one server starts all its replicas; use Ray for those on other machines"
OWN_SERVERS = "behind a load balancer, give each server only its own --data-parallel-size"
EDIT_CONFIG = "edit config.json in a copy of the model's folder"

UNSUPPORTED = [
    _refused("logprobs-mode", str, "logprobs are always raw", "raw_logprobs"),
    _refused("load-format", str, "weights are read from safetensors", "auto", "safetensors"),
    _refused("config-format", str, "config.json is the only format", "auto", "hf"),
    _refused("tokenizer-mode", str, "the model's files decide it", "auto", "hf"),
    _refused("model-impl", str, "only the built-in models run", "auto", "vllm"),
    _refused("response-role", str, "replies come from the assistant", "assistant"),
    _refused("headless", switch, ONE_SERVER, False),
    Unsupported(Flag("data-parallel-start-rank", integer, ONE_SERVER, ("-dpr",)), (0,)),
    Unsupported(Flag("data-parallel-rank", integer, OWN_SERVERS, ("-dpn",)), ()),
    Unsupported(Flag("data-parallel-external-lb", switch, OWN_SERVERS, ("-dpe",)), (False,)),
    Unsupported(Flag("data-parallel-hybrid-lb", switch, OWN_SERVERS, ("-dph",)), (False,)),
    _refused("cpu-offload-gb", number, "weights stay on their device", 0),
    _refused("hf-overrides", json_object, EDIT_CONFIG, {}),
    _refused("rope-scaling", json_object, EDIT_CONFIG, {}),
    _refused("rope-theta", str, EDIT_CONFIG),
    _refused("disable-sliding-window", switch, EDIT_CONFIG, False),
    _refused("enable-tower-connector-lora", switch, NO_LORA, False),
    _refused("default-mm-loras", json_object, NO_LORA, {}),
    _refused("skip-tokenizer-init", switch, "the tokenizer is always loaded", False),
    _refused("trust-request-chat-template", switch, "clients cannot send templates", False),
    _refused("return-tokens-as-token-ids", switch, "set it in each request", False),
    _refused("enable-force-include-usage", switch, "set stream_options in each request", False),
    _refused("logits-processors", str, "there are no plugins"),
    _refused("tool-parser-plugin", str, "there are no plugins"),
    _refused("middleware", str, "there are no plugins"),
    _refused("kv-transfer-config", json_object, "servers can share a --kv-cache-dir"),
    _refused("hf-token", str, "set HF_TOKEN"),
]

# What each variable that is read does. Any other that starts with VLLM_ gets a notice.
VARIABLES = {
    "VLLM_API_KEY": "the default of --api-key",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "adds the routes that load and unload adapters",
    "VLLM_LOGGING_LEVEL": "how much is logged",
    "VLLM_LOG_STATS_INTERVAL": "seconds between lines of statistics",
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "lets --max-model-len pass the model's limit",
}
# fmt: on
