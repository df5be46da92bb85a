"""A rank's peers, reached through PyTorch: gloo on CPUs, NCCL on GPUs and HCCL on NPUs."""

import datetime
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from stanchion.parallel.cores import settle_on_cores
from stanchion.types.worker import Rank

# The engine notices a lost rank and ends the others. A rank that waits is never the one at fault:
# another may be loading, or the stage before may be deep in a long prompt.
PATIENCE = datetime.timedelta(days=1)
SENDS_AHEAD = 8  # passes that a stage may finish before the next has taken them

# PyTorch 2.13 renamed it.
_all_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class Collectives:
    def __init__(self, rank: Rank, threads: int = 1) -> None:
        self._rank, self._shards, self._threads = rank, rank.grid.tensor_size, threads
        self._sending: deque[tuple[Any, torch.Tensor]] = deque()

    def meet(self, device: str, max_rows: int, inbox_width: int, outbox_width: int) -> None:
        self._connect(torch.device(device))
        # Two, so that a pass that is repeated to warm up or to check never reads its own output.
        # Noise, because zeros would let a check pass whatever the kernels did.
        noise = torch.randn(max_rows, inbox_width, generator=torch.Generator().manual_seed(0))
        self._inbox = noise.to(device)
        self._outbox = torch.zeros(max_rows, outbox_width, device=device)
        # NCCL and HCCL take memory at a link's first use, which must precede the cache's sizing.
        probe = torch.zeros(self._shards, 1, 1, device=device)
        if self._shards > 1:
            self._all_gather(probe)
        if not self._rank.is_first_stage:
            self._receive(probe[0], self._rank.index - self._shards)
        if not self._rank.is_last_stage:
            self._send(probe[0].clone(), self._rank.index + self._shards)

    def wait_for_all(self) -> None:
        dist.barrier()

    def gather(self, widths: Sequence[int], x: Any, out: Any) -> None:
        whole = torch.as_tensor(out)
        # A collective wants shares of one size.
        shares = whole.new_empty(self._shards, len(whole), max(widths))
        own, width = shares[self._rank.shard], widths[self._rank.shard]
        if x is not None:
            own[:, :width] = torch.as_tensor(x)
        self._all_gather(shares)
        torch.cat([shares[shard, :, :width] for shard, width in enumerate(widths)], 1, out=whole)

    def overlay(self, x: Any, out: Any) -> None:
        whole = torch.as_tensor(out)
        shares = whole.new_zeros(self._shards, *whole.shape)
        if x is not None:
            shares[self._rank.shard] = torch.as_tensor(x)
        self._all_gather(shares)
        torch.sum(shares, 0, out=whole)  # adding zeros rounds nothing

    def of_last_shard(self, table: list[list[int]]) -> list[list[int]]:
        shares = torch.tensor([table] * self._shards, dtype=torch.int32, device=self._inbox.device)
        self._all_gather(shares)
        return shares[-1].tolist()

    def receive(self, rows: int) -> None:
        self._receive(self._inbox[:rows], self._rank.index - self._shards)

    def read_inbox(self, x: None, out: Any) -> None:
        torch.as_tensor(out).copy_(self._inbox[: len(out)])

    def write_outbox(self, x: Any, out: Any) -> None:
        self._outbox[: len(x)] = torch.as_tensor(x)

    def send(self, rows: int) -> None:
        self._send(self._outbox[:rows].clone(), self._rank.index + self._shards)

    def _connect(self, device: torch.device) -> None:
        rank, ranks = self._rank, self._rank.grid.ranks
        if device.type == "cpu":
            settle_on_cores(rank, self._threads)
        else:
            torch.get_device_module(device).set_device(device)
        host, port = rank.meeting_point
        store = dist.TCPStore(  # type: ignore[attr-defined]
            host, port, ranks, rank.index == 0, PATIENCE, master_listen_fd=rank.listener
        )
        library = dist.get_default_backend_for_device(device)
        dist.init_process_group(
            library, timeout=PATIENCE, world_size=ranks, rank=rank.index, store=store
        )
        # Every rank must take part in making every group.
        firsts = range(0, ranks, self._shards)
        groups = [dist.new_group(list(range(n, n + self._shards)), PATIENCE) for n in firsts]
        self._group = groups[rank.stage]

    def _all_gather(self, shares: torch.Tensor) -> None:
        """Fill in the other ranks' shares."""
        shard, group = self._rank.shard, self._group
        if not shares.is_cpu:
            _all_gather_flat(shares.flatten(0, 1), shares[shard], group)
            return
        # gloo's own gather goes through another thread and round a ring, and takes twice as long.
        others = [other for other in range(self._shards) if other != shard]
        transfers = [group.recv([shares[other]], other, 0) for other in others]
        transfers += [group.send([shares[shard]], other, 0) for other in others]
        for transfer in transfers:
            transfer.wait()

    def _receive(self, rows: torch.Tensor, source: int) -> None:
        dist.recv(rows, source)

    def _send(self, rows: torch.Tensor, target: int) -> None:
        self._sending.append((dist.isend(rows, target), rows))
        if len(self._sending) > SENDS_AHEAD:
            self._sending.popleft()[0].wait()
