"""A forward pass as a flat list of calls, recorded once by running the model on widths alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Weight:
    """What a back end loads from the checkpoint: a Linear, a Norm or a Vector."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Cache:
    """What an op keeps of each token, for later ones. Ops that give one name share it.

    A recurrent cache is float32, and its pages hold `RECURRENT_PAGE_SIZE` rows. Any other has the
    cache's type, and pages of `--block-size`.
    """

    name: str
    row_values: int
    reach: int | None = None  # as in CacheGroup
    is_recurrent: bool = False
    header_values: int = 0  # at the start of each page
    int16_extra: int = 0  # scales and padding in a row, as int16. With none, it stays in floats


class Op(ABC):
    """An op's record: all that there is to know of it but its kernels.

    Calling one adds it to the trace that its inputs belong to.
    """

    __slots__ = ()

    @abstractmethod
    def output_width(self, inputs: Sequence[int]) -> int:
        """From the widths of its inputs, which it checks."""

    @property
    def weights(self) -> Sequence[Weight | None]:
        return ()

    @property
    def cache(self) -> Cache | None:
        return None

    @property
    def reads_other_rows(self) -> bool:
        return self.cache is not None

    @property
    def flops(self) -> int:
        """For each row. Row-wise arithmetic is too little to count."""
        return 0

    def attention_flops(self, context: int) -> int:
        """What a row costs on top of that, this many tokens in."""
        return 0

    def __call__(self, *inputs: "Value | None") -> "Value":
        """Optional inputs come last, and may be None."""
        given = tuple(value for value in inputs if value is not None)
        trace = given[0].trace
        output = Value(self.output_width([value.width for value in given]), trace)
        trace.calls.append(Call(self, given, output))
        return output


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """Activations, with a row for each token. The tokens themselves are a value of width 0."""

    width: int
    trace: "Trace" = field(repr=False)

    def start_block(self) -> "Value":
        """Marks a place where the pass may be cut, between stages or before the head."""
        self.trace.cuts.append(len(self.trace.calls))
        return self


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    op: Op
    inputs: tuple[Value, ...]
    output: Value


class Trace:
    """Records `forward`, from one input to one output."""

    def __init__(self, forward: Callable[[Value], Value], input_width: int = 0) -> None:
        self.calls: list[Call] = []
        self.cuts: list[int] = []  # the index of each block's first call
        self.input = Value(input_width, self)
        self.output = forward(self.input)

    def run(self, apply: Callable[..., T], x: T | None) -> T:
        """Calls `apply(op, *inputs)` for each call, and lets go of a result after its last use.

        The tokens are given as None.
        """
        results: dict[Value, Any] = {self.input: x}
        for call, finished in zip(self.calls, self._last_uses, strict=True):
            results[call.output] = apply(call.op, *map(results.get, call.inputs))
            for value in finished:
                results.pop(value, None)
        output: T = results[self.output]
        return output

    def __call__(self, x: Value) -> Value:
        """Repeats its calls in another trace."""
        tokens = Value(0, x.trace)
        return self.run(lambda op, *inputs: op(*(given or tokens for given in inputs)), x)

    @cached_property
    def _last_uses(self) -> list[set[Value]]:
        seen, last_uses = {self.output}, []
        for call in reversed(self.calls):
            last_uses.append(set(call.inputs) - seen)
            seen.update(call.inputs)
        return last_uses[::-1]


class Model(Protocol):
    vocab_size: int
    max_length: int
    longest_joined: int  # range that a span may hold; 0 if it joins no rows
    emits: bool  # its trace ends in a vector, and not in logits

    @property
    def overflows_float16(self) -> bool: ...

    @property
    def trace(self) -> Trace:
        """From the tokens to the logits."""

    def ignores(self, tensor: str) -> bool:
        """Whether a checkpoint may hold this tensor although the model does not read it."""


@dataclass(frozen=True, slots=True)
class Program:
    """What a back end runs: a model, or one rank's share of it."""

    body: Trace  # for every row, from the tokens
    head: Trace | None  # for scored rows, from the body's output to logits; only the last stage's
    vocab_size: int
    max_length: int
    longest_joined: int = 0  # a pass must have room for this many rows

    @property
    def calls(self) -> list[Call]:
        return self.body.calls + (self.head.calls if self.head else [])
