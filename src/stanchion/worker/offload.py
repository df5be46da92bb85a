"""Copies one rank's part of cache pages to and from its stores."""

import hashlib
import importlib.metadata
import itertools
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Protocol

from stanchion import backends
from stanchion.checkpoint.identity import digest
from stanchion.checkpoint.precision import settle
from stanchion.types.transfer import PageCopy, PageName, Receipt, Transfer
from stanchion.types.worker import Device, WorkerConfig
from stanchion.worker import page_files
from stanchion.worker.disk_store import DiskStore
from stanchion.worker.memory_store import MemoryStore

log = logging.getLogger(__name__)

BATCH_BYTES = 64 << 20  # read from the back end at once
ENDING_DIGITS = 8  # that the names of one origin's pages share, so that they can be cleared
# Every other field keeps pages apart, so one that is added later is safe without a change here.
NO_BEARING = (
    "threads",
    "memory_share",
    "graph_sizes",
    "adapter_slots",
    "max_adapter_rank",
    "adapter_targets",
    "stores",
)


class Pages(Protocol):
    """That part of a back end."""

    def read_pages(self, group: int, pages: Sequence[int]) -> list[bytes]: ...

    def write_pages(self, group: int, pages: Sequence[int], contents: Sequence[bytes]) -> None: ...


def page_origin(config: WorkerConfig, device: Device) -> str:
    """A digest of all that decides a page's bytes, apart from what is in its key."""
    settings = asdict(settle(config, device.backend, device.kind))
    settings |= {"model": config.model.digest, "rank": (config.rank.grid, config.rank.index)}
    if config.draft:  # its entries share the target's pages
        settings["draft"] = replace(config.draft.choice, model=config.draft.model.digest)
    bearing = {name: value for name, value in settings.items() if name not in NO_BEARING}
    chip = re.sub(r"^\d+ threads", "", device.description)
    libraries = () if device.backend == "native" else ("torch", "torch_npu", "triton")
    versions = [str(sys.modules[name].__version__) for name in libraries if name in sys.modules]
    own_versions = page_files.VERSION, importlib.metadata.version("stanchion")
    return digest(repr((bearing, device.cache_groups)), chip, versions, own_versions, _kernels())


def _kernels() -> list[str]:
    """Their digests: an install from git can change its bits and keep its version."""
    files = (path for root in backends.__path__ for path in Path(root).rglob("*"))
    code = (path.read_bytes() for path in files if path.suffix in (".py", ".so"))
    return sorted(hashlib.sha256(each).hexdigest() for each in code)


class PageStores:
    """Host memory is tried first, and then the disk. A page is saved to both."""

    def __init__(self, backend: Pages, config: WorkerConfig, device: Device) -> None:
        stores = config.stores
        assert stores is not None
        self._backend, self._origin = backend, page_origin(config, device)
        self._ending = hashlib.sha256(self._origin.encode()).hexdigest()[:ENDING_DIGITS]
        # Measured, since a back end may pad its pages.
        self._sizes = [
            len(backend.read_pages(index, [0])[0]) if group.page_bytes else 0
            for index, group in enumerate(device.cache_groups)
        ]
        self._memory = MemoryStore(stores.memory_of(1, config.rank.grid.ranks))
        self._disk = None
        if stores.folder:
            self._disk = DiskStore(stores.folder, stores.folder_bytes, stores.folder_writers)
        self.progress = 0

    def transfer(self, transfer: Transfer) -> Receipt:
        """Never raises. If the device is at fault, the next step will show it."""
        try:
            return self._transfer(transfer)
        except Exception:
            log.exception("Cache pages could not be copied")
            return Receipt([False] * (len(transfer.lookups) + len(transfer.restores)), failures=1)

    def _transfer(self, transfer: Transfer) -> Receipt:
        if transfer.clears:
            self._memory.clear()
            if self._disk:
                self._disk.clear(self._ending)
        for name in map(self._file_name, transfer.drops):
            self._memory.drop(name)
            if self._disk:
                self._disk.drop(name)
        by_group = sorted(transfer.saves, key=lambda copy: copy.name.group)
        saved = sum(self._save(*batch) for batch in self._batches(by_group))
        found, restored = self._find(transfer.lookups), 0
        for group, copies in self._batches(transfer.restores):
            batch = self._restore(group, copies)
            found += batch
            restored += sum(batch) * self._sizes[group]
        if self._disk and transfer.is_last:
            self._disk.drain()
        return Receipt(found, saved, restored, self._disk.take_failures() if self._disk else 0)

    def _file_name(self, name: PageName) -> str:
        own = hashlib.sha256(f"{self._origin} {name.group} ".encode() + name.key).hexdigest()
        return own[:-ENDING_DIGITS] + self._ending

    def _batches(self, copies: list[PageCopy]) -> Iterator[tuple[int, list[PageCopy]]]:
        for group, run in itertools.groupby(copies, lambda copy: copy.name.group):
            count = max(1, BATCH_BYTES // max(1, self._sizes[group]))
            while batch := list(itertools.islice(run, count)):
                self.progress += 1
                yield group, batch

    def _find(self, names: Sequence[PageName]) -> list[bool]:
        """A rank has, trivially, every page of a group that it keeps no part of."""
        files = list(map(self._file_name, names))
        on_disk = self._disk.find(files) if self._disk else [False] * len(files)
        return [
            self._memory.get(file) is not None or is_on_disk or not self._sizes[name.group]
            for name, file, is_on_disk in zip(names, files, on_disk, strict=True)
        ]

    def _save(self, group: int, copies: list[PageCopy]) -> int:
        """Returns the bytes that it copied. A page that is stored already only counts as used."""
        memory, disk, size = self._memory, self._disk, self._sizes[group]
        if not size:
            return 0
        pages = {self._file_name(name): page for name, page in copies}
        wanted = set()
        if disk and disk.accepts(size):
            files = list(pages)
            wanted = {file for file, has in zip(files, disk.find(files), strict=True) if not has}
        has_room = memory.accepts(size)
        new = [f for f in pages if (has_room and memory.get(f) is None) or f in wanted]
        contents = self._backend.read_pages(group, [pages[file] for file in new]) if new else []
        for file, content in zip(new, contents, strict=True):
            memory.put(file, content)
            if disk and file in wanted:
                disk.put(file, content)
        return len(new) * size

    def _restore(self, group: int, copies: list[PageCopy]) -> list[bool]:
        if not (size := self._sizes[group]):
            return [True] * len(copies)
        files = [self._file_name(name) for name, _ in copies]
        contents = {file: self._memory.get(file) for file in files}
        if self._disk:
            absent = [file for file, content in contents.items() if content is None]
            for file, content in zip(absent, self._disk.read(absent, size), strict=True):
                if content is not None:
                    contents[file] = content
                    self._memory.put(file, content)
        pairs = zip(copies, map(contents.get, files), strict=True)
        if found := {copy.page: content for copy, content in pairs if content is not None}:
            self._backend.write_pages(group, list(found), list(found.values()))
        return [copy.page in found for copy in copies]
