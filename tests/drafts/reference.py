"""Random draft heads, and their guesses in plain PyTorch.

The target's states and an MTP head's ordinary layer come from transformers.
"""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from tests.support.families import FAMILIES
from tests.support.tiny import SMALL, VOCAB_SIZE, edit_json, edit_tensors, make_checkpoint

WIDTH, HEADS, KV_HEADS = 72, SMALL["num_attention_heads"], SMALL["num_key_value_heads"]
ONE_LAYER = {
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
    "layer_types": ["full_attention"],
    "indexer_types": ["full"],
}


def rms(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def matrix(outputs, inputs):
    return torch.randn(outputs, inputs) / inputs**0.5


def norm():
    return 1 + 0.3 * torch.randn(WIDTH)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


class Head:
    @torch.no_grad()
    def guesses(self, tokens, count):
        """Greedy, after these tokens. The target has computed all but the last."""
        outputs = self.target.model(torch.tensor([tokens[:-1]]), output_hidden_states=True)
        states, later = self.first_states(outputs), list(tokens[1:])
        for _ in range(count):
            state, token = self.next(torch.tensor(later), states)
            states, later = torch.cat([states, state[None]]), [*later, token]
        return later[-count:]


class MtpHead(Head):
    """Makes a checkpoint of the family in `folder`, with an MTP layer under its published names."""

    def __init__(self, family, folder):
        settings = FAMILIES[family] | {"dtype": torch.float32, "rms_norm_eps": 1e-6}
        self.folder = make_checkpoint(folder / "model", **settings)
        own = {key: value for key, value in ONE_LAYER.items() if key in settings}
        own |= {"first_k_dense_replace": 0} if "n_routed_experts" in settings else {}
        block = make_checkpoint(folder / "block", **settings | own | {"num_hidden_layers": 1})
        self.target, self.block = load(self.folder), load(block).model
        self.is_qwen = family.startswith("qwen")
        self.feeds_back_unnormed = family.startswith("glm4")
        self.norms, self.projection = (norm(), norm()), matrix(WIDTH, 2 * WIDTH)

        layer = f"model.layers.{self.target.config.num_hidden_layers}"
        names = [f"{layer}.{end}" for end in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
        if self.is_qwen:
            layer = "mtp.layers.0"
            names = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]
        saved = load_file(block / "model.safetensors")
        values = (
            *(w - self.is_qwen * 1 for w in self.norms),
            self.projection,
            saved["model.norm.weight"],
        )
        added = {f"{name}.weight": value for name, value in zip(names, values, strict=True)}
        added |= {
            n.replace("model.layers.0", layer): t for n, t in saved.items() if ".layers." in n
        }
        if not self.is_qwen:  # copies that must go unread
            for copy in ("embed_tokens", "shared_head.head"):
                added[f"{layer}.{copy}.weight"] = matrix(VOCAB_SIZE, WIDTH)
            edit_json(self.folder / "config.json", num_nextn_predict_layers=1)
        edit_tensors(self.folder, lambda tensors: tensors.update(added))

    def first_states(self, outputs):
        return outputs.last_hidden_state[0]

    def next(self, tokens, states):
        embedding = self.target.model.embed_tokens(tokens)
        both = torch.cat([rms(embedding, self.norms[0]), rms(states, self.norms[1])], -1)
        unnormed = []
        with self.block.norm.register_forward_pre_hook(lambda _, x: unnormed.extend(x)):
            normed = self.block(inputs_embeds=linear(both, self.projection)[None])[0][0, -1]
        state = unnormed[0][0, -1] if self.feeds_back_unnormed else normed
        return state, int(self.target.lm_head(normed).argmax())


class EagleHead(Head):
    """Saves a head in `folder`: as EAGLE's authors do, or as the `speculators` library does."""

    def __init__(self, target, folder, is_speculator):
        torch.manual_seed(1)
        self.target, self.folder, self.is_speculator = load(target), folder, is_speculator
        count, size = self.target.config.num_hidden_layers, WIDTH // HEADS
        self.layers = [0, 1, count - 1] if is_speculator else [2, count // 2, count - 3]
        self.ids = torch.randperm(VOCAB_SIZE)[:100].sort().values
        self.layer = {
            "input_layernorm": norm(),
            "hidden_norm": norm(),
            "self_attn.q_proj": matrix(WIDTH, 2 * WIDTH) * 2,
            "self_attn.k_proj": matrix(KV_HEADS * size, 2 * WIDTH),
            "self_attn.v_proj": matrix(KV_HEADS * size, 2 * WIDTH),
            "self_attn.o_proj": matrix(WIDTH, WIDTH) * 4,
            "post_attention_layernorm": norm(),
            "mlp.gate_proj": matrix(100, WIDTH),
            "mlp.up_proj": matrix(100, WIDTH),
            "mlp.down_proj": matrix(WIDTH, 100),
        }
        self.outer = {"fc": matrix(WIDTH, 3 * WIDTH), "norm": norm(), "lm_head": matrix(100, WIDTH)}
        config = SMALL | {"num_hidden_layers": 1, "rope_theta": 500.0}
        if is_speculator:
            self.outer["embed_tokens"] = matrix(VOCAB_SIZE, WIDTH)
            config = {
                "architectures": ["Eagle3Speculator"],
                "transformer_layer_config": config,
                "norm_before_residual": True,
                "eagle_aux_hidden_state_layer_ids": self.layers,
            }
        else:
            config["architectures"] = ["LlamaForCausalLM"]
        prefix = "layers.0" if is_speculator else "midlayer"
        tensors = {f"{prefix}.{name}.weight": value for name, value in self.layer.items()}
        tensors |= {f"{name}.weight": value for name, value in self.outer.items()}
        tensors["d2t"] = self.ids - torch.arange(100)
        tensors["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), self.ids)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": 100}))

    def first_states(self, outputs):
        streams = [outputs.hidden_states[layer][0] for layer in self.layers]
        return linear(torch.cat(streams, -1), self.outer["fc"])

    def next(self, tokens, states):
        w, table = self.layer, self.outer.get("embed_tokens", self.target.model.embed_tokens.weight)
        normed = rms(states, w["hidden_norm"])
        both = torch.cat([rms(table[tokens], w["input_layernorm"]), normed], -1)
        q, k, v = (
            linear(both, w[f"self_attn.{part}_proj"])
            .unflatten(1, (-1, WIDTH // HEADS))
            .swapaxes(0, 1)
            for part in "qkv"
        )
        mixed = scaled_dot_product_attention(turn(q), turn(k), v, is_causal=True, enable_gqa=True)
        x = normed if self.is_speculator else states
        x = x[-1] + linear(mixed[:, -1].flatten(), w["self_attn.o_proj"])
        y = rms(x, w["post_attention_layernorm"])
        inner = silu(linear(y, w["mlp.gate_proj"])) * linear(y, w["mlp.up_proj"])
        x = x + linear(inner, w["mlp.down_proj"])
        logprobs = linear(rms(x, self.outer["norm"]), self.outer["lm_head"]).log_softmax(-1)
        self.last_logprob = float(logprobs.max())
        return x, int(self.ids[logprobs.argmax()])


def turn(x):
    """RoPE, on [heads, positions, size]."""
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[1])[:, None] * 500.0 ** (-torch.arange(half) / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], -1)
