"""Vectors, pictures, adapters, drafts and offload, from the scheduler down, beside `native`."""

from dataclasses import replace

import numpy as np
import pytest

from stanchion.checkpoint.adapters import read_adapter
from stanchion.checkpoint.config import read_config
from stanchion.checkpoint.identity import identify
from stanchion.checkpoint.vision import with_vision
from stanchion.core.work import make_step
from stanchion.engine.plan import LaunchPlan
from stanchion.models import build_model
from stanchion.types.config import EngineConfig
from stanchion.types.pictures import Picture, Placement
from stanchion.types.request import Request
from stanchion.types.step import GREEDY, Sampler
from stanchion.types.transfer import Stores
from stanchion.types.worker import Grid
from tests.backends.device.support import OnTensors, on_both, one_launch_at_a_time
from tests.support.adapters import make_adapter
from tests.support.families import FAMILIES
from tests.support.offline import Offline
from tests.support.pooling import make_embedder
from tests.support.tiny import largest_gap, make_checkpoint, reference_scores, token_ids
from tests.support.vision import IMAGE_ID, make_vision_checkpoint, noise

pytestmark = on_both


def logprobs(replies):
    return [row.logprob for reply in replies for row in reply]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return make_embedder(tmp_path_factory.mktemp("bert"), "bert", ("cls", "mean"), [(9, {})])


def test_an_encoder_gives_the_native_vectors(embedder, backend):
    def vectors(engine):
        for length in (7, 1, 12):
            places = np.arange(length, dtype=np.int32)[:, None] * np.int32([1, 0, 0])
            fields = {"joined": [(0, length)], "coordinates": places.tobytes()}
            engine.scheduler.add(Request([*range(5, 5 + length)], GREEDY, 0, **fields))
        drawn = engine.runner.execute(make_step(engine.scheduler.schedule()))
        return np.frombuffer(b"".join(row.vector for row in drawn), np.float32).reshape(3, 9)

    wanted = vectors(Offline(embedder, "float32", threads=1))
    np.testing.assert_allclose(vectors(OnTensors(embedder, backend)), wanted, atol=1e-5)


@pytest.fixture(scope="module")
def sighted(tmp_path_factory):
    return make_vision_checkpoint("qwen3-vl", tmp_path_factory.mktemp("qwen3-vl"))


def test_a_picture_gives_the_native_scores(sighted, backend, monkeypatch):
    with_tower = identify(sighted, with_vision(read_config(sighted), sighted, {}))
    for module in ("tests.support.offline", "tests.backends.device.support"):
        monkeypatch.setattr(f"{module}.identify", lambda _: with_tower)
    picture = Picture(b"blotches", 2, 8, 16, noise(16, 8).tobytes())
    request = Request(
        [5, IMAGE_ID, IMAGE_ID, 6],
        GREEDY,
        2,
        coordinates=np.int32([[0, 0, 0], [1, 1, 1], [1, 1, 2], [3, 3, 3]]).tobytes(),
        pictures=[Placement(1, picture)],
    )
    native = Offline(sighted, "float32", threads=1, prefix_caching=False)
    seen, unseen = (logprobs(native.run([own])) for own in (request, replace(request, pictures=())))
    got = logprobs(OnTensors(sighted, backend).run([request]))
    assert largest_gap(got, seen) < 3e-4 < largest_gap(got, unseen)


def test_a_model_that_drafts_for_itself_is_never_wrong(tiny, backend):
    asked = {"method": "draft_model", "model": str(tiny), "num_speculative_tokens": 2}
    config = EngineConfig(model=str(tiny), speculative_config=asked)
    draft = LaunchPlan(config).draft.identify(identify(tiny))
    engine = OnTensors(tiny, backend, {"draft": draft}, speculation=config.speculation)
    requests = [Request(token_ids(3), Sampler(seed=1, temperature=1, presence_penalty=-2), 7)]
    (got,), (wanted,) = engine.run(requests), Offline(tiny, "float32", threads=1).run(requests)
    assert [row.token for row in got] == [row.token for row in wanted]
    assert engine.stats.accepted_tokens == engine.stats.draft_tokens > 1


def test_an_adapter_scores_as_in_peft_beside_base_rows_and_when_split(tiny, tmp_path, backend):
    ids, modules = token_ids(6), ["q_proj", "v_proj", "up_proj", "down_proj", "lm_head"]
    wanted = make_adapter(tiny, tmp_path, target_modules=modules)(ids)
    base = Request(ids, GREEDY, 0, prompt_logprobs=0)
    adapted = replace(base, adapter=read_adapter(tmp_path, build_model(read_config(tiny))))
    got = OnTensors(tiny, backend, {"adapter_slots": 1}).run([adapted, base])
    assert largest_gap(logprobs(got[:1]), wanted) < 3e-4 < largest_gap(logprobs(got[1:]), wanted)
    assert got[1] == OnTensors(tiny, backend).run([base, base])[1]
    if backend == "triton":
        with one_launch_at_a_time():
            split = OnTensors(tiny, backend, {"adapter_slots": 1}, grid=Grid(2, 1))
            assert split.run([adapted]) == got[:1]


def test_the_slots_rank_changes_no_bit(tmp_path, backend):
    folder = make_checkpoint(tmp_path, num_hidden_layers=1)
    make_adapter(folder, folder / "adapter", r=16, target_modules="all-linear")
    adapter = read_adapter(folder / "adapter", build_model(read_config(folder)))
    request = Request(token_ids(5), GREEDY, 0, prompt_logprobs=0, adapter=adapter)
    narrow, wide = (
        OnTensors(folder, backend, {"adapter_slots": 1, "max_adapter_rank": rank}).run([request])
        for rank in (16, 56)  # with 56 a module, the second's would lie across input 64
    )
    assert largest_gap(logprobs(narrow), logprobs(wide)) < 1e-5
    assert narrow == wide or backend == "torch"


def test_an_adapter_of_experts_and_heads_scores_as_in_peft_in_any_company(tmp_path, backend):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
    folder = make_checkpoint(tmp_path, **FAMILIES["deepseek-v3"] | sizes)
    ids, model = token_ids(5), build_model(read_config(folder))
    requests, wanted = [Request(ids, GREEDY, 0, prompt_logprobs=0)], [reference_scores(folder, ids)]
    fused = ["experts.gate_up_proj", "experts.down_proj"]
    for seed in range(2):
        own = tmp_path / str(seed)
        peft = make_adapter(
            folder, own, seed, target_modules=["kv_b_proj"], target_parameters=fused
        )
        wanted.append(peft(ids))
        requests.append(replace(requests[0], adapter=read_adapter(own, model)))
    worker = {"adapter_slots": 2, "adapter_targets": ("experts", "kv_b_proj")}
    engine, unasked = (OnTensors(folder, backend, own) for own in (worker, {"adapter_slots": 2}))
    got = engine.run(requests)
    for index, scores in enumerate(wanted):
        assert largest_gap(logprobs([got[index]]), scores) < 3e-4
        assert largest_gap(wanted[index - 1], scores) > 0.01
    assert got[0] == unasked.run(requests[:1] * 3)[0]
    # Two slots of rank 16 in float32: each expert's two matrices, and then each head's two.
    values = 4 * (2 * (72 + 80) + 40 + 72) + 2 * (20 + 40 + 40 + 12)
    assert engine.device.weight_bytes - unasked.device.weight_bytes == 2 * 16 * 4 * values
    with one_launch_at_a_time():
        (split,) = OnTensors(folder, backend, worker, grid=Grid(2, 1)).run(requests[2:])
    assert largest_gap(logprobs([split]), wanted[2]) < 3e-4
    assert split == got[2] or backend == "torch"


def test_an_adapter_of_quantised_experts_runs_in_stages(family, tmp_path, backend):
    (folder, base), ids = family("mxfp4-gpt-oss"), token_ids(3)
    fused = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    wanted = make_adapter(folder.parent / "twin", tmp_path, **fused)(ids)
    adapter = read_adapter(tmp_path, build_model(read_config(folder)))
    worker = {"adapter_slots": 1, "adapter_targets": ("experts",)}
    with one_launch_at_a_time():
        engine = OnTensors(folder, backend, worker, grid=Grid(1, 2))
        got = engine.run([Request(ids, GREEDY, 0, prompt_logprobs=0, adapter=adapter)])
    assert largest_gap(logprobs(got), wanted) < 1e-3 < largest_gap(base(ids), wanted)


def test_restored_pages_carry_a_prompt_on(tiny, backend):
    engine = OnTensors(tiny, backend, {"stores": Stores(memory_bytes=1 << 20)}, checkpoint_margin=0)
    request = Request(token_ids(18), GREEDY, 1)
    first = engine.run([request])
    cached = engine.run([request])
    engine.transfer(is_last=True)
    engine.scheduler.reset_prefix_cache()
    engine.spoil_cache()
    assert engine.run([request]) == cached and engine.scheduler.offload.stats.hits == 16
    assert largest_gap(logprobs(cached), logprobs(first)) < 1e-5
