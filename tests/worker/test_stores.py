import errno
import os
import threading

import pytest

from stanchion.engine.stores import check_stores
from stanchion.types.config import EngineConfig
from stanchion.types.errors import StartupError
from stanchion.worker import disk_store
from stanchion.worker.disk_store import DiskStore
from stanchion.worker.memory_store import ENTRY_BYTES, MemoryStore
from stanchion.worker.page_files import HEADER, PageFiles

SIZE = 8000
NAMES = [f"{n:02x}" * 32 for n in range(100)]
A, B = NAMES[:2]


def content(name):
    return name.encode() * (SIZE // len(name))


def fill(store, names):
    for name in names:
        store.put(name, content(name))
    store.drain()


def files(folder):
    return {path.name: path for path in folder.rglob("*") if path.is_file()}


def test_memory_keeps_the_most_recently_used():
    store = MemoryStore(2 * (SIZE + ENTRY_BYTES))
    for name in NAMES[:4]:
        store.put(name, content(name))
        store.get(A)
    assert [name for name in NAMES if store.get(name)] == [A, NAMES[3]]


def test_files_are_private_and_carry_a_version(tmp_path):
    PageFiles(tmp_path).root.mkdir(0o777)
    fill(DiskStore(tmp_path, 1 << 20, 1), [A])
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o700, 0o600}
    assert files(tmp_path)[A].read_bytes().startswith(b"stanchion page 1\n")


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[:-1],
        lambda own, other: own + b"\0",
        lambda own, other: own[:-1] + b"?",
        lambda own, other: own.replace(HEADER, b"stanchion page 9\n"),
        lambda own, other: other,
    ],
    ids=["empty", "cut", "longer", "changed", "another version", "another page"],
)
def test_a_damaged_file_is_a_miss_and_is_removed(tmp_path, damage):
    fill(store := DiskStore(tmp_path, 1 << 20, 1), [A, B])
    own, other = files(tmp_path)[A], files(tmp_path)[B]
    own.write_bytes(damage(own.read_bytes(), other.read_bytes()))
    assert store.read([A, B], SIZE) == [None, content(B)]
    assert (store.find([A, B]), store.take_failures()) == ([False, True], 1)


def test_writers_keep_to_one_limit_and_remove_only_the_oldest_pages(tmp_path):
    stores = [DiskStore(tmp_path, 300_000, 2) for _ in range(2)]
    fill(stores[0], [A])
    (notes := files(tmp_path)[A].with_name("notes.txt")).write_text("mine")
    os.utime(notes, (0, 0))
    for age, name in enumerate(NAMES[1:], 1):
        fill(stores[age % 2], [name])
        os.utime(files(tmp_path)[name], (age, age))
        assert sum(path.stat().st_size for path in files(tmp_path).values()) <= 300_000
    assert set(files(tmp_path)) >= {A, "notes.txt", *NAMES[-30:]}


def test_a_full_disk_leaves_nothing_behind_and_is_reported_once(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    store = DiskStore(tmp_path, 1 << 20, 1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full)
        fill(store, [A, B])
    assert (files(tmp_path), store.take_failures(), caplog.text.count("No space")) == ({}, 2, 1)
    fill(store, [A])
    assert store.read([A], SIZE) == [content(A)]


def test_a_hung_disk_is_a_miss_and_its_backlog_is_bounded(tmp_path, monkeypatch):
    fill(store := DiskStore(tmp_path, 1 << 20, 1), [A])
    recovered = threading.Event()
    monkeypatch.setattr(disk_store, "READ_SECONDS", 0.01)
    monkeypatch.setattr(disk_store, "BACKLOG_BYTES", SIZE)
    for method in "read", "write":
        monkeypatch.setattr(PageFiles, method, lambda *_: recovered.wait(60))
    store.put(B, content(B))
    assert (store.read([A], SIZE), store.find([A]), store.accepts(SIZE)) == ([None], [False], False)
    recovered.set()
    store.drain()
    assert store.accepts(SIZE) and store.take_failures() == 1


def test_a_dropped_page_is_not_found_while_its_removal_waits_for_the_disk(tmp_path, monkeypatch):
    fill(store := DiskStore(tmp_path, 1 << 20, 1), [A, B])
    recovered = threading.Event()
    monkeypatch.setattr(PageFiles, "write", lambda *_: recovered.wait(60))
    store.put(NAMES[2], content(NAMES[2]))
    store.drop(A)
    assert store.find([A]) == [False]
    recovered.set()
    store.drain()
    assert store.find([A, B]) == [False, True]


def test_stores_that_cannot_work_are_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    PageFiles(tmp_path).root.symlink_to(tmp_path)
    for settings, cause in (
        ({"kv_cache_dir": str(tmp_path / "file")}, "Not a directory"),
        ({"kv_cache_dir": str(tmp_path)}, "is a link, or another user's"),
        ({"kv_offloading_size": 2**20}, "GiB of memory are free"),
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "need prefix caching"),
    ):
        with pytest.raises(StartupError, match=cause):
            check_stores(EngineConfig(model="", **settings))
