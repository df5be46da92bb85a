"""The engine of `gpu_host_gap`: for each count that it reads, it serves so many streams.

It is the real scheduler, recovery and supervisor, without HTTP or text, and prints each step's gap.
"""

import asyncio
import itertools
import json
import sys
from array import array
from dataclasses import replace
from typing import Any

from benchmarks.gpu_host_checkout import find, use_the_path
from benchmarks.gpu_host_device import DRAFT_SECONDS, TARGET_SECONDS, VOCABULARY

MOST_STREAMS, REPLY = 64, 400
SETTLING, STEPS = 8, 30


class Engine:
    async def start(self, model: str, context: int, speculation: Any) -> None:
        self._context, self._numbers, self._stepped = context, itertools.count(), asyncio.Event()
        config = find("types.config.EngineConfig")(model=model, speculative_config=speculation)
        identity = find("checkpoint.identity.identify")(model)
        draft = find("engine.plan.LaunchPlan")(config).draft
        worker = find("types.worker.WorkerConfig")(identity, "float32", 1, None, "triton", "cpu")
        worker = replace(worker, draft=draft and draft.identify(identity))
        command = sys.executable, "-m", "benchmarks.gpu_host_device"
        self.workers = find("cluster.process.WorkerProcess")(command)
        device = await find("engine.supervisor.load")(self.workers, worker)
        (group,), length = device.cache_groups, context + REPLY
        pages = MOST_STREAMS * group.pages_for(length)
        cache = find("types.cache.CacheShape")((group,), (pages,), length)
        steps = find("engine.sizing.plan_steps")(config, cache, device, VOCABULARY, 1)
        costs = find("core.config.DraftCosts")(DRAFT_SECONDS / TARGET_SECONDS)
        self._fleet = fleet = find("engine.fleet.Fleet")(replace(steps, draft_costs=costs), 1)
        self._steps: list[list[Any]] = []
        self._feeder = find("engine.supervisor.Supervisor")(
            self.workers, worker, fleet, fleet.replicas[0], self._deliver
        )
        await self._feeder.bring_up()
        self._feeding = asyncio.create_task(self._feeder.run())

    def _deliver(self, replica: Any) -> None:
        outputs = self._fleet.take_outputs(replica)
        assert not any(output.error for output in outputs)
        if tokens := [drawn for output in outputs for drawn in output.tokens]:
            self._steps.append(tokens)
            self._stepped.set()

    async def turn(self, streams: int) -> list[dict[str, float]]:
        """Their prompt is shared, so it is computed once."""
        numbers, self._steps = list(itertools.islice(self._numbers, streams)), []
        prompt = array("i", [0]) * self._context
        for number in numbers:
            sampler = find("types.step.Sampler")(number, temperature=0.7, repetition_penalty=1.05)
            request = find("types.request.Request")(prompt, sampler, REPLY)
            self._fleet.add(find("engine.replica.Stream")(number, request))
        self._feeder.dispatch()
        while len(self._steps) <= SETTLING + STEPS:
            await self._stepped.wait()
            self._stepped.clear()
        for number in numbers:
            self._fleet.abort(number)
        await asyncio.sleep(10 * TARGET_SECONDS)  # for the steps in flight
        return [
            {"idle": step[0].logprob - before[0].logprob, "tokens": len(step)}
            for before, step in itertools.pairwise(self._steps[SETTLING:])
        ]


async def main(model: str, context: str, speculation: str) -> None:
    engine = Engine()
    await engine.start(model, int(context), json.loads(speculation))
    while line := await asyncio.to_thread(sys.stdin.readline):
        print(json.dumps(await engine.turn(int(line))), flush=True)
    await engine.workers.stop()


if __name__ == "__main__":
    use_the_path()
    asyncio.run(main(*sys.argv[1:]))
