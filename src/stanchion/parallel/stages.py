"""Pipeline parallelism: which consecutive calls of a model each stage runs."""

import itertools
from collections.abc import Sequence

from stanchion.ops import Trace, costs
from stanchion.ops.sections import head_start, stage_cuts

# Stages are balanced for decoding on a context of this many tokens.
TYPICAL_CONTEXT = 1024


def stage_calls(trace: Trace, stages: int) -> list[range]:
    """The split of the body whose slowest stage is fastest. With few blocks, a stage may have none.

    The first stage also has what precedes the first block, and the last has the head.
    """
    cuts = stage_cuts(trace)
    blocks = itertools.pairwise([*cuts, len(trace.calls)])
    flops = [costs.flops(trace.calls[start:end], TYPICAL_CONTEXT) for start, end in blocks]
    ends = [cuts[end] for end in balanced_ends(flops, stages)[:-1]]
    return list(itertools.starmap(range, itertools.pairwise([0, *ends, head_start(trace)])))


def balanced_ends(flops: Sequence[int], parts: int) -> list[int]:
    """Where each part ends. The last item, which is the head, stays in the last part."""
    before = [0, *itertools.accumulate(flops)]
    # For each number of items: the costs of its best split so far, dearest first, and the ends.
    best = [([total], [count]) for count, total in enumerate(before)]
    for _ in range(parts - 1):
        best = [
            min(
                (sorted([*totals, before[end] - before[start]], reverse=True), [*ends, end])
                for start, (totals, ends) in enumerate(best[: min(end + 1, len(flops))])
            )
            for end in range(len(before))
        ]
    return best[-1][1]
