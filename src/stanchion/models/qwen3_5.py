"""Qwen3.5, 3.6, 3.8 and Qwen3-Next: gated delta nets, with gated attention in every few layers."""

from dataclasses import replace

from stanchion.models import attention, mlp
from stanchion.models.decoder import Decoder
from stanchion.models.qwen3 import Qwen3Moe
from stanchion.models.rope import FULL
from stanchion.ops import (
    SIGMOID,
    SILU,
    Convolve,
    Linear,
    Norm,
    Scan,
    Value,
    Vector,
    add,
    multiply,
    project,
)
from stanchion.ops.ranges import consecutive
from stanchion.types.errors import StartupError

LINEAR = "linear_attention"


class Qwen35(Decoder):
    defaults = {
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "norm_topk_prob": True,
        "mrope_section": [11, 11, 10],
    }
    norm_offset = 1.0
    rotates_in_part = True

    def attention(self, x: Value, residual: Value, index: int, name: str) -> Value:
        period = self.config.size("full_attention_interval", 4)
        implied = [LINEAR if (layer + 1) % period else FULL for layer in range(self.layer_count)]
        if self.config.each_layer("layer_types", (LINEAR, FULL), implied)[index] == FULL:
            return self.gated_attention(x, residual, name)
        return self.delta_net(x, residual, name.removesuffix("self_attn") + "linear_attn")

    def gated_attention(self, x: Value, residual: Value, name: str) -> Value:
        self.config.expect("attn_output_gate", True)
        normed = attention.with_head_norms(attention.grouped(self.config, name), self.norm)
        bias, size = self.config.get("attention_bias", bool, False), normed.head_size
        # Each head's rows of q_proj are its query and then its gate.
        stored = attention.qkv(replace(normed, heads=2 * normed.heads), x.width, bias)
        queries, gates = _fields(normed.heads, size, size)
        qkv = stored.rearranged(*queries, range(gates[-1].stop, stored.outputs))
        gate = replace(stored.rearranged(*gates), activation=SIGMOID)
        mixed = multiply(normed(qkv(x)), gate(x))
        return project(mixed, f"{name}.o_proj", x.width, residual, bias=bias)

    def delta_net(self, x: Value, residual: Value, name: str) -> Value:
        config = self.config
        config.expect("output_gate_type", "silu", "swish")
        heads = config.size("linear_num_value_heads")
        scan = Scan(
            name=name,
            rule="delta",
            heads=heads,
            key_heads=config.size("linear_num_key_heads"),
            key_size=config.size("linear_key_head_dim"),
            value_size=config.size("linear_value_head_dim"),
            log_rate=Vector.of(f"{name}.A_log", heads),
            step_bias=Vector.of(f"{name}.dt_bias", heads),
        )
        if heads % scan.key_heads:
            raise StartupError("config.json: linear_num_key_heads must divide the value heads")
        qkv, z, gates = self.delta_projections(scan)
        kernel = config.size("linear_conv_kernel_dim", 4)
        taps = Vector.of(f"{name}.conv1d.weight", qkv.outputs, 1, kernel)
        mixed = scan(Convolve(f"{name}.conv1d", taps, activation=SILU)(qkv(x)), gates(x))
        normed = Norm(f"{name}.norm", scan.value_size, self.epsilon)(mixed)
        gated = multiply(normed, replace(z, activation=SILU)(x))
        return project(gated, f"{name}.out_proj", x.width, residual)

    def delta_projections(self, scan: Scan) -> tuple[Linear, Linear, Linear]:
        """To q, k and v; to the output's gate; and to a and b."""
        name, hidden, values = (
            f"{scan.name}.in_proj",
            self.hidden_size,
            scan.heads * scan.value_size,
        )
        return (
            Linear.of({f"{name}_qkv": 2 * scan.key_heads * scan.key_size + values}, hidden),
            Linear.of({f"{name}_z": values}, hidden),
            Linear.of({f"{name}_a": scan.heads, f"{name}_b": scan.heads}, hidden, min_bits=16),
        )


class Qwen35Moe(Qwen35, Qwen3Moe):
    def experts(self, x: Value, residual: Value, name: str) -> Value:
        inner = self.config.size("shared_expert_intermediate_size")
        shared = mlp.gated(f"{name}.shared_expert", x.width, inner)(x)
        gate = project(x, f"{name}.shared_expert_gate", 1, activation=SIGMOID, min_bits=16)
        return super().experts(x, add(multiply(shared, gate), residual), name)


class Qwen3Next(Qwen35Moe):
    def delta_projections(self, scan: Scan) -> tuple[Linear, Linear, Linear]:
        """They are fused, with their rows grouped by key head."""
        group, name = scan.heads // scan.key_heads, f"{scan.name}.in_proj"
        key, values = scan.key_size, group * scan.value_size
        q, k, v, z = _fields(scan.key_heads, key, key, values, values)
        b, a = _fields(scan.key_heads, group, group)
        qkvz = Linear.of({f"{name}_qkvz": z[-1].stop}, self.hidden_size)
        ba = Linear.of({f"{name}_ba": a[-1].stop}, self.hidden_size, min_bits=16)
        return qkvz.rearranged(*q, *k, *v), qkvz.rearranged(*z), ba.rearranged(*a, *b)


def _fields(repeats: int, *widths: int) -> list[list[range]]:
    """The rows of each field, in a module that repeats fields of these widths."""
    runs = consecutive(*widths * repeats)
    return [runs[field :: len(widths)] for field in range(len(widths))]
