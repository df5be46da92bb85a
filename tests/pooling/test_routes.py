import base64
import json
import subprocess

import numpy as np
import pytest
from peft import LoraConfig
from sentence_transformers import SentenceTransformer

from tests.support.pooling import TEXTS
from tests.support.server import STANCHION, serve
from tests.support.tiny import STORY

SMALL = "--threads", "1", "--kv-cache-memory-bytes", "8M", "--served-model-name", "m"
CLS, SEP = 2, 3


@pytest.fixture(scope="module")
def embedding(embedder):
    template = "--chat-template", "{{ messages[0].content }}{{ ' So' if add_generation_prompt }}"
    with serve(embedder, *SMALL, *template, "--request-memory-bytes", "16M") as running:
        yield running


@pytest.fixture(scope="module")
def reranking(reranker):
    with serve(reranker, *SMALL) as running:
        yield running


def embed(server, given, **fields):
    return [
        item["embedding"] for item in server.ok("/v1/embeddings", input=given, **fields)["data"]
    ]


def refusal(server, path, **body):
    reply = server.post(path, **body)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


def test_every_form_of_input_and_output_agrees(embedding):
    vectors = embed(embedding, TEXTS)
    ids = [embedding.ok("/tokenize", prompt=text)["tokens"] for text in TEXTS]
    assert embed(embedding, ids) == vectors and embed(embedding, ids[2]) == vectors[2:3]
    chat = {"messages": [{"role": "user", "content": STORY}], "add_special_tokens": True}
    assert embed(embedding, None, **chat) == vectors[-1:]
    reply = embedding.openai().embeddings.create(model="m", input=TEXTS)
    assert [item.embedding for item in reply.data] == vectors
    assert reply.usage.prompt_tokens == sum(map(len, ids))
    (half,) = embed(
        embedding, "A", encoding_format="base64", embed_dtype="float16", endianness="big"
    )
    assert base64.b64decode(half) == np.array(vectors[0], ">f2").tobytes()


def test_fewer_dimensions_are_normalised_again(embedding):
    (raw,) = np.array(embed(embedding, STORY, use_activation=False))
    assert abs(np.linalg.norm(raw) - 1) > 0.1
    wanted = raw[:7] / np.linalg.norm(raw[:7])
    np.testing.assert_allclose(embed(embedding, STORY, dimensions=7)[0], wanted, atol=1e-7)


def test_truncation_keeps_the_special_tokens(embedding):
    ids = embedding.ok("/tokenize", prompt=STORY * 40)["tokens"]
    for side, kept in ("right", ids[1:9]), ("left", ids[-9:-1]):
        cut = {"truncate_prompt_tokens": 10, "truncation_side": side}
        wanted = embed(embedding, [CLS, *kept, SEP])
        assert embed(embedding, STORY * 40, **cut) == embed(embedding, ids, **cut) == wanted


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "either input or messages"),
        ({"input": []}, "input is empty"),
        ({"input": [[]]}, "at least one token"),
        ({"input": ["a", None]}, "input[1] is null"),
        ({"input": "\ud800"}, "lone surrogate"),
        ({"input": [333]}, "in the vocabulary"),
        ({"input": ["a", STORY * 9]}, "is 200 tokens, but input[1] has"),
        ({"input": ["a"] * 2049}, "the limit is 2048"),
        ({"input": ["a"] * 2048}, "--request-memory-bytes"),
        ({"input": "a", "dimensions": 41}, "dimensions must be at most 40"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "at least 3"),
        ({"input": "a", "encoding_format": "bytes"}, "encoding_format"),
    ],
)
def test_bad_input_is_refused_by_name(embedding, body, message):
    assert message in refusal(embedding, "/v1/embeddings", **body)


def test_a_text_of_few_tokens_is_not_tokenised_without_end(reranking):
    assert "but few tokens" in refusal(reranking, "/classify", input=" " * 2_000_001)
    long, short = (
        reranking.ok("/classify", input="A " * count, truncate_prompt_tokens=-1)["data"]
        for count in (1_000_001, 500)
    )
    assert long == short


def test_a_model_names_the_routes_that_it_serves(embedding, reranking, server):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    for path in "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages":
        assert "use /v1/embeddings" in refusal(embedding, path, prompt="a", input="a", **chat)
    assert "use /v1/embeddings" in refusal(embedding, "/classify", input="a")
    assert "use /classify" in refusal(reranking, "/v1/embeddings", input="a")
    for path in "/v1/embeddings", "/rerank", "/score", "/classify":
        body = {"input": "a", "query": "a", "queries": "a", "documents": ["b"]}
        assert "--runner pooling" in refusal(server, path, **body)


def test_an_embedder_scores_by_cosine(embedding):
    query, *documents = np.array(embed(embedding, ["Who?", *TEXTS]))
    data = embedding.ok("/score", text_1="Who?", text_2=TEXTS)["data"]
    np.testing.assert_allclose([item["score"] for item in data], documents @ query, atol=1e-6)


@pytest.mark.parametrize(
    ("path", "body", "message", "param"),
    [
        ("/score", {"text_1": STORY * 9, "text_2": ["a", "b"]}, "but text_1 has", "text_1"),
        ("/score", {"queries": ["a", STORY * 9], "items": ["a", "b"]}, "queries[1] has", "queries"),
        ("/score", {"queries": "a", "items": ["a", STORY * 9]}, "but items[1] has", "items"),
        ("/score", {"queries": "a", "items": ["a", None]}, "items[1] must be", "items[1]"),
        ("/rerank", {"query": STORY * 9, "documents": ["a"]}, "but query has", "query"),
    ],
)
def test_a_score_blames_the_text_that_is_at_fault(embedding, path, body, message, param):
    error = embedding.post(path, **body).json()["error"]
    assert message in error["message"] and error["param"] == param


def test_a_pair_that_is_too_long_is_blamed_as_a_pair(reranking):
    error = reranking.post("/score", text_1=STORY * 9, text_2=["a", "b"]).json()["error"]
    assert "but the pair of text_1 and text_2[0] has" in error["message"]
    assert error["param"] == "text_2"


def test_reranking_sorts_the_scores(reranking):
    data = reranking.ok("/v1/score", queries=["Who?"] * len(TEXTS), documents=TEXTS)["data"]
    best = sorted(((item["score"], item["index"]) for item in data), reverse=True)[:3]
    wanted = [{"index": i, "relevance_score": s, "document": {"text": TEXTS[i]}} for s, i in best]
    wrapped = [{"text": text} for text in TEXTS]
    for path, documents in ("/rerank", TEXTS), ("/v1/rerank", wrapped), ("/v2/rerank", TEXTS):
        assert reranking.ok(path, query="Who?", documents=documents, top_n=3)["results"] == wanted
    assert "one query or as many" in refusal(reranking, "/score", queries=["a", "b"], items=TEXTS)
    assert "top_n" in refusal(reranking, "/rerank", query="a", documents=TEXTS, top_n=-1)


def test_each_side_may_have_its_own_limit(reranking):
    limits = {"max_tokens_per_query": 3, "max_tokens_per_doc": 8}
    cut = reranking.ok("/score", queries="Who left", documents=[STORY * 99, "A"], **limits)
    assert (
        cut["data"] == reranking.ok("/score", queries="Who", documents=["The ferry", "A"])["data"]
    )


def test_a_limit_holds_after_a_start_that_has_few_tokens(reranking):
    documents = [" " * 5000 + STORY, "The ferry"]
    padded, short = reranking.ok("/score", queries="Who", items=documents, max_tokens_per_doc=8)[
        "data"
    ]
    assert padded["score"] == short["score"]


def test_a_class_has_its_label_and_its_activation(reranking):
    (logit,) = reranking.ok("/classify", input="A", use_activation=False)["data"][0]["probs"]
    (item,) = reranking.ok("/classify", input="A")["data"]
    probs = [pytest.approx(1 / (1 + np.exp(-logit)))]
    assert item == {"index": 0, "label": "LABEL_0", "probs": probs, "num_classes": 1}


def test_an_adapter_is_chosen_by_name(embedder, tmp_path):
    tuned = SentenceTransformer(str(embedder))
    base = tuned.encode(TEXTS)
    tuned.add_adapter(LoraConfig(r=3, target_modules=["query", "dense"], init_lora_weights=False))
    tuned.save(str(tmp_path), create_model_card=False)
    with serve(embedder, *SMALL, "--dtype", "float32", "--lora-modules", f"a={tmp_path}") as server:
        np.testing.assert_allclose(embed(server, TEXTS, model="a"), tuned.encode(TEXTS), atol=1e-4)
        np.testing.assert_allclose(embed(server, TEXTS), base, atol=1e-4)
    assert np.abs(tuned.encode(TEXTS) - base).max() > 0.01


def test_a_batch_file_gives_what_the_server_does(embedding, embedder, tmp_path):
    requests = {
        "/v1/embeddings": {"input": TEXTS},
        "/v1/score": {"text_1": "Who?", "text_2": TEXTS},
        "/v1/rerank": {"query": "Who?", "documents": TEXTS},
        "/v1/completions": {"prompt": "Who?"},
    }
    lines = (json.dumps({"custom_id": u, "url": u, "body": body}) for u, body in requests.items())
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(lines))
    files = "-i", source, "-o", target
    subprocess.run([*STANCHION, "run-batch", *files, "--model", embedder, *SMALL], check=True)
    rows = [json.loads(row)["response"] for row in target.read_text().splitlines()]
    assert [row["status_code"] for row in rows] == [200, 200, 200, 400]
    for row, (path, body) in zip(rows[:3], requests.items(), strict=False):
        key = "results" if "query" in body else "data"
        assert row["body"][key] == embedding.ok(path, **body)[key]
