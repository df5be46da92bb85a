import shutil

import stanchion
from tests.support.server import serve
from tests.support.tiny import STORY, edit_json, token_ids

TALK = [{"role": "user", "content": "Hi"}]


def test_models_and_version(server, tiny):
    cards = server.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["root"], card["max_model_len"]) for card in cards] == [
        (name, str(tiny), 1024) for name in ("tiny", "alias")
    ]
    assert server.http.get("/v1/models/alias").json() == cards[1]
    assert server.http.get("/version").json() == {"version": stanchion.__version__}


def test_unknown_models_and_routes_get_errors_in_openais_shape(server):
    replies = [server.try_complete(model="x"), *map(server.http.get, ("/v1/models/x", "/x"))]
    assert [reply.json()["error"]["code"] for reply in replies] == [404] * 3
    assert server.http.get("/v1/completions").json()["error"]["code"] == 405


def test_tokenize_and_detokenize(server):
    reply = server.ok("/tokenize", prompt=STORY, return_token_strs=True)
    assert reply["count"] == len(reply["tokens"]) == len(reply["token_strs"])
    assert server.ok("/detokenize", tokens=reply["tokens"]) == {"prompt": STORY}
    chat = server.ok("/v1/chat/completions", messages=TALK, max_tokens=1, return_token_ids=True)
    assert server.ok("/tokenize", messages=TALK)["tokens"] == chat["prompt_token_ids"]


def test_metrics_count_what_happened(server):
    wanted = {
        "vllm:prompt_tokens_total": 100,
        "vllm:generation_tokens_total": 16,
        "vllm:request_success_total": 2,
        "vllm:prefix_cache_queries_total": 100,
        "vllm:prefix_cache_hits_total": 48,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 14,
        "vllm:request_queue_time_seconds_count": 2,
        "vllm:request_generation_tokens_sum": 16,
        "stanchion:computed_tokens_total": 57 + 9,
    }
    before = {name: server.metric(name) for name in wanted}
    for _ in range(2):
        server.complete(prompt=token_ids(50, seed=123), ignore_eos=True)
    assert {name: server.metric(name) - before[name] for name in wanted} == wanted
    text = server.http.get("/metrics").text
    assert 'stanchion:engine_info{backend="native",engine="0",model_name="tiny"} 1.0' in text
    assert 'stanchion:weight_bytes{engine="0",model_name="tiny",rank="0"}' in text


def test_short_steps_run_ahead_and_give_the_tokens_of_requests_for_one_each(server):
    fields = {"repetition_penalty": 1.3, "temperature": 1, "seed": 5, "return_token_ids": True}
    fields |= {"ignore_eos": True}
    prompt, before = token_ids(9), server.metric("stanchion:rows_run_ahead_total")
    tokens = list(prompt)
    for _ in range(8):
        tokens += server.choice(prompt=tokens, max_tokens=1, **fields)["token_ids"]
    assert server.metric("stanchion:rows_run_ahead_total") == before
    assert prompt + server.choice(prompt=prompt, **fields)["token_ids"] == tokens
    assert server.metric("stanchion:rows_run_ahead_total") == before + 7


def test_the_models_generation_config_fills_in_what_a_request_leaves_out(server, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "generation_config.json", top_k=1, max_new_tokens=5)
    greedy = server.choice()["text"]
    with serve(folder) as configured:
        assert configured.choice(temperature=1)["text"] == greedy
        assert configured.choice(temperature=1, top_k=0, seed=1)["text"] != greedy
        chat = configured.ok("/v1/chat/completions", messages=TALK, ignore_eos=True)
        assert chat["usage"]["completion_tokens"] == 5
    with serve(folder, "--generation-config", "vllm") as neutral:
        assert neutral.choice(temperature=1, seed=1)["text"] != greedy


def test_the_api_key_guards_all_but_the_probes_and_logs_hold_no_prompt(tiny):
    with serve(tiny, env={"VLLM_API_KEY": "secret"}) as server:
        assert {server.status(path) for path in ("/health", "/ready", "/metrics")} == {200}
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xff"}):
            for path in ("/v1/completions", "/v1/models", "/tokenize", "/version", "/health/x"):
                assert server.http.post(path, json={}, headers=headers).status_code == 401
        server.http.headers["Authorization"] = "Bearer secret"
        assert server.try_complete(prompt="confidential").status_code == 200
        assert server.try_complete(prompt="confidential", top_p=9).status_code == 400
        assert "confidential" not in server.log() and "secret" not in server.log()
