"""A deterministic simulation of many replicas: routing, lost replicas, and streams that move.

    python -m tests.support.simulation_fleet --seeds 1000 --replicas 64

The configuration and the requests are drawn as for one scheduler, and so is the oracle.
"""

import argparse
from collections import Counter, defaultdict, deque

from stanchion.engine.fleet import Fleet
from stanchion.engine.replica import Stream
from stanchion.types.errors import RequestFaultError, WorkerLostError
from stanchion.types.transfer import Transfer
from tests.support.simulation import Simulation, has_bad
from tests.support.simulation_worker import CRASHES, POISONS, RAISES, SICKENS, StandInWorker, solo

MOST_TICKS = 20_000


class Machine:
    """A replica's worker, and what it has been sent."""

    def __init__(self, replica):
        self.replica, self.worker = replica, None
        self.in_flight = deque()
        self.starts_at = self.failing_starts = 0


class FleetSimulation:
    def __init__(self, seed, size):
        self.drawn = drawn = Simulation(seed)
        self.random = rng = drawn.random
        owners = range(rng.randint(1, 3 * size))
        self.choices = [choice for owner in owners for choice in drawn.draw_choices(owner)]
        self.fleet = Fleet(drawn.config, size)
        self.machines = [Machine(replica) for replica in self.fleet.replicas]
        self.loss_rate, self.starts_fail = rng.choice([0, 0.02, 0.1]), rng.random() < 0.3
        self.store = {}  # a folder that all share
        self.struck = set()  # by chance, which strikes nobody twice
        self.crashed = defaultdict(list)  # the replicas that each stream took down
        self.events = Counter()

    def run(self):
        for self.tick in range(MOST_TICKS):
            self.move_choices()
            for machine in self.random.sample(self.machines, len(self.machines)):
                self.advance(machine)
            self.dispatch()
            self.check_placement()
            if not any(machine.in_flight for machine in self.machines):
                if all(choice.endings for choice in self.choices):
                    return self.check_outcome()
                idle = [m.replica for m in self.machines if m.replica.is_up]
                assert not any(r.unfinished for r in idle), "a replica idles with work to do"
        raise AssertionError("the requests never finish")

    def move_choices(self):
        for number, choice in enumerate(self.choices):
            if choice.arrives == self.tick:
                client = self.drawn.client(choice)
                self.fleet.add(Stream(number, choice.request, choice.owner, client))
            if choice.leaves == self.tick and not choice.endings:
                self.fleet.abort(number)
                choice.endings.append("abort")

    def dispatch(self):
        """As in the engine, a replica is asked for steps only when something has stirred it."""
        while self.fleet.stirred:
            self.send(self.machines[self.fleet.stirred.pop()])

    def send(self, machine):
        if commands := machine.replica.next_commands():
            machine.in_flight += machine.worker.hear(commands)
        for output in self.fleet.take_outputs(machine.replica):
            choice = self.choices[output.number]
            assert not choice.endings, "an output came after the end"
            choice.scores += [(drawn.token, drawn.logprob) for drawn in output.prompt_scores]
            choice.tokens += [(drawn.token, drawn.logprob) for drawn in output.tokens]
            choice.vector += output.vector
            choice.endings += filter(None, (output.finish_reason, output.error))

    def advance(self, machine):
        try:
            if not machine.replica.is_up:
                if machine.starts_at > self.tick:
                    return
                self.start(machine)
            elif self.is_struck(machine):
                raise WorkerLostError("killed")
            elif machine.in_flight and self.random.random() < 0.8:
                self.answer(machine)
            else:
                return
        except WorkerLostError as error:
            self.lose(machine, str(error))
        self.send(machine)

    def start(self, machine):
        if machine.failing_starts:
            machine.failing_starts -= 1
            raise WorkerLostError("no start")
        drawn, recovery = self.drawn, machine.replica.recovery
        machine.worker = StandInWorker(drawn.config, drawn.max_rows, drawn.overflowed)
        recovery.step_done(machine.worker.execute(recovery.next_step()))
        self.fleet.came_up(machine.replica)

    def running(self, machine):
        """The work that was sent, with its stream's number."""
        replica = machine.replica
        works = (w for step in (*replica.recovery._stale, *replica.recovery._sent) for w in step)
        return [(replica._streams[w.sequence].number, w) for w in works if not w.sequence.ended]

    def is_struck(self, machine):
        if self.random.random() >= self.loss_rate or machine.worker.is_sick:
            return False
        victims = {number for number, _ in self.running(machine)}
        is_fair = machine.replica.recovery.worker_is_proven and not victims & self.struck
        self.struck |= victims if is_fair else set()
        return is_fair

    def answer(self, machine):
        command, replica, worker = machine.in_flight[0], machine.replica, machine.worker
        if isinstance(command, Transfer):
            receipt = worker.transfer(machine.in_flight.popleft(), self.store, lambda: False)
            return replica.scheduler.offload.transferred(receipt)
        step = worker.take_step(machine.in_flight)
        tokens = {token for span in command.spans for token in span.tokens}
        loads = [*command.moves.adapters.values(), *command.moves.pictures.values()]
        worker.is_sick |= SICKENS in tokens
        if CRASHES in tokens:
            for number, work in self.running(machine):
                if CRASHES in work.span.tokens and any(work.span is s for s in command.spans):
                    self.crashed[number].append(replica.index)
            raise WorkerLostError("crashed")
        if RAISES in tokens or worker.is_sick or has_bad(loads):
            worker.spoil(command.moves)
            worker.scribble(step.spans)
            return replica.recovery.step_failed("raised")
        return replica.recovery.step_done(worker.execute(step))

    def lose(self, machine, reason):
        replica = machine.replica
        if replica.is_up and self.starts_fail:
            machine.failing_starts = self.random.choice([0, 1, 3])
        begun = {s.number for s in replica._streams.values() if self.choices[s.number].tokens}
        self.fleet.lost(replica, reason)
        self.events["moved_in_mid_reply"] += len(begun - set(replica._sequences))
        machine.in_flight.clear()
        machine.starts_at = self.tick + self.random.randint(1, 12)
        assert not self.fleet.has_given_up

    def check_placement(self):
        """Each stream is on one replica. Only a likely cause of faults waits for a restart."""
        placed = [number for replica in self.fleet.replicas for number in replica._sequences]
        open_ones = (n for n, c in enumerate(self.choices) if c.arrives <= self.tick)
        assert sorted(placed) == [n for n in open_ones if not self.choices[n].endings]
        up = sum(replica.is_up for replica in self.fleet.replicas)
        for replica in self.fleet.replicas if up else ():
            for sequence in () if replica.is_up else replica._streams:
                suspicion = replica.recovery.suspicion_of(sequence)
                assert suspicion, "a stream waits on a dead replica"
                assert suspicion.failures > 1 or (up == 1 and not sequence.generated)
                self.events["held"] += 1

    def check_outcome(self):
        for replica in self.fleet.replicas:
            assert not (replica.scheduler.cache.usage or replica.load.backlog)
            self.events["moved"] += replica.scheduler.stats.streams_moved
            self.events["restarts"] += replica.scheduler.stats.worker_restarts
            self.events["cache_hits"] += replica.scheduler.stats.prefix_hits
        most = 3 if self.starts_fail else min(2, max(1, len(self.machines) - 1))
        for replicas in self.crashed.values():
            assert len(set(replicas)) <= most, "a request took down too many"
            self.events["crashed_two"] += len(set(replicas)) == 2
        for choice in self.choices:
            request, (ending,) = choice.request, choice.endings
            wanted = solo(request, choice.min_tokens, self.drawn.config.cache.groups)
            loads = [request.adapter, *(placement.picture for placement in request.pictures)]
            if ending == "abort":
                assert choice.tokens == wanted[1][: len(choice.tokens)]
            elif set(request.prompt) & set(POISONS) or has_bad(loads):
                assert isinstance(ending, RequestFaultError)
                self.events["blamed"] += 1
            else:
                assert (choice.scores, choice.tokens, choice.vector) == wanted, ending
                self.events["finished"] += 1
        return self.events


def simulate(seeds, size):
    """Runs the seeds, and counts what happened in them."""
    events = Counter()
    for seed in seeds:
        try:
            events += FleetSimulation(seed, size).run()
        except Exception as error:
            raise AssertionError(f"seed {seed} failed with {size} replicas: {error!r}") from error
    return events


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Simulate replicas.")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--replicas", type=int, default=64)
    arguments = parser.parse_args()
    total = simulate(range(arguments.first, arguments.first + arguments.seeds), arguments.replicas)
    print(f"{arguments.seeds} seeds passed:", dict(sorted(total.items())))
