"""Binds each call of a trace to its kernel, weights and cache, once."""

import itertools
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from stanchion import ops
from stanchion.backends.device.adapters import Adapters, Factors
from stanchion.backends.device.batch import Batch
from stanchion.backends.device.kernels import Deltas, Kernels
from stanchion.backends.device.layers import Layers
from stanchion.backends.device.weights import Matrices, Weights
from stanchion.ops.clamp import Clamp

Launch = Callable[..., Tensor]  # takes the batch, and then the call's inputs
FEW_RUNS = 4  # of columns, which are quicker to copy whole than through an index


class Binder:
    """Every value counts as float32, and a matmul rounds its input to the activations' type.

    A value that only matmuls read is rounded by the kernel that makes it. That saves a launch and
    changes no bit, so a split model, whose values have other readers, gives the same results.
    """

    def __init__(
        self,
        kernels: Kernels,
        weights: Weights,
        layers: Layers,
        adapters: Adapters,
        on_progress: Callable[[], None],
    ) -> None:
        self._kernels, self._weights, self._layers = kernels, weights, layers
        self._adapters, self._on_progress = adapters, on_progress
        # Those for single matrices and for heads serve a whole pass; a layer's, both its matmuls.
        self._factor_routes = lru_cache(maxsize=3)(_factor_routes)

    def bind(self, trace: ops.Trace) -> Callable[[Batch, Tensor | None], Tensor]:
        wide = {trace.output, *(value for call in trace.calls for value in _read_exactly(call))}
        launches = [
            self._launch(call, torch.float32 if call.output in wide else self._weights.dtype)
            for call in trace.calls
        ]

        def run(batch: Batch, x: Tensor | None) -> Tensor:
            remaining = iter(launches)

            def apply(_: ops.Op, *inputs: Tensor | None) -> Tensor:
                self._on_progress()  # a kernel may have to be compiled first
                return next(remaining)(batch, *inputs)

            return trace.run(apply, x)

        return run

    def _launch(self, call: ops.Call, dtype: torch.dtype) -> Launch:
        """The result has this type, or is float32."""
        kernels, weights, layers = self._kernels, self._weights, self._layers
        match op := call.op:
            case ops.Embed():
                return self._embed(op)
            case ops.Norm():
                norm = weights.norm(op)
                return lambda _, x: kernels.norm(x, norm, dtype)
            case ops.Scale():
                weight = weights.optional(op.weight)
                return lambda _, x: kernels.scale(x, op, weight, dtype)
            case Clamp():
                low, high = weights.vector(op.low), weights.vector(op.high)
                return lambda _, x: x.clamp(low, high)
            case ops.Linear():
                return partial(
                    self._linear, weights.linear(op), self._adapters.factors.get(op), dtype
                )
            case ops.Pool(kind="mean"):
                return lambda batch, x: kernels.average(x, batch)
            case ops.Attention():
                return self._attention(op, dtype)
            case ops.LatentAttention():
                return self._latent(op, call.inputs[2].width if call.inputs[2:] else None, dtype)
            case ops.Indexer():
                return self._indexer(op)
            case ops.Convolve():
                convolution = layers.convolution(op)
                return lambda batch, x: kernels.convolve(x, convolution, batch)
            case ops.Scan():
                scan = layers.scan(op)
                return lambda batch, qkv, gates: kernels.scan(qkv, gates, scan, batch)
            case ops.Exchange():
                # By the op, and not by this rank's readers, since all ranks must agree.
                return partial(_exchange, op, weights.dtype if op.feeds_matmuls else torch.float32)
            case ops.Router():
                bias, scales = weights.optional(op.bias), weights.optional(op.expert_scales)
                return lambda _, logits: kernels.route(logits, op, bias, scales)
            case ops.ExpertLinear():
                experts = self._experts(op.experts, dtype)
                return lambda batch, x, routes: experts(batch, x, routes).flatten(1)
            case ops.MixExperts():
                return partial(self._mix, self._experts(op.experts, torch.float32))
            case ops.Columns(ranges=runs) if len(runs) > FEW_RUNS:
                index = torch.tensor([*itertools.chain(*runs)], device=weights.device)
                return lambda _, x: x.index_select(1, index)
        return _arrange(op, dtype)

    def _embed(self, op: ops.Embed) -> Launch:
        (part,), table = op.table.parts, self._weights.linear(op.table)

        def embed(batch: Batch, _: None) -> Tensor:
            ids = batch.coordinates[:, op.axis] if op.by_position else batch.tokens
            if len(part.rows) == part.outputs and not op.by_position:
                return self._kernels.embed(ids, table)
            is_absent = (ids < part.rows.start) | (ids >= part.rows.stop)
            rows = self._kernels.embed((ids - part.rows.start).masked_fill(is_absent, 0), table)
            return rows.masked_fill(is_absent[:, None], 0)

        return embed

    def _linear(
        self,
        matrix: Matrices,
        factors: Factors | None,
        dtype: torch.dtype,
        batch: Batch,
        x: Tensor,
        added: Tensor | None = None,
    ) -> Tensor:
        x = x.to(self._weights.dtype)
        deltas = factors and self._deltas(x[:, None], factors, batch)
        if matrix.orders is not None:
            x = x.index_select(1, matrix.orders[0])
        residual = None if added is None else added[:, None]
        return self._kernels.linear(x[:, None], matrix, dtype, residual, deltas)[:, 0]

    def _deltas(
        self, x: Tensor, factors: Factors, batch: Batch, routes: Tensor | None = None
    ) -> Deltas:
        """For each matrix of a stack, or for those that the routes choose."""
        multiply, count = self._kernels.expert_linear, len(factors.a.values) // self._adapters.slots
        own = self._factor_routes(batch.adapter_routes, count, routes)
        low = multiply(x, own, factors.a, x.dtype)
        return Deltas(multiply(low, own, factors.b, torch.float32), batch.adapters)

    def _experts(self, stack: tuple[ops.Linear, ...], dtype: torch.dtype) -> Launch:
        experts, factors = self._weights.experts(stack), self._adapters.factors.get(stack[0])

        def multiply(batch: Batch, x: Tensor, routes: Tensor) -> Tensor:
            x = _heads(x.to(self._weights.dtype), experts.inputs)
            deltas = factors and self._deltas(x, factors, batch, routes)
            if experts.orders is not None:
                orders = experts.orders[routes[:, : routes.shape[1] // 2].long()]
                x = x.expand_as(orders).gather(2, orders)
            return self._kernels.expert_linear(x, routes, experts, dtype, deltas)

        return multiply

    def _mix(
        self, experts: Launch, batch: Batch, x: Tensor, routes: Tensor, added: Tensor | None = None
    ) -> Tensor:
        return self._kernels.mix(experts(batch, x, routes), routes, added)

    def _by_head(
        self, stack: tuple[ops.Linear, ...], matrices: Matrices, dtype: torch.dtype
    ) -> Launch:
        factors = self._adapters.factors.get(stack[0])
        return lambda batch, x: self._kernels.linear(
            x, matrices, dtype, None, factors and self._deltas(x, factors, batch)
        )

    def _attention(self, op: ops.Attention, dtype: torch.dtype) -> Launch:
        layer, counts = self._layers.attention(op), [op.heads, op.kv_heads, op.kv_heads]

        def attend(batch: Batch, qkv: Tensor) -> Tensor:
            heads = _heads(qkv, op.head_size)
            q, k, v = torch.split(heads, counts, 1) if op.stores else (heads, None, None)
            return self._kernels.attend(q, k, v, layer, batch, dtype).flatten(1)

        return attend

    def _latent(self, op: ops.LatentAttention, selected: int | None, dtype: torch.dtype) -> Launch:
        kernels, narrow, plain = self._kernels, self._weights.dtype, op.plain_size
        layer, types = self._layers.latent(op, selected), (torch.float32, dtype)
        absorb, emit = map(self._by_head, op.head_linears, self._weights.latent(op), types)

        def attend(batch: Batch, x: Tensor, latent: Tensor, chosen: Tensor | None = None) -> Tensor:
            heads = _heads(x, plain + op.rope.width)
            absorbed = absorb(batch, heads[..., :plain].to(narrow))
            queries = torch.cat([absorbed, heads[..., plain:]], 2)
            mixed = kernels.attend(queries, latent[:, None], None, layer, batch, narrow, chosen)
            return emit(batch, mixed).flatten(1)

        return attend

    def _indexer(self, op: ops.Indexer) -> Launch:
        layer = self._layers.indexer(op)
        return lambda batch, queries, key, weights: self._kernels.select(
            _heads(queries, op.head_size), key[:, None], weights, layer, batch, op.top
        )


def _arrange(op: ops.Op, dtype: torch.dtype) -> Launch:
    """Copies, sums and products have the same bits in any kernel, so PyTorch's serve."""
    match op:
        case ops.Combine():
            combine = torch.add if op.operation == "add" else torch.mul
            return lambda _, x, y: combine(x, y, out=torch.empty_like(x, dtype=dtype))
        case ops.Columns():
            # Never a view: a kernel's order of sums can follow the alignment of its input.
            runs = [slice(run.start, run.stop, run.step) for run in op.ranges]
            return lambda _, x: torch.cat([x[:, run] for run in runs], 1)
        case ops.Join():
            return lambda _, *inputs: torch.cat(inputs, 1)
        case ops.Pool(kind="first"):
            return lambda batch, x: x[torch.arange(len(x), device=x.device) - batch.joined_before]
        case ops.Given():
            return lambda batch, _: batch.given
    raise AssertionError(f"no kernel runs {op}")


def _factor_routes(slots: Tensor, count: int, routes: Tensor | None) -> Tensor:
    """From routes to slots, and to a stack of `count` or all of it. NO_SLOT gives negative ones."""
    if count == 1:
        return slots
    if routes is None:
        routes = torch.arange(count, device=slots.device).repeat(2)
    return slots[:, :1] * count + routes


def _read_exactly(call: ops.Call) -> tuple[ops.Value, ...]:
    """The inputs that it does not round."""
    is_matmul = isinstance(call.op, ops.Linear | ops.ExpertLinear | ops.MixExperts)
    rounds = is_matmul or (isinstance(call.op, ops.Exchange) and call.op.feeds_matmuls)
    return call.inputs[rounds:]


def _exchange(op: ops.Exchange, dtype: torch.dtype, batch: Batch, x: Tensor | None) -> Tensor:
    out = batch.tokens.new_empty((len(batch.tokens), op.width), dtype=dtype)
    op.transfer(None if x is None else x.contiguous(), out)
    return out


def _heads(x: Tensor, size: int) -> Tensor:
    return torch.unflatten(x, 1, (-1, size))
