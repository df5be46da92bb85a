"""As tests.support.faulty, but the model is split and only rank 1 fails on cue."""

import sys

from stanchion.worker import service
from stanchion.worker.runner import Runner
from tests.support.faulty import FaultyRunner, serve_with_workers

COMMAND = (sys.executable, "-m", "tests.support.faulty_ranks")
SERVE = (*COMMAND, "serve")
STALL_SECONDS = 8  # loading PyTorch's libraries shows no progress

if __name__ == "__main__" and sys.argv[1] == "worker":
    service.main(lambda config: (FaultyRunner if config.rank.index == 1 else Runner)(config))
elif __name__ == "__main__":
    serve_with_workers((*COMMAND, "worker"), STALL_SECONDS)
