"""Cuts a trace between blocks. Whatever streams cross a cut travel side by side, as one value."""

from stanchion.ops.ranges import consecutive
from stanchion.ops.rows import Columns, join
from stanchion.ops.trace import Trace, Value


def section(trace: Trace, start: int, end: int) -> Trace:
    """Its calls from `start` to `end`, as a trace of their own."""
    entering, leaving = streams_at(trace, start), streams_at(trace, end)
    widths = [stream.width for stream in entering]

    def forward(x: Value) -> Value:
        values = {trace.input: Value(0, x.trace)}
        for stream, columns in zip(entering, consecutive(*widths), strict=True):
            values[stream] = Columns((columns,))(x) if len(entering) > 1 else x
        for call in trace.calls[start:end]:
            values[call.output] = call.op(*(values[value] for value in call.inputs))
        streams = [values[stream] for stream in leaving]
        return join(*streams) if len(streams) > 1 else streams[0]

    return Trace(forward, sum(widths))


def head_start(trace: Trace) -> int:
    """The first cut past the last op that reads other rows. Only scored rows need what follows."""
    last = max(index for index, call in enumerate(trace.calls) if call.op.reads_other_rows)
    return next(cut for cut in trace.cuts if cut > last)


def stage_cuts(trace: Trace) -> list[int]:
    """The cuts before the head that part no two ops with one cache."""
    users: dict[str, list[int]] = {}
    for index, call in enumerate(trace.calls):
        if cache := call.op.cache:
            users.setdefault(cache.name, []).append(index)
    parting = {cut for own in users.values() for cut in range(own[0] + 1, own[-1] + 1)}
    head = head_start(trace)
    return [cut for cut in trace.cuts if cut <= head and cut not in parting]


def streams_at(trace: Trace, cut: int) -> list[Value]:
    wanted = {trace.output, *(value for call in trace.calls[cut:] for value in call.inputs)}
    return [call.output for call in trace.calls[:cut] if call.output in wanted]
