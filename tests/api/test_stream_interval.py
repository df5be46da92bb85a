"""A stream may gather several tokens into each chunk."""

import asyncio

import pytest

from stanchion.engine.admission import Options
from stanchion.engine.launch import launch
from stanchion.types.config import EngineConfig
from stanchion.types.errors import UnavailableError
from stanchion.types.sampling import SamplingParams
from tests.support.server import serve

SAMPLED = {"temperature": 1, "seed": 7, "max_tokens": 30, "ignore_eos": True}


def chunks_of(server, index=0, **fields):
    events = server.stream(return_token_ids=True, **SAMPLED, **fields)
    return [each for event in events for each in event["choices"] if each["index"] == index]


def sizes(chunks):
    return [len(chunk["token_ids"]) for chunk in chunks]


def test_each_choices_chunks_are_gathered_and_add_up_to_its_reply(server):
    for whole in server.complete(n=2, logprobs=1, echo=True, **SAMPLED)["choices"]:
        chunks = chunks_of(server, whole["index"], n=2, logprobs=1, echo=True, stream_interval=8)
        assert sizes(chunks) == [1, 8, 8, 8, 5]
        assert [chunk["finish_reason"] for chunk in chunks] == [None] * 4 + ["length"]
        assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
        for key, values in whole["logprobs"].items():
            assert [value for chunk in chunks for value in chunk["logprobs"][key]] == values


def test_a_request_can_raise_the_servers_interval_but_not_lower_it(tiny):
    with serve(tiny, "--stream-interval", 10, "--threads", 1) as server:
        assert sizes(chunks_of(server)) == [1, 10, 10, 9]
        assert sizes(chunks_of(server, stream_interval=2)) == [1, 10, 10, 9]
        assert sizes(chunks_of(server, stream_interval=10**9)) == [1, 29]


def test_gathered_tokens_come_before_an_error(tiny):
    async def run():
        engine = await launch(EngineConfig(model=str(tiny), threads=1, stream_interval=1000))
        params = SamplingParams(max_tokens=900, ignore_eos=True)
        jobs = engine.admission.admit(["a"], params, Options())
        with engine.submit(jobs, lambda unread: None, None) as reply:
            while reply.generated < 5:
                await asyncio.sleep(0)
            await engine.stop()
            deltas, _ = reply.take(10_000)
            assert sum(len(delta.tokens) for delta in deltas) == reply.generated >= 5
            assert reply.is_all_taken
            with pytest.raises(UnavailableError):
                await reply.finished()

    asyncio.run(run())
