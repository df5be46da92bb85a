"""How a rank reaches the others. Each `x` and `out` is an array of `Exchange`."""

from collections.abc import Sequence
from typing import Any, NoReturn, Protocol


class Peers(Protocol):
    def meet(self, device: str, max_rows: int, inbox_width: int, outbox_width: int) -> None:
        """Returns once every rank has called it. It comes before all the rest."""

    def wait_for_all(self) -> None:
        """Returns once every rank has called it. For CPU ranks."""

    def gather(self, widths: Sequence[int], x: Any, out: Any) -> None:
        """Lay the tensor group's columns side by side. Shard i has `widths[i]` of them."""

    def overlay(self, x: Any, out: Any) -> None:
        """Combine the tensor group's rows, each of which is zero in all shards but one."""

    def of_last_shard(self, table: list[list[int]]) -> list[list[int]]:
        """The one that the tensor group's last rank gave. All give tables of one shape."""

    # Stages hand over through mailboxes, so that a pass itself never waits for another stage,
    # and a back end may warm up or capture one on its own.

    def receive(self, rows: int) -> None:
        """Fill the inbox from the stage before."""

    def read_inbox(self, x: None, out: Any) -> None: ...

    def write_outbox(self, x: Any, out: Any) -> None: ...

    def send(self, rows: int) -> None:
        """Start to send the outbox to the next stage. It may be written again at once."""


class Alone:
    def meet(self, device: str, max_rows: int, inbox_width: int, outbox_width: int) -> None:
        pass

    def wait_for_all(self) -> None:
        pass

    def _unreachable(self, *arguments: Any) -> NoReturn:
        raise AssertionError("a model that is not split exchanges nothing")

    gather = overlay = of_last_shard = receive = read_inbox = write_outbox = send = _unreachable
