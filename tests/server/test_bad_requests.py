import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stanchion.api.anthropic.request import MessagesBody
from stanchion.api.openai.completions import CompletionBody
from stanchion.api.openai.responses.request import ResponsesBody
from stanchion.api.pooling.embeddings import EmbeddingBody
from stanchion.api.pooling.scores import RerankBody
from stanchion.api.routes import ROUTES
from stanchion.api.schemas import ChatBody
from stanchion.types import limits
from tests.support.pooling import make_backbone
from tests.support.server import serve
from tests.support.tiny import EOS, VOCAB_SIZE

JSON = {"Content-Type": "application/json"}
TALK = [{"role": "user", "content": "Hi"}]

BAD_VALUES = {
    "prompt": ["", [], [[]], [""], ["a", ""], "\ud83d", [VOCAB_SIZE], [-1], [1.5], [True], None, 5],
    "temperature": [math.nan, math.inf, -0.1, 2.1, "1", 10**400],
    "top_p": [0, 1.1],
    "top_k": [0.5, -2, 2**64],
    "min_p": [-1, 2],
    "repetition_penalty": [0, math.inf],
    "presence_penalty": [3],
    "frequency_penalty": [-3],
    "seed": [2**64, 1.5],
    "n": [0, 10**9],
    "max_tokens": [-1, 0, 1025],
    "min_tokens": [-1, 9],
    "logprobs": [21, -1, -2, True],
    "prompt_logprobs": [21],
    "logit_bias": [{str(VOCAB_SIZE): 1}, {"-1": 1}, {"x": 1}, {"1": math.nan}, {"9" * 5000: 1}],
    "allowed_token_ids": [[], [VOCAB_SIZE]],
    "stop_token_ids": [[VOCAB_SIZE], [2**40]],
    "stop": ["", [""], ["a"] * 257, ["a" * 1025], ["\udc00"], [1]],
    "bad_words": [[""], ["\udc00"], ["a"] * 1025],
    "cache_salt": ["", "\udc00", 5],
    "priority": [2**64],
    "truncate_prompt_tokens": [0, 1025],
    "best_of": [2],
    "suffix": ["x"],
    "use_beam_search": [True],
    "logprob_token_ids": [[5]],
    "return_weight_versions": [True],
    "stream_interval": [0, 1.5],
    "stream_options": [{"include_usage": True}],
}


def refusal(reply):
    assert reply.status_code == 400, reply.text
    error = reply.json()["error"]
    assert (error["type"], error["code"]) == ("BadRequestError", 400)
    return error


@pytest.mark.parametrize("field", BAD_VALUES)
def test_a_bad_value_is_refused_by_name(server, field):
    for value in BAD_VALUES[field]:
        error = refusal(server.try_complete(**{"temperature": 1, field: value}))
        assert error["param"] == field and field in error["message"], value
    assert server.try_complete().status_code == 200


@pytest.mark.parametrize(
    "fields, name",
    [
        ({"messages": []}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, "messages[0].content"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0]",
        ),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"n": 2, "temperature": 0}, "n"),
    ],
    ids=ascii,
)
def test_a_bad_chat_is_refused_by_name_before_its_stream_starts(server, fields, name):
    reply = server.post("/v1/chat/completions", **{"messages": TALK, "stream": True} | fields)
    assert refusal(reply)["param"] == name


@pytest.mark.parametrize("prompt", [[5] * 1024, "word " * 2000, "a" * 5_000_000], ids=len)
def test_overflow_is_worded_as_clients_expect(server, prompt):
    message = refusal(server.try_complete(prompt=prompt))["message"]
    assert "maximum context length is 1024 tokens" in message
    assert "context_length_exceeded" in message


@pytest.mark.parametrize(
    "body, cause",
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "a", "seed": ' + b"9" * 9000 + b"}", "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"user": ' + b"[" * 100 + b"]" * 100 + b"}", "nested"),
        (b'{"user": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested"),
        (b'{"user": [' + b"[]," * 600_000 + b"0]}", "brackets"),
        (json.dumps({"prompt": ["a"] * 2049}), "limit is 2048"),
        (json.dumps({"prompt": ["a"] * 5, "n": 1000}), "prompts times n"),
        (json.dumps({"prompt": [5] * 1000, "n": 100, "prompt_logprobs": 20}), "prompt logprobs"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_body_past_a_limit_is_refused(server, body, cause):
    reply = server.http.post("/v1/completions", content=body, headers=JSON)
    assert cause in refusal(reply)["message"]


def test_a_huge_body_is_refused_whether_or_not_its_length_is_declared(server):
    megabytes = [b" " * 2**20] * (limits.MAX_BODY_BYTES // 2**20 + 1)
    for content in (b"".join(megabytes), iter(megabytes)):
        assert server.http.post("/tokenize", content=content, headers=JSON).status_code == 413


def test_a_long_text_is_refused_by_tokenize_but_fits_if_its_tokens_are_long(server):
    assert refusal(server.post("/tokenize", prompt="a" * 2_000_001))["param"] == "prompt"
    assert server.complete(prompt="<|endoftext|>" * 1000)["usage"]["prompt_tokens"] == 1000


def test_only_json_is_taken(server):
    assert "Content-Type" in refusal(server.http.post("/tokenize", data={"prompt": "a"}))["message"]


def test_constraints_that_leave_no_token_are_the_requests_fault(server):
    fields = {"allowed_token_ids": [EOS], "min_tokens": 2}
    assert "no token" in refusal(server.try_complete(**fields))["message"]
    (event,) = server.stream(**fields)
    assert event["error"]["code"] == 400


TEXT = st.text(st.characters(), max_size=8) | st.sampled_from(["", "user", "text", "\ud83d", "5"])
NUMBERS = st.integers(-2, 12) | st.floats() | st.floats(0, 1) | st.sampled_from([2**31, 2**63, 333])
KEYS = TEXT | st.sampled_from(["role", "content", "type", "text", "function", "tool_calls", "name"])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
BODIES = (CompletionBody, ChatBody, ResponsesBody, MessagesBody)
FIELDS = st.sampled_from(
    sorted({*(name for body in BODIES for name in body.__struct_fields__), "tokens", "\ud83d"})
)
MESSAGE = st.fixed_dictionaries({"role": TEXT}, optional={"content": VALUES, "tool_calls": VALUES})
SOUND = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 4},
    "/v1/chat/completions": {"messages": TALK, "max_tokens": 4},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 4},
    "/v1/messages": {"messages": TALK, "max_tokens": 4},
    "/v1/messages/count_tokens": {"messages": TALK},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}
GENERATING = list(SOUND)
POOLING = {
    "/v1/embeddings": {"input": "Hi"},
    "/classify": {"input": "Hi"},
    "/score": {"queries": "Hi", "documents": ["Ho"]},
    "/rerank": {"query": "Hi", "documents": ["Ho"]},
}
SOUND |= POOLING
POOLING_FIELDS = st.sampled_from(
    sorted({*EmbeddingBody.__struct_fields__, *RerankBody.__struct_fields__, *POOLING["/score"]})
)


@pytest.fixture(scope="module")
def poolers(tiny, tmp_path_factory):
    """A server for each pooling route."""
    head, small = "AutoModelForSequenceClassification", ("--threads", 1, "--runner", "pooling")
    scorer = make_backbone(tmp_path_factory.mktemp("scorer"), "bert", head, num_labels=1)
    with serve(scorer, *small) as scoring, serve(tiny, *small) as embedding:
        yield dict.fromkeys(POOLING, scoring) | {"/v1/embeddings": embedding}


def survives(server, path, fields):
    reply = server.post(path, **SOUND[path] | fields)
    assert reply.status_code in (200, 400, 404), reply.text
    assert "InternalServerError" not in reply.text
    return reply


def test_the_fuzzer_spoils_a_sound_body_for_every_route(server, poolers):
    assert {ROUTES[path] for path in SOUND} == set(ROUTES.values())  # some have several paths
    for path in SOUND:
        assert survives(poolers.get(path, server), path, {}).status_code == 200, path


@pytest.mark.parametrize("path", POOLING)
@settings(max_examples=100)
@given(st.dictionaries(POOLING_FIELDS, VALUES, max_size=2))
def test_no_pooling_body_gets_a_5xx(poolers, path, fields):
    survives(poolers[path], path, fields)


@pytest.mark.parametrize("path", GENERATING)
@settings(max_examples=300)
@given(
    st.dictionaries(FIELDS, VALUES, max_size=2)
    | st.lists(MESSAGE, max_size=2).map(lambda talk: {"messages": talk, "input": talk})
)
def test_no_body_gets_a_5xx(server, path, fields):
    survives(server, path, fields)


IDS = st.lists(st.integers(0, VOCAB_SIZE - 1), min_size=1, max_size=4)
TINY_TO_ONE = st.floats(0, 1, exclude_min=True)
SWITCHES = ("echo", "stream", "ignore_eos", "return_token_ids", "skip_special_tokens")


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
@settings(max_examples=200)
@given(
    st.fixed_dictionaries(
        {"seed": st.integers(0, 2**63 - 1), "temperature": st.floats(0, 2)},
        optional={
            "top_p": TINY_TO_ONE,
            "min_p": TINY_TO_ONE,
            "top_k": st.integers(-1, 2**63 - 1),
            "repetition_penalty": st.floats(0, exclude_min=True, allow_infinity=False),
            "frequency_penalty": st.floats(-2, 2),
            "logit_bias": st.dictionaries(st.sampled_from("0123"), st.floats(-1e308, 1e308)),
            "allowed_token_ids": IDS,
            "stop_token_ids": IDS,
            "min_tokens": st.integers(0, 4),
            "prompt_logprobs": st.just(0),
            "stop": st.text(min_size=1, max_size=2),
            "bad_words": st.lists(st.text(min_size=1, max_size=2), max_size=2),
        }
        | dict.fromkeys(SWITCHES, st.booleans()),
    )
)
def test_any_mix_of_valid_fields_is_answered(server, path, fields):
    reply = survives(server, path, fields)
    assert reply.status_code == 200 or "leave no token" in reply.text


@pytest.mark.parametrize("name", ["metadata", "text", "tools"])
def test_a_field_that_a_response_repeats_must_be_text(server, name):
    value = {"type": "function", "name": "f", "description": "\ud800"}
    fields = {name: [value] if name == "tools" else value, "tool_choice": "none"}
    assert survives(server, "/v1/responses", fields).json()["error"]["param"] == name


def test_echo_cannot_multiply_a_truncated_message(server):
    long = [{"role": "assistant", "content": "a " * (limits.MAX_ECHO_CHARS // 1000)}]
    fields = {"messages": long, "echo": True, "n": 501, "truncate_prompt_tokens": 1}
    assert survives(server, "/v1/chat/completions", fields).json()["error"]["param"] == "echo"


def test_each_choice_echoes_its_own_prompt(server):
    prompts = ["one", server.ok("/tokenize", prompt="two")["tokens"]]
    reply = server.complete(prompt=prompts, n=2, temperature=1, echo=True, max_tokens=0)
    assert [choice["text"] for choice in reply["choices"]] == ["one", "one", "two", "two"]
