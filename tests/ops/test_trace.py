import weakref

from stanchion.ops import Attention, Linear, Norm, Rope, ScoreScale, Trace, add, costs, project
from stanchion.ops.linear import SILU
from stanchion.ops.sections import head_start, section, stage_cuts


def attend(x, name, stores=True):
    attention = Attention(name, 2, 1, 4, ScoreScale(1.0), Rope(()), stores=stores)
    return attention(project(x, f"{name}.qkv.{stores}", 16 if stores else 8))


def two_streams(x):
    side = project(x, "side", 3)
    x = attend(x.start_block(), "a")
    x = attend(x.start_block(), "b")
    x = attend(x.start_block(), "b", stores=False)
    return project(side, "out", 8, Norm("norm", 8, 1e-6)(x.start_block()))


def test_a_section_carries_every_stream_that_crosses_its_cuts():
    trace = Trace(two_streams, 8)
    middle = section(trace, trace.cuts[1], trace.cuts[2])
    assert (middle.input.width, middle.output.width) == (11, 11)
    assert [type(call.op).__name__ for call in middle.calls] == [
        *("Columns", "Columns", "Linear", "Attention", "Join")
    ]


def test_no_stage_ends_between_the_users_of_one_cache():
    trace = Trace(two_streams, 8)
    assert trace.cuts == [1, 3, 5, 7]
    assert (stage_cuts(trace), head_start(trace)) == ([1, 3, 7], 7)
    assert [cache.name for cache in costs.caches(trace.calls)] == ["a", "b"]


def test_a_result_is_dropped_after_its_last_use():
    class Result:
        pass

    alive, counts = weakref.WeakSet(), []

    def apply(op, *inputs):
        counts.append(len(alive))
        alive.add(result := Result())
        return result

    def forward(x):
        first = project(x, "a", 4)
        return add(first, project(project(project(first, "b", 4), "c", 4), "d", 4))

    Trace(forward, 4).run(apply, None)
    assert counts == [0, 1, 2, 2, 2]


def test_narrowing_takes_rows_of_the_stored_module_and_both_halves_of_a_gate():
    fused = Linear.of({"fused": 100}, 8).rearranged(range(60, 70), range(20, 30))
    assert [part.rows for part in fused.narrowed(range(5, 12)).parts] == [
        range(65, 70),
        range(20, 22),
    ]
    gated = Linear.of({"gate_up": 20}, 8, activation=SILU, gated=True)
    share = gated.narrowed(range(2, 4))
    assert [part.rows for part in share.parts] == [range(2, 4), range(12, 14)]
    assert share.whole == gated
