"""Copies of cache pages in host memory and on disk, and the worker's command that moves them."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Stores:
    """Where a replica keeps copies of its pages."""

    memory_bytes: int = 0  # for all its ranks together
    folder: str | None = None
    folder_bytes: int = 0  # for all who share the folder
    folder_writers: int = 1  # this server's ranks, in every replica

    def memory_of(self, ranks: int, replica_ranks: int) -> int:
        """The bytes that this many ranks keep, of whichever replicas."""
        return self.memory_bytes // replica_ranks * ranks


class PageName(NamedTuple):
    group: int
    key: bytes


class PageCopy(NamedTuple):
    name: PageName
    page: int


@dataclass(frozen=True, slots=True)
class Transfer:
    """Done in this order, between two steps. Any part may fail, and that fails no request."""

    clears: bool = False  # drop every page that these workers could restore
    drops: list[PageName] = field(default_factory=list)
    saves: list[PageCopy] = field(default_factory=list)
    lookups: list[PageName] = field(default_factory=list)
    restores: list[PageCopy] = field(default_factory=list)
    is_last: bool = False  # the worker answers once the disk has what was saved


@dataclass(frozen=True, slots=True)
class Receipt:
    found: list[bool]  # for each lookup, and then each restore
    saved_bytes: int = 0
    restored_bytes: int = 0
    failures: int = 0  # pages that were damaged, or could not be copied


def merge_receipts(receipts: list[Receipt]) -> Receipt:
    """A page is there only if every rank has its part."""
    return Receipt(
        [all(parts) for parts in zip(*(each.found for each in receipts), strict=True)],
        sum(each.saved_bytes for each in receipts),
        sum(each.restored_bytes for each in receipts),
        sum(each.failures for each in receipts),
    )
