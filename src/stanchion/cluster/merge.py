"""Turns the reports of several ranks, or of several groups of ranks, into those of one worker."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from stanchion.cluster.group import Deliver
from stanchion.types.config import Device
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
    if len(kinds := {f"{device.backend} on {device.kind}" for device in devices}) > 1:
        return wire.Failed(
            f"the ranks chose different back ends ({', '.join(sorted(kinds))}); "
            "set --backend and --device"
        )
    return wire.Loaded(merge_devices(devices)) if devices else answers[-1]


def merge_devices(devices: Sequence[Device]) -> Device:
    """Every rank has every page, so the cache is as long as the most crowded rank's can be."""
    caching = [device for device in devices if device.cache_bytes_per_token]
    tokens = min((d.cache_bytes // d.cache_bytes_per_token for d in caching), default=0)
    bytes_per_token = max(device.cache_bytes_per_token for device in devices)
    return replace(
        devices[0],
        weight_bytes=sum(device.weight_bytes for device in devices),
        cache_bytes_per_token=bytes_per_token,
        cache_bytes=tokens * bytes_per_token,
        step_tokens=min(device.step_tokens for device in devices),
        rank_bytes=tuple(size for device in devices for size in device.rank_bytes),
    )
