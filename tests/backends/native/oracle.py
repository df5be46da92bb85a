"""The ops' formulas in numpy and float64, written as plainly as they can be."""

import math

import numpy as np


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def activate(activation, x):
    match activation and activation.kind:
        case None:
            return x
        case "silu":
            return x * sigmoid(x)
        case "gelu":
            return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
        case "gelu_erf":
            return x * np.vectorize(math.erfc)(-x / np.sqrt(2)) / 2
        case "relu2":
            return np.maximum(x, 0) ** 2
        case "sigmoid":
            return sigmoid(x)
        case "softcap":
            return activation.limit * np.tanh(x / activation.limit)


def linear(op, source, x):
    y = x @ source.matrix(op).T + (source.bias(op) if op.bias else 0)
    if not op.gated:
        return activate(op.activation, y)
    gate, up = np.split(y, 2, axis=-1)
    if op.activation and op.activation.kind == "clamped_swiglu":
        limit = op.activation.limit
        gate = np.minimum(gate, limit)
        return gate * sigmoid(1.702 * gate) * (up.clip(-limit, limit) + 1)
    return activate(op.activation, gate) * up


def norm(op, source, x):
    if op is None:
        return x
    parts = np.float64(x).reshape(-1, op.groups, op.width // op.groups)
    parts = parts - op.centred * parts.mean(-1, keepdims=True)
    parts /= np.sqrt((parts**2).mean(-1, keepdims=True) + op.epsilon)
    weight, bias = source.norm(op)
    return (parts.reshape(-1, op.width) * weight + (bias if op.bias else 0)).reshape(x.shape)


def rotate(rope, x, coordinates=None):
    """x is [position, head, size], and coordinates are [position, pair]."""
    pairs, x = np.arange(len(rope.frequencies)), np.array(x, float)
    left, right = (2 * pairs, 2 * pairs + 1) if rope.interleaved else (pairs, pairs + len(pairs))
    coordinates = np.arange(len(x))[:, None] if coordinates is None else coordinates
    turns = np.exp(1j * coordinates * np.array(rope.frequencies))[:, None]
    turned = (x[..., left] + 1j * x[..., right]) * turns
    x[..., left], x[..., right] = turned.real, turned.imag
    return x


def causal(length, window=None):
    apart = np.subtract.outer(np.arange(length), np.arange(length))
    return (apart >= 0) & (apart < (window or length))


def attend(queries, keys, values, seen, sinks=None):
    out = []
    for head in range(queries.shape[1]):
        own = head * keys.shape[1] // queries.shape[1]
        weights = np.exp(queries[:, head] @ keys[:, own].T) * seen
        sink = 0 if sinks is None else np.exp(sinks[head])
        out.append(weights @ values[:, own] / (weights.sum(1, keepdims=True) + sink))
    return np.hstack(out)


def attention(op, source, qkv, stored=lambda x: x):
    heads = np.float64(qkv).reshape(len(qkv), -1, op.head_size)
    q, k, v = np.split(heads, [op.heads, op.heads + op.kv_heads], axis=1)
    return attend(
        rotate(op.rope, norm(op.query_norm, source, q)) * op.scale.factor,
        stored(rotate(op.rope, norm(op.key_norm, source, k))),
        stored(norm(op.value_norm, source, v)),
        causal(len(qkv), op.window),
        op.sinks and source.vector(op.sinks),
    )


def latent_attention(op, source, queries, latent, seen):
    """In the expanded form, which the kernels never make."""
    rows, plain, size = len(queries), op.plain_size, op.latent_size
    q = np.float64(queries).reshape(rows, op.heads, -1)
    q[..., plain:] = rotate(op.rope, q[..., plain:])
    expanded = linear(op.expand, source, norm(op.latent_norm, source, latent[:, :size]))
    k, v = np.split(expanded.reshape(rows, op.heads, -1), [plain], axis=2)
    shared = rotate(op.rope, latent[:, None, size:]).repeat(op.heads, 1)
    return attend(q * op.scale.factor, np.concatenate([k, shared], 2), v, seen)


def index_scores(op, source, queries, key, weights):
    q = rotate(op.rope, queries.reshape(len(key), op.heads, -1))
    k = rotate(op.rope, norm(op.key_norm, source, key)[:, None])[:, 0]
    return np.einsum("ih,ihj->ij", weights, np.maximum(q @ k.T, 0))


def convolve(op, source, x):
    taps = source.vector(op.taps).reshape(op.channels, op.kernel)
    padded = np.vstack([np.zeros((op.kernel - 1, op.channels)), x])
    total = sum(taps[:, j] * padded[j : j + len(x)] for j in range(op.kernel))
    return activate(op.activation, total + (source.vector(op.bias) if op.bias else 0))


def scan(op, source, qkv, gates):
    """Token by token, which the kernels never go."""
    width, rows = op.key_heads * op.key_size, len(qkv)
    q, k, v = np.split(np.float64(qkv), [width, 2 * width], axis=1)
    q, k = (x.reshape(rows, op.key_heads, -1).repeat(op.heads // op.key_heads, 1) for x in (q, k))
    v = v.reshape(rows, op.heads, -1)
    if op.rule == "delta":
        q, k = (x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
        q /= np.sqrt(op.key_size)
    steps = np.logaddexp(0, np.float64(gates[:, : op.heads]) + source.vector(op.step_bias))
    state, out = np.zeros((op.heads, op.key_size, op.value_size)), np.empty_like(v)
    for t in range(rows):
        state *= np.exp(-np.exp(source.vector(op.log_rate)) * steps[t])[:, None, None]
        if op.rule == "delta":
            u = sigmoid(gates[t, op.heads :, None]) * (v[t] - np.einsum("hkv,hk->hv", state, k[t]))
        else:
            u = steps[t, :, None] * v[t]
        state += k[t, :, :, None] * u[:, None]
        out[t] = np.einsum("hkv,hk->hv", state, q[t])
    return (out + (source.vector(op.skip)[:, None] * v if op.skip else 0)).reshape(rows, -1)
