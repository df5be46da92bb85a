"""A server whose workers compute nothing: `python -m benchmarks.stand_in serve MODEL ...`."""

import sys
import time

from stanchion.types.cache import CacheShape
from stanchion.types.step import Drawn, Step
from stanchion.worker import service
from stanchion.worker.runner import AwaitMasks, Runner, no_masks

STEP_SECONDS = 0.005  # about as long as a small model's step on an accelerator
FIRST_WORD, WORDS = 300, 9000  # token ids that are neither special nor single bytes


class StandInRunner(Runner):
    def allocate(self, cache: CacheShape) -> None:
        pass

    def execute(self, step: Step, await_masks: AwaitMasks = no_masks) -> list[Drawn]:
        time.sleep(STEP_SECONDS)
        tokens = ((draw.sampler.seed + 7919 * draw.position) % WORDS for draw in step.draws)
        return [Drawn(FIRST_WORD + token, -1.0, 1, [], []) for token in tokens]


def serve_stand_ins(arguments: list[str]) -> int:
    from stanchion.cli import main, serve
    from stanchion.cluster.group import Place
    from stanchion.cluster.process import WorkerProcess

    config = serve.read_settings(arguments).engine
    command = sys.executable, "-m", "benchmarks.stand_in", "worker"
    places = Place.every(config.grid, config.data_parallel_size)
    return main.run(
        lambda: serve.main(arguments, [WorkerProcess(command, place=p) for p in places])
    )


if __name__ == "__main__":
    if sys.argv[1] == "worker":
        service.main(StandInRunner)
    else:
        sys.exit(serve_stand_ins(sys.argv[2:]))
