"""Lets a worker read values from inside a model, as the first columns of its body's output."""

from collections.abc import Sequence

from stanchion.ops.ranges import consecutive
from stanchion.ops.rows import Columns, join
from stanchion.ops.sections import head_start, streams_at
from stanchion.ops.trace import Trace, Value


def tapped(trace: Trace, taps: Sequence[Value]) -> Trace:
    """The same arithmetic. The head starts later, if a tap is computed in it."""
    head = head_start(trace)
    cuts = {cut for cut in trace.cuts if cut < head}
    end = max(head, *(index + 1 for index, call in enumerate(trace.calls) if call.output in taps))
    needed = streams_at(trace, end)
    streams = [*taps, *(stream for stream in needed if stream not in taps)]
    columns = dict(zip(streams, consecutive(*(stream.width for stream in streams)), strict=True))

    def forward(tokens: Value) -> Value:
        values = {trace.input: tokens}
        for index, call in enumerate(trace.calls):
            if index == end:
                whole = join(*(values[stream] for stream in streams)).start_block()
                values |= {stream: Columns((columns[stream],))(whole) for stream in needed}
            elif index in cuts:
                tokens.start_block()
            values[call.output] = call.op(*(values[value] for value in call.inputs))
        return values[trace.output]

    return Trace(forward)
