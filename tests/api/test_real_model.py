"""The main job, on real weights, through the official client."""

import openai
import pytest
import torch
import transformers

from tests.support.tiny import REAL_MODEL, STORY, reference_scores

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
REQUEST = {"model": REAL_MODEL, "messages": QUESTION, "temperature": 0}


@pytest.fixture(scope="module")
def client(real_server):
    return openai.OpenAI(base_url=real_server.url + "/v1", api_key="none")


def test_chat_says_what_transformers_says(client):
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    prompt_length = inputs["input_ids"].shape[1]
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=30)[0, prompt_length:]
    reply = client.chat.completions.create(**REQUEST)
    (choice,) = reply.choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    assert choice.message.content == tokenizer.decode(ids, skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt_length, len(ids))


def test_a_streamed_chat_equals_the_whole_one(client):
    request = REQUEST | {"temperature": 1, "seed": 1, "n": 2, "max_completion_tokens": 12}
    request |= {"logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert ours.logprobs.model_dump() == theirs.logprobs.model_dump()
        assert all(len(entry.top_logprobs) == 3 for entry in ours.logprobs.content)
        spelled = b"".join(bytes(entry.bytes) for entry in ours.logprobs.content)
        assert spelled.decode().removesuffix("<|im_end|>") == ours.message.content


def test_scores_match_transformers(real_server):
    ids = real_server.ok("/tokenize", prompt=STORY * 9)["tokens"]
    choice = real_server.choice(prompt=ids, echo=True, logprobs=0, max_tokens=0)
    pairs = zip(
        choice["logprobs"]["token_logprobs"][1:], reference_scores(REAL_MODEL, ids), strict=True
    )
    gaps = [abs(ours - theirs) for ours, theirs in pairs]
    assert sum(gaps) / len(gaps) < 0.005 and max(gaps) < 0.1


def test_load_changes_no_bit(real_server):
    common = {"max_tokens": 16, "logprobs": 1, "temperature": 0.9, "top_p": 0.9}
    requests = [common | {"prompt": STORY * n + "Then", "seed": n} for n in range(6)]
    together = real_server.choices_at_once(requests)
    assert together == [real_server.choice(**request, cache_salt="cold") for request in requests]


def test_text_that_makes_no_token_is_refused(real_server):
    assert real_server.try_complete(prompt="\x04").json()["error"]["param"] == "prompt"
