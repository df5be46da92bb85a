"""The replicas together: which one has each stream, and when a stream moves."""

from stanchion.core import routing
from stanchion.core.config import SchedulerConfig
from stanchion.engine.replica import Output, Replica, Stream


class Fleet:
    def __init__(self, config: SchedulerConfig, size: int) -> None:
        self.config = config
        self.replicas = [Replica(index, config) for index in range(size)]
        self.stirred: set[int] = set()  # replicas that may have a new step to send
        self._homes: dict[int, Replica] = {}  # of each stream
        self._outputs: list[Output] = []

    @property
    def is_up(self) -> bool:
        return any(replica.is_up for replica in self.replicas)

    @property
    def has_given_up(self) -> bool:
        return all(replica.recovery.has_given_up for replica in self.replicas)

    def add(self, stream: Stream) -> int:
        """Returns its replica. If none is up, it waits on one for the first that comes back."""
        return self._place(stream, self._open_ones())

    def _open_ones(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.is_up] or self.replicas

    def _place(self, stream: Stream, among: list[Replica]) -> int:
        keys, stride = stream.request.keys, self.config.cache.stride
        cacheable = len(keys) * stride if self.config.prefix_caching else 0
        marks = routing.landmarks(keys.__getitem__, cacheable, stride)
        home = among[routing.route(marks, stream.length, [replica.load for replica in among])]
        home.add(stream, marks)
        self._homes[stream.number] = home
        self.stirred.add(home.index)
        return home.index

    def abort(self, number: int) -> None:
        """Does nothing if the stream has ended."""
        if home := self._homes.pop(number, None):
            home.abort(number)
            self.stirred.add(home.index)  # its pages may be what another was waiting for

    def take_outputs(self, replica: Replica) -> list[Output]:
        """Its own, after any that came before a stream moved."""
        self._collect(replica)
        self._relieve_others(replica)
        outputs, self._outputs = self._outputs, []
        return outputs

    def _collect(self, replica: Replica) -> None:
        outputs = replica.take_outputs()
        for output in outputs:
            if output.finish_reason or output.error:
                del self._homes[output.number]
        self._outputs += outputs

    def came_up(self, replica: Replica) -> None:
        replica.is_up = True
        self._evacuate()

    def lost(self, replica: Replica, reason: str) -> None:
        """Its workers are being replaced, or their replacements did not start."""
        replica.is_up = False
        replica.recovery.worker_lost(reason)
        replica.forget_prefixes()
        self._evacuate()

    def stopped(self, replica: Replica) -> None:
        """Its workers were ended on purpose. Its streams wait for whichever come up next."""
        replica.is_up = False
        replica.recovery.worker_stopped()
        replica.forget_prefixes()

    def reset_prefix_cache(self) -> None:
        for replica in self.replicas:
            replica.scheduler.reset_prefix_cache()
            replica.scheduler.offload.clear()
            self.stirred.add(replica.index)
            replica.forget_prefixes()

    def _evacuate(self) -> None:
        for replica in self.replicas if self.is_up else ():
            if not replica.is_up:
                self._move_waiting(replica, replica.unfinished)

    def _relieve_others(self, replica: Replica) -> None:
        """One with most of its seats empty takes from the longest queue."""
        seats = replica.scheduler.cache.seats
        if replica.is_up and 2 * replica.unfinished < seats:
            busiest = max(self.replicas, key=lambda other: other.unfinished)
            if (surplus := busiest.unfinished - seats) > 0:
                self._move_waiting(busiest, min(surplus, seats - replica.unfinished), replica)

    def _move_waiting(self, source: Replica, count: int, target: Replica | None = None) -> None:
        self._collect(source)
        others_up = sum(other.is_up for other in self.replicas if other is not source)
        for stream in source.give_up_waiting(count, others_up):
            source.scheduler.stats.streams_moved += 1
            self._place(stream, [target] if target else self._open_ones())
        self.stirred.add(source.index)
