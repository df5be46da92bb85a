"""A few layers of real models, at their real widths, which between them take every kernel."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from stanchion import ops
from stanchion.checkpoint.matrices import MXFP4, NVFP4, Format, Slice, whole_row
from stanchion.models import build_model
from stanchion.ops import Linear, Norm, Vector
from stanchion.parallel.program import rank_program
from stanchion.types.worker import Rank

WHOLE_ROWS = -1  # as a format's group


@dataclass(frozen=True)
class Shape:
    config: dict[str, Any]
    format: Format = Format("bfloat16")  # noqa: RUF009 (it is frozen)
    dtype: str = "bfloat16"
    cache: str = "auto"
    adapter_slots: int = 0

    def program(self, sizes: dict[str, int] | None = None) -> ops.Program:
        """`sizes` replace those of its config."""
        values = {key: (sizes or {}).get(key, value) for key, value in self.config.items()}
        if "architectures" not in values:
            return encoder(**values)
        return rank_program(build_model(values), Rank())


def encoder(num_attention_heads: int, head_dim: int, intermediate_size: int) -> ops.Program:
    """A vision tower's layer, and then an embedding model's pooling."""
    heads, width = num_attention_heads, num_attention_heads * head_dim
    turns = tuple(1e4 ** -np.linspace(0, 1, head_dim // 4))
    rope = ops.Rope(2 * turns, axes=(1,) * len(turns) + (2,) * len(turns))
    scale = ops.ScoreScale(head_dim**-0.5)
    attention = ops.Attention("keys", heads, heads, head_dim, scale, rope, joins=True)

    def forward(tokens: ops.Value) -> ops.Value:
        x = Norm("norm", width, 1e-6, centred=True, bias=True)(ops.Given(width)(tokens))
        x = ops.project(attention(ops.project(x, "qkv", 3 * width, bias=True)), "out", width, x)
        inner = ops.project(x, "up", intermediate_size, activation=ops.GELU_ERF)
        return ops.Pool("mean")(ops.project(inner, "down", width, x))

    return ops.Program(ops.Trace(forward), None, 1, 4096, longest_joined=2048)


def config(
    family: str, hidden: int, inner: int, heads: int, kv_heads: int, vocabulary: int, **more: Any
) -> dict[str, Any]:
    return {
        "architectures": [f"{family}ForCausalLM"],
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "num_hidden_layers": 2,  # the last one's MLP sees only the scored rows
    } | more


QWEN_7B = config("Qwen2", 3584, 18944, 28, 4, 152064)
DUAL_CHUNK = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}
R1 = (
    config("DeepseekV3", 7168, 18432, 128, 128, 129280, first_k_dense_replace=0, q_lora_rank=1536)
    | {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
)
INDEXED = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
QWEN_35B = (
    config("Qwen3_5Moe", 2048, 512, 16, 2, 248320, head_dim=256)
    | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 16}
    | {"linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    | {"shared_expert_intermediate_size": 512}
)
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA_26B = (
    config("Gemma4", 2816, 2112, 16, 8, 262144, head_dim=256, global_head_dim=512, **WINDOWS)
    | {"sliding_window": 1024, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
    | {"moe_intermediate_size": 704, "hidden_size_per_layer_input": 0}
    | {"final_logit_softcapping": 30.0}
)
GPT_OSS = config("GptOss", 2880, 2880, 64, 8, 201088, head_dim=64, sliding_window=128, **WINDOWS)
GPT_OSS |= {"num_local_experts": 32, "num_experts_per_tok": 4}
NEMOTRON = (
    config("NemotronH", 2688, 1856, 32, 2, 131072, head_dim=128, hybrid_override_pattern="ME*")
    | {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
    | {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
    | {"moe_shared_expert_intermediate_size": 3712, "num_hidden_layers": 3}
)

SHAPES = {
    "Qwen2.5-7B": Shape(QWEN_7B),
    "Qwen2.5-7B-1M": Shape(QWEN_7B | {"dual_chunk_attention_config": DUAL_CHUNK}),
    "danube3-4b": Shape(config("Mistral", 3840, 10240, 32, 8, 32000, sliding_window=4096)),
    "Qwen3-32B-W8A8": Shape(
        config("Qwen3", 5120, 25600, 64, 8, 151936, head_dim=128),
        Format("int8", WHOLE_ROWS),
        cache="fp8",
    ),
    "DeepSeek-R1-AWQ": Shape(R1, Format("int4", 64), "float16"),
    "DeepSeek-V3.2": Shape(
        R1 | INDEXED | {"architectures": ["DeepseekV32ForCausalLM"]}, Format("fp8", 128)
    ),
    "Qwen3.5-35B": Shape(QWEN_35B),
    "Gemma-4-26B": Shape(GEMMA_26B),
    "gpt-oss-20b": Shape(GPT_OSS, MXFP4),
    "Nemotron-3-Nano-NVFP4": Shape(NEMOTRON, NVFP4),
    "Qwen2.5-7B-LoRA": Shape(QWEN_7B, adapter_slots=4),
    "DeepSeek-R1-LoRA": Shape(R1, Format("fp8", 128), adapter_slots=8),
    "encoder": Shape({"num_attention_heads": 16, "head_dim": 72, "intermediate_size": 4304}),
}


class RandomWeights:
    """A WeightSource in one format, whose matrices keep their inputs' size. Names seed them."""

    def __init__(self, format: Format) -> None:
        self._format = format

    def format(self, linear: Linear) -> Format:
        is_table = any(word in linear.parts[0].name for word in ("embed", "lm_head"))
        if is_table or linear.min_bits > 4:
            return Format("bfloat16")
        kind, group = self._format.kind, self._format.group
        return Format(kind, whole_row(linear.inputs) if group == WHOLE_ROWS else group)

    def slices(self, linear: Linear) -> Iterator[Slice]:
        format, shape = self.format(linear), (linear.stored_rows, linear.inputs)
        codes = _generator(linear.parts[0].name).integers(256, size=shape, dtype=np.uint8)
        size = np.float32(linear.inputs**-0.5)
        if format.is_float:
            yield Slice.of_floats(codes.view(np.int8) * (size / 74))
            return
        groups = codes[:, :: format.group]
        scales, zeros = size * (1 + groups / np.float32(256)), np.zeros_like(groups)
        if format.kind == "fp4":
            scales = (groups & 1) + (126 if format == MXFP4 else 48)
            yield Slice(format, codes & 15, scales, zeros, np.full(shape[0], size / 2, np.float32))
        elif format.kind == "fp8":
            yield Slice(format, codes & 0xBF, scales, zeros)  # below 2, and never NaN
        else:
            middle = 8 if format.kind == "int4" else 128
            yield Slice(format, codes & 2 * middle - 1, scales / middle, zeros + middle)

    def bias(self, linear: Linear) -> np.ndarray | None:
        return _near(0, linear.parts[0].name, linear.stored_rows) if linear.bias else None

    def norm(self, norm: Norm) -> tuple[np.ndarray, np.ndarray | None]:
        weight = _near(1, str(norm.name), norm.width)
        return weight, weight - 1 if norm.bias else None

    def vector(self, vector: Vector) -> np.ndarray:
        return _near(0.5, vector.name, vector.size)


def _generator(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def _near(mean: float, name: str, count: int) -> np.ndarray:
    return _generator(name).normal(mean, 0.1, count).astype(np.float32)
