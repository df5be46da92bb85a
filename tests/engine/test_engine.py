"""What the engine lets into the scheduler, and what it keeps afterwards."""

import asyncio
import gc
from contextlib import ExitStack

from stanchion.api.config import ServerConfig
from stanchion.api.service import GRAMMAR_BYTES, MATCHER_BYTES, Service
from stanchion.engine.admission import Options
from stanchion.engine.launch import launch
from stanchion.text.grammar.masks import FollowsGrammar
from stanchion.types.config import EngineConfig
from stanchion.types.sampling import SamplingParams, StructuredOutputsParams

SEATS = 32


def with_engine(tiny, check):
    async def run():
        engine = await launch(EngineConfig(model=str(tiny), threads=1, max_num_seqs=SEATS))
        try:
            await check(engine)
        finally:
            await engine.stop()

    asyncio.run(run())


def test_wide_requests_narrow_neither_a_more_urgent_one_nor_another_clients(tiny):
    async def check(engine):
        def let_in(client, priority):
            before, options = engine.fleet.replicas[0].unfinished, Options(priority=priority)
            jobs = engine.admission.admit(["a"], SamplingParams(n=2 * SEATS), options)
            replies.enter_context(engine.submit(jobs, lambda unread: None, client))
            return engine.fleet.replicas[0].unfinished - before

        for _ in range(2):  # the second time, nothing may be left of the first
            with ExitStack() as replies:
                first, *_, last = (let_in("greedy", 0) for _ in range(16))
                assert last < SEATS <= first == let_in("greedy", -1) == let_in("another", 0)

    with_engine(tiny, check)


def test_a_wide_request_takes_up_the_seats_that_others_leave(tiny):
    async def check(engine):
        def submit(n, max_tokens):
            params = SamplingParams(n=n, max_tokens=max_tokens, ignore_eos=True)
            jobs = engine.admission.admit(["a"], params, Options())
            return replies.enter_context(engine.submit(jobs, lambda unread: None, None))

        with ExitStack() as replies:
            brief = [submit(9, 1) for _ in range(16)]
            submit(100, 1000)
            assert engine.held_back > 100 - SEATS
            for reply in brief:
                await reply.finished()
            await asyncio.sleep(0)
            assert engine.fleet.replicas[0].unfinished == 2 * SEATS

    with_engine(tiny, check)


def test_a_grammar_is_reserved_for_and_only_running_choices_hold_its_state(tiny):
    def followers():
        return sum(type(held) is FollowsGrammar for held in gc.get_objects())

    async def check(engine):
        service, shape = Service(engine, ServerConfig()), StructuredOutputsParams(regex="[a-z]+")
        params = SamplingParams(n=200, max_tokens=2, structured_outputs=shape)
        gc.collect()
        before, jobs = followers(), engine.admission.admit(["a"], params, Options())
        async with service.generate(jobs) as reply:
            assert followers() - before == 2 * SEATS
            await reply.finished()
            assert all(choice.text.isalpha() for choice in reply.choices())
            assert followers() - before <= SEATS  # those of the last step
        free = engine.admission.admit(["a"], SamplingParams(n=200, max_tokens=2), Options())
        rules = jobs[0].grammar.rules
        own = 2 * SEATS * MATCHER_BYTES + GRAMMAR_BYTES * len(rules.lark + rules.answer)
        assert service.bytes_for(free) + own == service.bytes_for(jobs)

    with_engine(tiny, check)


def test_logprobs_are_computed_only_for_a_request_that_asks_for_some(tiny):
    async def check(engine):
        async def drawn(**asked):
            params = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, **asked)
            jobs = engine.admission.admit([[5, 6]], params, Options())
            with engine.submit(jobs, lambda unread: None, None) as reply:
                await reply.finished()
                (choice,) = reply.choices()
                return [*choice.prompt_scores, *choice.tokens]

        bare, scored = await drawn(), await drawn(logprobs=0)
        assert [(d.token, d.logprob) for d in bare] == [(d.token, 0) for d in scored]
        prompt, *reply = await drawn(prompt_logprobs=0)
        assert all(d.logprob < 0 for d in [*scored, prompt]) and reply == bare

    with_engine(tiny, check)
