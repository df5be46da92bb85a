"""How a rank reaches the others. Each `x` and `out` is an array of `Ops.exchange`."""

from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

from stanchion.types.config import Rank


class Peers(Protocol):
    def meet(self, device: str, max_rows: int, hidden_size: int) -> None:
        """Returns once every rank has called it. It comes before all the rest."""

    def gather(self, widths: Sequence[int], slots: int, x: Any, out: Any) -> None:
        """Lay the tensor group's columns side by side. Shard i has `widths[i]` in each slot."""

    def overlay(self, x: Any, out: Any) -> None:
        """Combine the tensor group's rows, each of which is zero in all shards but one."""

    # Stages hand over through a mailbox, so that a pass itself never waits for another stage,
    # and a back end may warm up or capture one on its own.

    def receive(self, rows: int) -> None:
        """Fill the mailbox from the stage before."""

    def read_mailbox(self, x: None, out: Any) -> None: ...

    def write_mailbox(self, x: Any, out: Any) -> None: ...

    def send(self, rows: int) -> None:
        """Start to send the mailbox to the next stage. It may be written again at once."""


class Alone:
    def meet(self, device: str, max_rows: int, hidden_size: int) -> None:
        pass

    def _unreachable(self, *arguments: Any) -> NoReturn:
        raise AssertionError("a model that is not split exchanges nothing")

    gather = overlay = receive = read_mailbox = write_mailbox = send = _unreachable


def peers_of(rank: Rank, threads: int) -> Peers:
    if rank.grid.ranks == 1:
        return Alone()
    from stanchion.worker.collectives import Collectives  # PyTorch is slow to import, and optional

    return Collectives(rank, threads)
