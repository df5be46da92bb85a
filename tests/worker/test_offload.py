"""Pages through the real kernels and stores, and back."""

import shutil
from dataclasses import replace

import pytest

from stanchion import backends
from stanchion.checkpoint.identity import identify
from stanchion.types.cache import CacheGroup
from stanchion.types.request import Request
from stanchion.types.speculation import DraftChoice
from stanchion.types.step import GREEDY
from stanchion.types.transfer import Stores
from stanchion.types.worker import Device, Draft, Grid, Rank, WorkerConfig
from stanchion.worker.offload import page_origin
from stanchion.worker.runner import Runner
from tests.support.offline import Offline
from tests.support.tiny import token_ids

REQUEST = Request(token_ids(200), GREEDY, max_tokens=40, top_logprobs=2)
IN_MEMORY = Stores(memory_bytes=1 << 28)
LAST_CHECKPOINT = 176


def on_disk(folder):
    return Stores(folder=str(folder), folder_bytes=1 << 30)


def run(engine, request=REQUEST):
    """Its reply from an empty cache, and how many tokens were restored for it."""
    engine.scheduler.reset_prefix_cache()
    engine.spoil_cache()
    before = engine.scheduler.offload.stats.hits
    (reply,) = engine.run([request])
    engine.transfer(is_last=True)
    return reply, engine.scheduler.offload.stats.hits - before


def page_files(folder):
    return sorted((p for p in folder.rglob("*") if p.is_file()), key=lambda p: p.stat().st_mtime_ns)


@pytest.mark.parametrize(
    "name, settings",
    [
        ("gemma3", {}),
        ("gemma4-moe", {"kv_cache_dtype": "fp8"}),
        ("deepseek-v3.2", {"page_size": 8}),
        ("lfm2", {}),
        ("qwen3.5", {"transfer_bytes": 1}),
        ("qwen3.5", {"grid": Grid(2, 2)}),
    ],
    ids=str,
)
def test_restored_pages_give_the_same_bits(family, name, settings):
    engine = Offline(family(name)[0], threads=1, stores=IN_MEMORY, **settings)
    wanted, restored = run(engine)
    assert restored == 0
    reply, restored = run(engine)
    assert reply == wanted and restored >= LAST_CHECKPOINT
    # The next turn of a conversation resumes from the end of the reply.
    prompt = [*REQUEST.prompt, *(drawn.token for drawn in wanted), *token_ids(5, 1)]
    reply, restored = run(engine, replace(REQUEST, prompt=prompt))
    assert restored >= 224
    assert (reply, 0) == run(engine, replace(REQUEST, prompt=prompt, salt=b"another"))


def test_pages_on_disk_serve_another_worker_up_to_the_first_damaged_one(tiny, tmp_path):
    first, second = (Offline(tiny, threads=n, stores=on_disk(tmp_path)) for n in (1, 2))
    wanted, _ = run(first)
    file = page_files(tmp_path)[0]
    assert run(second) == (wanted, 192)
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    reply, restored = run(second)
    assert reply == wanted and restored < 192
    assert second.scheduler.offload.stats.failures == 1
    assert run(first) == (wanted, 192)  # it was saved again


def test_clearing_empties_both_stores_and_spares_other_models_pages(tiny, tmp_path):
    stores = replace(on_disk(tmp_path), memory_bytes=1 << 28)
    own, other = (Offline(tiny, dtype, 1, stores=stores) for dtype in ("auto", "float32"))
    run(other)
    others_files = set(page_files(tmp_path))
    wanted, _ = run(own)
    own.scheduler.offload.clear()
    own.transfer(is_last=True)
    assert set(page_files(tmp_path)) == others_files
    assert [run(own), run(own)] == [(wanted, 0), (wanted, 192)]


def test_a_folder_that_is_removed_comes_back(tiny, tmp_path):
    engine = Offline(tiny, threads=1, stores=on_disk(tmp_path / "pages"))
    wanted, _ = run(engine)
    shutil.rmtree(tmp_path / "pages")
    assert [run(engine), run(engine)] == [(wanted, 0), (wanted, 192)]


def test_a_back_end_that_cannot_take_pages_costs_only_time(tiny, monkeypatch):
    engine = Offline(tiny, threads=1, stores=IN_MEMORY)
    wanted, _ = run(engine)
    monkeypatch.setattr(engine.runner._backend, "write_pages", lambda *_: 1 / 0)
    assert run(engine) == (wanted, 0)
    assert engine.scheduler.offload.stats.failures == 1


def test_the_cache_leaves_room_for_the_pages_of_every_replica_on_its_host(tiny, monkeypatch):
    monkeypatch.setattr("stanchion.backends.host.available_memory", lambda: 16 << 20)
    monkeypatch.setattr("stanchion.worker.runner.settle_on_cores", lambda *_: None)
    config = WorkerConfig(
        identify(tiny), "auto", 1, stores=Stores(4 << 20), rank=Rank(host_ranks=2)
    )
    assert Runner(config).load().cache_bytes == 2 << 20


def test_pages_are_kept_apart_by_all_that_decides_their_bytes(tiny, tmp_path, monkeypatch):
    config = WorkerConfig(identify(tiny), "auto", 1)
    device = Device("native", "1 threads, avx2", 0, 0, 0, 0, cache_groups=(CacheGroup(16, 99),))
    configs = [
        {},
        {"model": replace(config.model, digest="other")},
        {"dtype": "float32"},
        {"kv_cache_dtype": "fp8"},
        {"product_dtype": "float32"},
        {"quantization": "int8"},
        {"block_size": 32},
        {"draft": Draft(DraftChoice("mtp"), config.model)},
        *({"rank": Rank(grid, index)} for grid in (Grid(2, 1), Grid(1, 2)) for index in (0, 1)),
    ]
    devices = [{"backend": "torch"}, {"kind": "cuda"}, {"description": "1 threads, avx512"}]
    origins = [page_origin(replace(config, **change), device) for change in configs]
    origins += [page_origin(config, replace(device, **change)) for change in devices]
    assert len(set(origins)) == len(origins)
    moved = replace(config.model, folder="/elsewhere", host="another")
    same = replace(config, model=moved, dtype="float16", threads=8, stores=IN_MEMORY)
    assert page_origin(same, replace(device, description="8 threads, avx2")) == origins[0]
    (tmp_path / "_rebuilt.so").write_bytes(b"other kernels")
    monkeypatch.setattr(backends, "__path__", [*backends.__path__, str(tmp_path)])
    assert page_origin(config, device) not in origins
