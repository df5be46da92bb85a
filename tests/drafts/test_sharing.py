"""A draft borrows the matrices that its target holds. test_guesses.py checks what it then says."""

from dataclasses import replace

import pytest

from stanchion.checkpoint.adapters import read_adapter
from stanchion.checkpoint.config import read_config
from stanchion.checkpoint.identity import identify
from stanchion.engine.plan_memory import forecast
from stanchion.models import build_model
from stanchion.types.worker import Grid
from tests.drafts.test_refusals import plan_of
from tests.drafts.test_replies import REQUESTS, plain
from tests.support.adapters import make_adapter
from tests.support.offline import Offline
from tests.support.tiny import make_checkpoint

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


def borrowed(runner):
    """The names of the draft's matrices that are the target's very objects."""
    theirs = set(map(id, runner._backend._weights.linears.values()))
    own = runner._proposer._backend._weights.linears
    return {linear.parts[0].name for linear, matrix in own.items() if id(matrix) in theirs}


@pytest.mark.parametrize(
    "name, more, wanted",
    [
        ("deepseek-v3", {}, {EMBEDDING, HEAD}),
        ("deepseek-v3", {"quantization": "int8"}, set()),
        ("eagle3", {}, {EMBEDDING}),  # it has an output layer of its own
        ("speculator", {}, set()),  # and an embedding, under the target's name for that
    ],
)
def test_a_head_holds_only_the_tables_that_the_target_lacks(head, drafting, name, more, wanted):
    _, folder, config = head(name)
    engine = drafting(folder, config | more)
    assert borrowed(engine.runner) == wanted
    device, alone = engine.device, Offline(folder, threads=1).device
    assert device.weight_bytes - alone.weight_bytes == device.draft_bytes - device.shared_bytes
    assert bool(device.shared_bytes) == bool(wanted)


@pytest.mark.parametrize(
    "grid, ranks, wanted",
    [(Grid(2), 2, {EMBEDDING, HEAD}), (Grid(2), 1, set()), (Grid(1, 2), 1, {HEAD})],
    ids=["split alike", "on one rank", "on the last stage"],
)
def test_a_rank_lends_only_the_rows_that_it_holds(head, drafting, grid, ranks, wanted):
    _, folder, config = head("deepseek-v3")
    engine = drafting(folder, config | {"draft_tensor_parallel_size": ranks}, grid=grid)
    assert borrowed(engine.runner.runners[-1]) == wanted


def test_another_checkpoint_of_the_same_shape_borrows_nothing(tiny, drafting, tmp_path):
    assert not borrowed(drafting(tiny, {"model": str(make_checkpoint(tmp_path))}).runner)


def test_borrowed_matrices_bring_no_adapter_with_them(tiny, drafting, tmp_path):
    make_adapter(tiny, tmp_path)
    adapter = read_adapter(tmp_path, build_model(read_config(tiny)))
    base, tuned = REQUESTS[1], replace(REQUESTS[1], adapter=adapter, max_tokens=1)
    engine = drafting(tiny, {"model": str(tiny)}, adapter_slots=1)
    assert engine.device.shared_bytes > 0.9 * engine.device.draft_bytes
    assert engine.run([tuned, base]) == plain(tiny, [tuned, base], adapter_slots=1)
    assert engine.stats.accepted_tokens == engine.stats.draft_tokens > 30


def test_the_config_alone_foretells_what_a_head_borrows(head):
    _, folder, config = head("deepseek-v3")
    plan = plan_of(folder, config)
    sketched, checked = (forecast(plan, identity).device for identity in (None, identify(folder)))
    assert sketched.shared_bytes == checked.shared_bytes > 0
