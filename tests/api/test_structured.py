import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import faulty
from tests.support.agents import DEAD_END
from tests.support.server import NGRAM, eventually, serve
from tests.support.tiny import EOS, token_ids

SCHEMA = {
    "type": "object",
    "properties": {"sky": {"$ref": "#/$defs/sky"}, "wet": {"type": "boolean"}},
    "required": ["sky", "wet"],
    "additionalProperties": False,
    "$defs": {"sky": {"enum": ["grey", "blue"]}},
}
FITS_SCHEMA = r'\{\s*"sky"\s*:\s*"(grey|blue)"\s*,\s*"wet"\s*:\s*(true|false)\s*\}'
SHAPES = {
    "json": (SCHEMA, FITS_SCHEMA),
    "regex": (r"[0-9]{3}/é", r"[0-9]{3}/é"),
    "choice": (["yes", 'a "b"'], 'yes|a "b"'),
    "grammar": ('root ::= "(" root ")" | "x"', r"\(*x\)*"),
}
SAMPLED = {"temperature": 1, "max_tokens": 400}


@pytest.mark.parametrize("kind", SHAPES)
def test_each_kind_of_shape_holds_under_both_names(server, kind):
    value, pattern = SHAPES[kind]
    new, old = (
        server.complete(**SAMPLED, n=4, seed=1, **fields)["choices"]
        for fields in ({"structured_outputs": {kind: value}}, {f"guided_{kind}": value})
    )
    assert new == old
    assert all(re.fullmatch(pattern, c["text"]) and c["finish_reason"] == "stop" for c in new)


def test_a_grammar_may_be_in_lark(server):
    assert server.choice(guided_grammar='?start: "a" B\nB: /b/')["text"] == "ab"


def test_json_cannot_run_on_in_whitespace(server):
    blanks = {server.ok("/tokenize", prompt=char)["tokens"][0]: 100 for char in " \n\t\r"}
    format_ = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    choice = server.choice(max_tokens=400, logit_bias=blanks, response_format=format_)
    assert re.fullmatch(FITS_SCHEMA, choice["text"]) and re.search(r"\s", choice["text"])


def test_the_server_or_a_request_can_rule_out_other_keys_and_whitespace(server, tiny):
    tokens = [server.ok("/tokenize", prompt=char)["tokens"][0] for char in ",\n"]
    eager = {"max_tokens": 60, "logit_bias": dict.fromkeys(tokens, 100)}
    schema = {key: value for key, value in SCHEMA.items() if key != "additionalProperties"}
    switches = {"disable_additional_properties": True, "disable_any_whitespace": True}

    def text(server, **asked):
        return server.choice(**eager, structured_outputs={"json": schema} | asked)["text"]

    assert re.search(r"(true|false)\s*,", text(server))
    closed = text(server, disable_additional_properties=True)
    assert re.fullmatch(FITS_SCHEMA, closed) and "\n" in closed
    narrowest = text(server, **switches)
    assert narrowest == json.dumps(json.loads(narrowest)) and re.fullmatch(FITS_SCHEMA, narrowest)
    config = json.dumps(switches | {"backend": "guidance"})
    with serve(tiny, "--structured-outputs-config", config) as narrow:
        assert text(narrow, disable_any_whitespace=False) == narrowest
        tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
        call = {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool]}
        call |= eager | {"tool_choice": tool, "max_tokens": 200}
        (choice,) = narrow.ok("/v1/chat/completions", **call)["choices"]
        assert re.fullmatch(
            FITS_SCHEMA, choice["message"]["tool_calls"][0]["function"]["arguments"]
        )


def test_ignore_eos_puts_the_end_off_until_the_grammar_has_no_more(server):
    request = {"guided_regex": "x{1,5}", "logit_bias": {EOS: 100}}
    assert server.choice(**request)["text"] == "x"
    assert server.choice(**request, ignore_eos=True)["text"] == "xxxxx"


def chain(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    "field, value, cause",
    [
        ("guided_regex", "[a-", "not valid"),
        ("guided_regex", "a" * 300_000, "larger than"),
        ("guided_grammar", "root ::= missing", "not valid"),
        ("guided_json", {"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        ("guided_json", {"$ref": "https://schemas.invalid/a"}, "not valid"),
        ("guided_json", {"const": "\ud83d"}, "not valid JSON"),
        ("guided_json", chain(6000), "too complex"),  # overflows the compiler's stack
        ("structured_outputs", {"regex": "a", "choice": ["a"]}, "exactly one"),
        ("structured_outputs", {"structural_tag": "{}"}, "structural_tag is not supported"),
        ("structured_outputs", {"regex": "a", "disable_any_whitespace": "no"}, "true or false"),
        ("response_format", {"type": "json_schema"}, "holds a schema"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_grammar_is_refused_by_name(server, field, value, cause):
    error = server.try_complete(stream=True, **{field: value}).json()["error"]
    assert (error["code"], error["param"]) == (400, field) and cause in error["message"]


def test_a_grammar_that_outgrows_a_step_ends_its_own_request(server):
    (y,) = server.ok("/tokenize", prompt="y")["tokens"]
    error = server.try_complete(guided_grammar=DEAD_END, logit_bias={y: 100}).json()["error"]
    assert error["code"] == 400 and "guided_grammar could not be followed" in error["message"]
    assert server.choice(guided_grammar=DEAD_END, logit_bias={y: -100})["text"] == "x"


def test_grammars_that_never_compile_hold_up_nobody(server):
    known = {"guided_choice": ["known"]}
    server.choice(**known)
    workers = len(server.workers())
    with ThreadPoolExecutor(2) as pool:
        slow = [pool.submit(server.try_complete, guided_regex="a?" * 100_000) for _ in range(2)]
        trials = eventually(lambda: len(found := server.workers()) == workers + 2 and found)
        trials = [
            process for process in trials if "stanchion.text.grammar.trial" in process.cmdline()
        ]
        for trial in trials:
            trial.suspend()
        assert server.choice(**known)["text"] == "known" and server.choice()["text"]
        for trial in trials:
            trial.resume()
        assert all("too complex" in reply.result().text for reply in slow)


def test_a_grammar_holds_through_drafts_preemption_and_a_lost_worker(server, tiny, tmp_path):
    shape = {"type": "array", "items": {"enum": [1, 22]}, "minItems": 40, "maxItems": 40}
    requests = [
        SAMPLED | {"seed": n, "prompt": token_ids(20, n), "logprobs": 0, "guided_json": shape}
        for n in range(4)
    ]
    alone = [server.choice(**request) for request in requests]
    assert all(len(json.loads(choice["text"])) == 40 for choice in alone)
    (tmp_path / "slow").touch()
    flags = (*NGRAM, "--max-model-len", 420, "--num-gpu-blocks-override", 27)
    with (
        serve(tiny, *flags, command=faulty.SERVE, env={"FAULT_CUES": str(tmp_path)}) as tight,
        ThreadPoolExecutor(1) as pool,
    ):
        (worker,) = tight.workers()
        together = pool.submit(tight.choices_at_once, requests)
        eventually(lambda: tight.metric("vllm:generation_tokens_total") > 40)
        worker.kill()
        assert together.result() == alone
        drafted = tight.metric("vllm:spec_decode_num_draft_tokens_total")
        assert 0 < tight.metric("vllm:spec_decode_num_accepted_tokens_total") < drafted
        assert tight.metric("vllm:num_preemptions_total") > 0
        assert tight.metric("stanchion:worker_restarts_total") == 1
