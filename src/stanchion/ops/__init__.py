"""The language that models are written in: a record for each op, and the trace of their calls."""

from stanchion.ops.attention import (
    NO_ROPE,
    Attention,
    DualChunk,
    Indexer,
    LatentAttention,
    Rope,
    ScoreScale,
)
from stanchion.ops.exchange import Exchange
from stanchion.ops.experts import ExpertLinear, MixExperts, Router
from stanchion.ops.joined import Given, Pool
from stanchion.ops.linear import (
    GELU,
    GELU_ERF,
    RELU2,
    SIGMOID,
    SILU,
    TANH,
    Activation,
    Embed,
    Linear,
    Part,
    project,
)
from stanchion.ops.recurrent import RECURRENT_PAGE_SIZE, Convolve, Scan
from stanchion.ops.rows import Columns, Combine, Join, Norm, Scale, Vector, add, join, multiply
from stanchion.ops.trace import Cache, Call, Model, Op, Program, Trace, Value

__all__ = [
    "GELU", "GELU_ERF", "NO_ROPE", "RECURRENT_PAGE_SIZE", "RELU2", "SIGMOID", "SILU", "TANH",
    "Activation", "Attention", "Cache", "Call", "Columns", "Combine", "Convolve", "DualChunk",
    "Embed", "Exchange", "ExpertLinear", "Given", "Indexer", "Join", "LatentAttention", "Linear",
    "MixExperts", "Model", "Norm", "Op", "Part", "Pool", "Program", "Rope", "Router", "Scale",
    "Scan", "ScoreScale", "Trace", "Value", "Vector", "add", "join", "multiply", "project",
]  # fmt: skip
