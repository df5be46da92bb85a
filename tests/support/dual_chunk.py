"""Qwen2 under Dual Chunk Attention, one query-key pair at a time. transformers has none."""

import math

import torch
import transformers


def dual_chunk_scores(folder, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return score_in_dual_chunks(model, ids)


@torch.no_grad()
def score_in_dual_chunks(model, ids):
    config, dual = model.config, model.config.dual_chunk_attention_config
    size, chunk = dual["chunk_size"], dual["chunk_size"] - dual["local_size"]
    width = config.hidden_size // config.num_attention_heads
    i, j = torch.arange(len(ids))[:, None], torch.arange(len(ids))[None, :]
    apart = i // chunk - j // chunk
    earlier = torch.where(apart == 1, i % chunk + chunk, 2 * chunk - 1).clamp(max=size)
    distance = torch.where(apart == 0, i % chunk, earlier) - j % chunk
    rates = config.rope_parameters["rope_theta"] ** (-torch.arange(0, width, 2) / width)
    turn = torch.polar(torch.ones(()), distance[..., None] * rates)
    stretch = (1 + 0.1 * torch.log((i + 1) / dual["original_max_position_embeddings"])).clamp(min=1)

    def heads(x):
        x = x.unflatten(-1, (-1, width))
        return x.repeat_interleave(config.num_attention_heads // x.shape[1], dim=1)

    x = model.model.embed_tokens(torch.tensor(ids))
    for layer in model.model.layers:
        attn, normed = layer.self_attn, layer.input_layernorm(x)
        q, k = (torch.complex(*heads(p(normed)).chunk(2, -1)) for p in (attn.q_proj, attn.k_proj))
        logits = torch.einsum("ihd,jhd,ijd->hij", q, k.conj(), turn).real
        logits = (logits * stretch**2 / math.sqrt(width)).masked_fill(j > i, -math.inf)
        mixed = torch.einsum("hij,jhd->ihd", logits.softmax(-1), heads(attn.v_proj(normed)))
        x = x + attn.o_proj(mixed.flatten(1))
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    logprobs = model.lm_head(model.model.norm(x)).log_softmax(-1)
    return logprobs[range(len(ids) - 1), ids[1:]].tolist()
