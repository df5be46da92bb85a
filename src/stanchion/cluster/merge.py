"""Turns the reports of several ranks, or of several groups of ranks, into those of one worker."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter

from stanchion.cluster.group import Deliver
from stanchion.types.transfer import merge_receipts
from stanchion.types.worker import Device
from stanchion.worker import wire


def merge_reports(members: int, deliver: Deliver) -> list[Deliver]:
    """A callback for each member, in the order of their ranks."""
    answers: list[deque[wire.Answer]] = [deque() for _ in range(members)]

    def take(own: deque[wire.Answer], report: wire.Report) -> None:
        # Bad news goes on at once: the other members may be waiting for this one for ever.
        if isinstance(report, wire.Working | wire.Failed | wire.Lost):
            deliver(report)
            return
        own.append(report)
        if all(answers):
            deliver(_merged([each.popleft() for each in answers]))

    return [partial(take, own) for own in answers]


def _merged(answers: Sequence[wire.Answer]) -> wire.Answer:
    devices = [answer.device for answer in answers if isinstance(answer, wire.Loaded)]
    if problem := disagreement("ranks", devices):
        return wire.Failed(problem)
    if receipts := [answer.receipt for answer in answers if isinstance(answer, wire.Copied)]:
        return wire.Copied(merge_receipts(receipts))
    return wire.Loaded(merge_devices(devices)) if devices else answers[-1]


def disagreement(members: str, devices: Sequence[Device]) -> str | None:
    """The number formats follow from the back end and the device, so they need no check."""
    kinds = sorted({f"{device.backend} on {device.kind}" for device in devices})
    if len(kinds) <= 1:
        return None
    return (
        f"the {members} chose different back ends ({', '.join(kinds)}); set --backend and --device"
    )


def merge_devices(devices: Sequence[Device]) -> Device:
    """Every rank has every page, so the cache is as long as the most crowded rank's can be."""
    groups = [
        max(shares, key=attrgetter("page_bytes"))
        for shares in zip(*(device.cache_groups for device in devices), strict=True)
    ]
    # In the bytes of the largest pages, which the cache is planned in.
    room = (
        device.cache_bytes * largest.page_bytes // own.page_bytes
        for device in devices
        for own, largest in zip(device.cache_groups, groups, strict=True)
        if own.page_bytes
    )
    return replace(
        devices[0],
        weight_bytes=sum(device.weight_bytes for device in devices),
        draft_bytes=sum(device.draft_bytes for device in devices),
        shared_bytes=sum(device.shared_bytes for device in devices),
        cache_groups=tuple(groups),
        cache_bytes=min(room, default=0),
        step_tokens=min(device.step_tokens for device in devices),
        short_rows=min(device.short_rows for device in devices),
        rank_bytes=tuple(size for device in devices for size in device.rank_bytes),
    )
