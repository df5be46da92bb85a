"""A server whose worker fails on cue: `python -m tests.support.faulty serve MODEL ...`.

A run of one of the tokens below sets a fault off. So do files in the folder FAULT_CUES.
The file `script` there lists the tokens to reply with, wherever the constraints allow them.
"""

import json
import os
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from stanchion.types.step import SAMPLE
from stanchion.worker import service
from stanchion.worker.runner import Runner

COMMAND = (sys.executable, "-m", "tests.support.faulty")
SERVE = (*COMMAND, "serve")
STALL_SECONDS = 3
RAISE, CRASH, HANG, CRAWL = ([token] * 12 for token in (300, 301, 302, 303))


def cue(name):
    return Path(os.environ["FAULT_CUES"]) / name


class FaultyRunner(Runner):
    crawled = 0

    @property
    def progress(self):
        return super().progress + self.crawled

    def load(self):
        if cue("broken").exists():
            os._exit(3)
        self.wait_while("loading")
        self.is_sick = False
        return super().load()

    def wait_while(self, name):
        while cue(name).exists():
            self.crawl(0.02)

    def crawl(self, seconds):
        time.sleep(seconds)
        self.crawled += 1

    def execute(self, step, *masks):
        def holds(run):
            return any(span.tokens[: len(run)] == run for span in step.spans)

        self.wait_while("paused")
        if cue("sicken").exists():
            cue("sicken").unlink()
            self.is_sick = True
        if cue("slow").exists():
            self.crawl(0.01)
        if holds(RAISE) or self.is_sick:
            raise ZeroDivisionError("on cue")
        if holds(CRASH):
            os.kill(os.getpid(), signal.SIGSEGV)
        if holds(HANG):
            time.sleep(3600)
        if holds(CRAWL):
            for _ in range(20):
                self.crawl(STALL_SECONDS / 10)
        return super().execute(step, *masks)

    def _answer(self, rows, draws):
        results = super()._answer(rows, draws)
        return list(map(scripted, draws, results)) if cue("script").exists() else results


def scripted(draw, drawn):
    if draw.target != SAMPLE:
        return drawn
    script = json.loads(cue("script").read_text())
    token = script[min(draw.position - draw.sampler.prompt_length, len(script) - 1)]
    is_allowed = not draw.mask or draw.mask[token // 8] >> token % 8 & 1
    return drawn._replace(token=token) if is_allowed else drawn


@contextmanager
def serve_scripted(model, cues, *flags):
    from tests.support.server import serve  # the worker has no need of these
    from tests.support.tiny import EOS

    def dictate(text):
        tokens = server.ok("/tokenize", prompt=text)["tokens"]
        (cues / "script").write_text(json.dumps([*tokens, EOS]))
        return tokens

    with serve(model, *flags, command=SERVE, env={"FAULT_CUES": str(cues)}) as server:
        server.dictate = dictate
        yield server


def serve_with_workers(command, stall_seconds):
    from stanchion.cli import main, serve
    from stanchion.cluster.group import Place
    from stanchion.cluster.process import WorkerProcess

    config = serve.read_settings(sys.argv[2:]).engine
    places = Place.every(config.grid, config.data_parallel_size)
    workers = [WorkerProcess(command, stall_seconds, place) for place in places]
    sys.exit(main.run(lambda: serve.main(sys.argv[2:], workers)))


if __name__ == "__main__" and sys.argv[1] == "worker":
    service.main(FaultyRunner)
elif __name__ == "__main__":
    serve_with_workers((*COMMAND, "worker"), STALL_SECONDS)
