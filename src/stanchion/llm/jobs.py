"""Runs a call's admitted jobs to their end."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

from tqdm.auto import tqdm

from stanchion.api.service import Service
from stanchion.engine.admission import Job
from stanchion.engine.reply import Delta
from stanchion.llm.background import Background
from stanchion.llm.outputs import Finished
from stanchion.types.errors import RequestError, UnavailableError

Progress = bool | Callable[..., Any]  # whether to show a bar, or what makes one


class Jobs:
    def __init__(self, service: Service, background: Background) -> None:
        self._service, self._background = service, background
        self._request_ids = itertools.count()

    def finish(self, jobs: list[Job], progress: Progress) -> list[Finished]:
        if self._service.engine.is_asleep:  # or each output would only hold this as its error
            raise UnavailableError("this LLM is asleep; call wake_up first")
        make_bar = progress if callable(progress) else tqdm
        with make_bar(total=len(jobs), desc="Processed prompts", disable=not progress) as bar:
            return self._background.call(self._complete_all(jobs, bar.update))

    async def _complete_all(self, jobs: list[Job], on_done: Callable[[], object]) -> list[Finished]:
        """No more wait at once than in a server's queue, and those by priority."""
        ids, outputs = [next(self._request_ids) for _ in jobs], {}
        order = iter(sorted(range(len(jobs)), key=lambda i: jobs[i].request.priority))

        async def take_turns() -> None:
            for index in order:
                outputs[index] = await self._complete(jobs[index], str(ids[index]))
                on_done()

        model = self._service.model
        places = model.engine.config.seats + model.config.max_num_queued_reqs
        await asyncio.gather(*(take_turns() for _ in range(min(places, len(jobs)))))
        return [outputs[index] for index in range(len(jobs))]

    async def _complete(self, job: Job, request_id: str) -> Finished:
        error = None
        choices = [Delta(index, job) for index in range(job.params.n)]
        try:
            async with self._service.generate([job]) as reply:
                try:
                    await reply.finished()
                finally:
                    choices = reply.choices()
        except RequestError as failure:
            error = str(failure)
        if job.grammar:  # a call keeps all its jobs to the end
            job.grammar.release()
        return Finished(request_id, job, choices, error)
