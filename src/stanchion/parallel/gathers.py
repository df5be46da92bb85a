"""Which values share a gather, in what type, and where each one's columns lie afterwards.

All of it follows from the whole model's trace, so every rank decides alike.
"""

from collections import defaultdict
from collections.abc import Sequence

from stanchion import ops
from stanchion.ops import Trace, Value
from stanchion.ops.ranges import Ranges

Split = tuple[Ranges, ...]  # the columns of a value that each rank has
Matmul = ops.Linear | ops.ExpertLinear | ops.MixExperts


def needs_float32(trace: Trace) -> set[Value]:
    """Those that something reads without rounding them, as a matmul does its first input."""
    read = (call.inputs[isinstance(call.op, Matmul) :] for call in trace.calls)
    return {trace.output}.union(*read)


def find_companions(trace: Trace) -> dict[Value, tuple[Value, ...]]:
    """Matmuls' outputs that are needed whole and can be gathered at once, each with all the others.

    They lie equally many such matmuls deep, so none follows from another: a shared expert's inner
    layer and the routed experts', for one.
    """
    whole = {call.inputs[0] for call in trace.calls if _reads_whole(call)}
    unrounded, depths = needs_float32(trace), dict[Value, int]()
    groups = defaultdict[tuple[int, bool], list[Value]](list)
    for call in trace.calls:
        is_split = isinstance(call.op, Matmul) and not getattr(call.op, "replicated", False)
        is_gathered = is_split and call.output in whole
        depth = depths[call.output] = max(depths.get(x, 0) for x in call.inputs) + is_gathered
        if is_gathered:
            groups[depth, call.output in unrounded].append(call.output)
    return {value: tuple(group) for group in groups.values() for value in group}


def _reads_whole(call: ops.Call) -> bool:
    """Whether every rank needs all of its first input."""
    if isinstance(call.op, ops.Norm):
        return call.op.width == call.output.width
    return isinstance(call.op, Matmul)


def places_after_gather(splits: Sequence[Split]) -> list[Ranges]:
    """Where each value's columns are, when each rank in turn has laid down its share of each."""
    found, end = [list[tuple[int, range]]() for _ in splits], 0
    for shares in zip(*splits, strict=True):
        for own, share in zip(found, shares, strict=True):
            for run in filter(None, share):
                own.append((run.start, range(end, end := end + len(run))))
    return [_merged([place for _, place in sorted(own, key=lambda x: x[0])]) for own in found]


def _merged(runs: list[range]) -> Ranges:
    merged = runs[:1]
    for run in runs[1:]:
        if run.start == merged[-1].stop:
            merged[-1] = range(merged[-1].start, run.stop)
        else:
            merged.append(run)
    return tuple(merged)
