from itertools import accumulate

import pytest

from tests.support.tiny import EOS, STORY, token_ids

SAMPLED = {"temperature": 1, "seed": 7, "max_tokens": 30, "ignore_eos": True}


def ids_of(server, text):
    return server.ok("/tokenize", prompt=text)["tokens"]


def generated(server, **fields):
    return server.choice(return_token_ids=True, **fields)["token_ids"]


def spelling(server, text):
    """Fields that make the model say `text`, whose characters must all differ."""
    ids = [token for char in text for token in ids_of(server, char)]
    bias = {str(token): 100 - 12 * i for i, token in enumerate(ids)}
    repeats = [text[: i + 1] + char for i in range(len(text)) for char in text[: i + 1]]
    return {"logit_bias": bias, "bad_words": repeats, "max_tokens": len(ids)}


def test_choices_are_indexed_by_prompt_and_each_prompt_is_counted_once(server):
    prompts = [token_ids(5), token_ids(40, seed=1)]
    reply = server.complete(prompt=prompts, n=3, model="alias", **SAMPLED)
    texts = [choice["text"] for choice in reply["choices"]]
    assert [choice["index"] for choice in reply["choices"]] == list(range(6))
    assert len(set(texts)) == 6
    assert texts[3] == server.choice(prompt=prompts[1], **SAMPLED)["text"]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (45, 180)
    assert (reply["object"], reply["model"]) == ("text_completion", "alias")


def test_seeds_decide_the_text(server):
    texts = [server.choice(**SAMPLED | {"seed": s})["text"] for s in (1, 1, 2, -1, -1, -(2**63))]
    assert texts[0] == texts[1] and len(set(texts)) == 5
    second_choice = server.complete(n=2, **SAMPLED | {"seed": 1})["choices"][1]["text"]
    assert second_choice != texts[2]


@pytest.mark.parametrize(
    "field",
    [
        {"temperature": 0.3},
        {"top_k": 3},
        {"top_p": 0.1},
        {"min_p": 0.5},
        {"repetition_penalty": 5},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
    ],
    ids=str,
)
def test_each_sampling_field_reaches_the_sampler(server, field):
    long = SAMPLED | {"max_tokens": 100}
    assert generated(server, **long | field) != generated(server, **long)


@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_adds_up_to_the_whole_reply(server, echo):
    fields = SAMPLED | {"logprobs": 2, "echo": echo, "return_token_ids": True, "max_tokens": 100}
    whole = server.complete(**fields)
    (choice,) = whole["choices"]
    *chunks, last = server.stream(**fields, stream_options={"include_usage": True})
    parts = [chunk["choices"][0] for chunk in chunks]
    assert "".join(part["text"] for part in parts) == choice["text"]
    assert [token for part in parts for token in part["token_ids"]] == choice["token_ids"]
    for name, values in choice["logprobs"].items():
        assert [value for part in parts for value in part["logprobs"][name]] == values
    assert [part["finish_reason"] for part in parts] == [None] * 99 + ["length"]
    assert [part["prompt_token_ids"] for part in parts[:2]] == [choice["prompt_token_ids"], None]
    assert (last["choices"], last["usage"]) == ([], whole["usage"])


def test_echo_scores_every_prompt_token_even_when_eos_follows(server):
    prompt = token_ids(300)
    choice = server.choice(prompt=prompt, echo=True, logprobs=1, logit_bias={str(EOS): 100})
    scores, tops = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
    assert (len(scores), scores[0], tops[0]) == (301, None, None)
    assert all(max(top.values()) >= score for top, score in zip(tops[1:], scores[1:], strict=True))
    only = server.complete(prompt=prompt, echo=True, logprobs=0, max_tokens=0)
    assert only["choices"][0]["logprobs"]["token_logprobs"] == scores[:-1]
    assert only["usage"]["completion_tokens"] == 0
    listed = server.choice(prompt=prompt, prompt_logprobs=0)["prompt_logprobs"]
    pairs = zip(listed[1:], prompt[1:], strict=True)
    assert [entry[str(token)]["logprob"] for entry, token in pairs] == scores[1:-1]
    assert server.choice(prompt=STORY, echo=True, max_tokens=0)["text"] == STORY


@pytest.mark.parametrize(
    "fields, text, reason, stop",
    [
        ({}, "QXZ#@", "length", None),
        ({"stop": "XZ"}, "Q", "stop", "XZ"),
        ({"stop": ["#@", "XZ"], "include_stop_str_in_output": True}, "QXZ", "stop", "XZ"),
        ({"stop": ["@!"]}, "QXZ#@", "length", None),
        ({"stop": ["XZ", "@"], "min_tokens": 3}, "QXZ#", "stop", "@"),
    ],
)
def test_stop_strings(server, fields, text, reason, stop):
    fields = spelling(server, "QXZ#@") | fields
    choice = server.choice(**fields)
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (text, reason, stop)
    assert "".join(chunk["choices"][0]["text"] for chunk in server.stream(**fields)) == text


def test_eos_stop_tokens_and_min_tokens(server):
    eager = {"logit_bias": {str(EOS): 100}}
    assert generated(server, **eager) == [EOS]
    assert generated(server, **eager, min_tokens=3).index(EOS) == 3
    assert generated(server, **eager, ignore_eos=True) == [EOS] * 8
    shown = server.choice(**eager, ignore_eos=True, skip_special_tokens=False, max_tokens=1)
    assert shown["text"] == "<|im_end|>"
    (stop,) = ids_of(server, "Z")
    choice = server.choice(**spelling(server, "QXZ#"), stop_token_ids=[stop])
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("QX", "stop", stop)


def test_allowed_tokens_and_bad_words(server):
    fields = SAMPLED | {"allowed_token_ids": ids_of(server, "QX"), "temperature": 2}
    text = server.choice(**fields)["text"]
    assert set(text) == set("QX") and "QX" in text
    assert "QX" not in server.choice(**fields, bad_words=["QX"])["text"]


def test_max_tokens_is_16_by_default_and_clamped_to_the_context(server):
    assert len(generated(server, max_tokens=None, ignore_eos=True, stop=None, n=None)) == 16
    assert len(generated(server, prompt=token_ids(1021), max_tokens=50, ignore_eos=True)) == 3


def test_truncation_keeps_the_side_that_was_asked_for(server):
    def kept(**fields):
        return server.choice(return_token_ids=True, **fields)["prompt_token_ids"]

    prompt = token_ids(2000)
    assert kept(prompt=prompt, truncate_prompt_tokens=5) == prompt[-5:]
    assert kept(prompt=prompt, truncate_prompt_tokens=-1, truncation_side="right") == prompt[:1016]
    assert kept(prompt=STORY * 500, truncate_prompt_tokens=5) == ids_of(server, STORY)[-5:]


def test_a_salt_keeps_tenants_caches_apart(server):
    def cached(salt):
        usage = server.complete(prompt=token_ids(70, seed=99), cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in ("a", "a", "b", None)] == [0, 64, 0, 0]


def test_line_separators_are_escaped_in_streams(server):
    body = {"prompt": "a\u2028\u2029\u0085", "echo": True, "max_tokens": 0, "stream": True}
    reply = server.post("/v1/completions", **body)
    assert reply.content.isascii() and rb"a\u2028\u2029\u0085" in reply.content
    assert reply.content.endswith(b"\n\ndata: [DONE]\n\n")


def test_requests_that_share_an_id_do_not_collide(server):
    requests = [SAMPLED | {"request_id": "same", "seed": seed} for seed in range(4)]
    assert server.choices_at_once(requests) == [server.choice(**request) for request in requests]
    reply = server.http.post("/v1/completions", json={"prompt": "a"}, headers={"X-Request-Id": "x"})
    assert reply.json()["id"] == "cmpl-x"


def offsets(server, **fields):
    """The text and its offsets, on which a stream must agree."""
    choice = server.choice(logprobs=0, **fields)
    streamed, text = [], ""
    for chunk in server.stream(logprobs=0, **fields):
        (part,) = chunk["choices"]
        text += part["text"]
        streamed += part["logprobs"]["text_offset"]
        assert len(set(map(len, part["logprobs"].values()))) == 1
        assert max(streamed, default=0) <= len(text)
    assert (text, streamed) == (choice["text"], choice["logprobs"]["text_offset"])
    return text, streamed


@pytest.mark.parametrize(
    "script, fields, text, wanted",
    [
        ("Q猫X", {}, "Q猫X", [0, 1, 1, 1, 2, 3]),
        ("Q猫X", {"return_tokens_as_token_ids": True}, "Q猫X", [0, 1, 1, 1, 2, 3]),
        ("Q猫", {"max_tokens": 3}, "Q\ufffd", [0, 1, 1]),
        ("Q<|im_start|>X", {}, "QX", [0, 1, 1, 2]),
        ("Q<|im_start|>X", {"skip_special_tokens": False}, "Q<|im_start|>X", [0, 1, 13, 14]),
        ("QXZ#@", {"stop": "XZ#"}, "Q", [0, 1, 1, 1]),
        ("QXZ#@", {"stop": "XZ#!"}, "QXZ#@", [0, 1, 2, 3, 4, 5]),
        ("X", {"echo": True, "prompt": "猫Q"}, "猫QX", [0, 0, 0, 1, 2, 3]),
        (
            "X",
            {"echo": True, "prompt": "猫Q", "truncate_prompt_tokens": 2},
            "\ufffdQX",
            [0, 1, 2, 3],
        ),
        ("X", {"echo": True, "prompt": [1]}, "<|im_start|>X", [0, 12, 13]),
    ],
)
def test_offsets_point_into_the_text(qwen, script, fields, text, wanted):
    qwen.dictate(script)
    assert offsets(qwen, **fields) == (text, wanted)


def test_a_long_reply_is_written_as_its_short_start_is(server):
    """Past a few hundred entries its arrays are lazy, which must change nothing."""
    fields = SAMPLED | {"return_token_ids": True, "prompt_logprobs": 1, "logprobs": 5, "echo": True}
    short, long = (server.choice(**fields | {"max_tokens": count}) for count in (3, 200))
    assert short["prompt_logprobs"] == long["prompt_logprobs"] and len(long["token_ids"]) == 200
    for name, values in short["logprobs"].items():
        assert long["logprobs"][name][: len(values)] == values
        assert len(long["logprobs"][name]) == len(values) + 197
    chat = SAMPLED | {
        "messages": [{"role": "user", "content": "Hi"}],
        "logprobs": True,
        "top_logprobs": 5,
    }
    short, long = (
        server.ok("/v1/chat/completions", **chat | {"max_tokens": count})["choices"][0]["logprobs"]
        for count in (3, 200)
    )
    assert (long["content"][:3], len(long["content"])) == (short["content"], 200)


def test_continuous_usage_counts_each_prompt_and_token_once(server):
    fields = SAMPLED | {"prompt": [token_ids(40, seed=7), token_ids(20, seed=8)], "n": 2}
    server.complete(**fields)
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = server.stream(**fields, return_token_ids=True, stream_options=options)
    counts = accumulate(len(chunk["choices"][0]["token_ids"]) for chunk in chunks)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(counts)
    assert (last["usage"]["total_tokens"], last["usage"]["prompt_tokens_details"]) == (
        180,
        {"cached_tokens": 48},
    )
