"""One rank's program: its stage of a model, narrowed to its share of the columns."""

from stanchion.ops import Exchange, Model, Program, Trace, Value
from stanchion.ops.sections import section
from stanchion.parallel.peers import Alone, Peers
from stanchion.parallel.sharding import shard
from stanchion.parallel.stages import stage_calls
from stanchion.types.worker import Rank

ALONE = Alone()


def rank_program(model: Model, rank: Rank, peers: Peers = ALONE) -> Program:
    """Without peers, a split model's program can be sized but not run."""
    trace = model.trace
    own = stage_calls(trace, rank.grid.stages)[rank.stage]
    blocks = shard(section(trace, own.start, own.stop), rank, peers)

    def body(x: Value) -> Value:
        if not rank.is_first_stage:
            x = Exchange(peers.read_inbox, blocks.input.width)(x)
        x = blocks(x)
        if not rank.is_last_stage:
            Exchange(peers.write_outbox, 0)(x)
        return x

    head = None
    if rank.is_last_stage:
        head = shard(section(trace, own.stop, len(trace.calls)), rank, peers)
    return Program(Trace(body), head, model.vocab_size, model.max_length, model.longest_joined)


def inbox_width(program: Program, rank: Rank) -> int:
    return 0 if rank.is_first_stage else program.body.calls[0].output.width
