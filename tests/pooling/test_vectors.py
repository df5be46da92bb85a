"""Each kind of pooling model, through `LLM`, against the library that saved it."""

import os
import shutil
import signal

import numpy as np
import psutil
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from stanchion import LLM, PoolingParams
from stanchion.checkpoint.identity import identify
from stanchion.core.work import make_step
from stanchion.engine.inputs import Inputs
from stanchion.engine.plan import LaunchPlan
from stanchion.types.config import EngineConfig
from stanchion.types.pooling import Pair
from stanchion.types.request import Request
from stanchion.types.step import GREEDY
from stanchion.types.worker import Grid
from tests.support.offline import Offline
from tests.support.pooling import TEXTS, make_backbone, make_embedder
from tests.support.tiny import STORY, edit_json, edit_tensors

CLASSIFIER = "AutoModelForSequenceClassification"
WORDS = [text for text in TEXTS if text]  # a decoder has no token for an empty one
PAIR_TEMPLATE = (
    "Q: {{ (messages | selectattr('role', 'eq', 'query') | first).content }} "
    "D: {{ (messages | selectattr('role', 'eq', 'document') | first).content }}<|im_end|>So"
)


def start(folder, **flags):
    return LLM(
        folder, **{"threads": 1, "dtype": "float32", "kv_cache_memory_bytes": 1 << 23} | flags
    )


def embed(llm, texts, **options):
    return [output.outputs.embedding for output in llm.embed(texts, use_tqdm=False, **options)]


def score(llm, *sides, **options):
    return [output.outputs.score for output in llm.score(*sides, use_tqdm=False, **options)]


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("bert", ("cls", "mean"), {"dense": [(20, {"bias": False}), (9, {})], "normalise": False}),
        ("bert", "lasttoken", {"do_lower_case": True}),
        ("roberta", "cls", {}),
        ("qwen3", "mean", {"head_dim": 16}),
        ("qwen2", "mean", {"is_causal": False}),
    ],
)
def test_embeddings_match_sentence_transformers(tmp_path, kind, mode, options):
    folder = make_embedder(tmp_path, kind, mode, **options)
    texts = [*(TEXTS if "bert" in kind else WORDS), STORY * 9]
    with start(folder) as llm:
        got = embed(llm, texts, truncate_prompt_tokens=-1)
    assert_close(got, SentenceTransformer(str(folder)).encode(texts, batch_size=1))


def test_a_decoder_keeps_its_chunks_and_its_prefix_cache(tiny):
    texts = [STORY * 2 + "It rained.", STORY * 2 + "It snowed."]
    with start(tiny, runner="pooling", max_num_batched_tokens=24) as llm:
        outputs = [llm.embed(text, use_tqdm=False)[0] for text in (*texts, texts[0])]
    assert outputs[1].num_cached_tokens > 24 and outputs[2].outputs == outputs[0].outputs
    model = transformers.AutoModel.from_pretrained(tiny, dtype=torch.float32)
    for output in outputs:
        state = model(torch.tensor([output.prompt_token_ids])).last_hidden_state[0, -1].detach()
        assert_close(output.outputs.embedding, state / state.norm())


@pytest.mark.parametrize("kind", ["xlm-roberta", "llama"])
def test_classes_match_transformers(tmp_path, kind):
    folder = make_backbone(tmp_path, kind, CLASSIFIER, num_labels=3)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    with start(folder) as llm:
        outputs = llm.classify(WORDS, use_tqdm=False)
        with pytest.raises(ValueError, match="a score needs one label"):
            score(llm, "a", "b")
    for output in outputs:
        logits = model(torch.tensor([output.prompt_token_ids])).logits[0].detach()
        assert_close(output.outputs.probs, logits.softmax(-1))


def test_pairs_are_typed_and_truncated_as_by_a_cross_encoder(reranker):
    pairs = [(query, text) for query in ("Who left?", STORY, STORY + "a b") for text in TEXTS]
    with start(reranker) as llm:
        got = score(llm, *zip(*pairs, strict=True), truncate_prompt_tokens=60)
    assert_close(got, CrossEncoder(str(reranker), max_length=60).predict(pairs))


def test_a_language_model_scores_a_pair_by_its_answer(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "config.json", classifier_from_token=["n", "y"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    with start(folder, convert="classify", chat_template=PAIR_TEMPLATE) as llm:
        short, cut = llm.score("Who?", ["A girl", STORY], truncate_prompt_tokens=30, use_tqdm=False)
    assert tokenizer.decode(short.prompt_token_ids) == "Q: Who? D: A girl<|im_end|>So"
    assert len(cut.prompt_token_ids) == 30
    assert tokenizer.decode(cut.prompt_token_ids).endswith("<|im_end|>So")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = model(torch.tensor([short.prompt_token_ids])).logits[0, -1].detach()
    no, yes = logits[tokenizer.convert_tokens_to_ids(["n", "y"])]
    assert_close(short.outputs.score, (yes - no).sigmoid())


def test_bits_survive_any_batch_and_a_killed_worker(embedder):
    others = set(psutil.Process().children())
    with start(embedder, dtype="auto", max_num_batched_tokens=50, max_num_seqs=7) as llm:
        alone = [embed(llm, text)[0] for text in TEXTS]
        (worker,) = set(psutil.Process().children()) - others

        class Killer:
            """As a progress bar, it hears of the first result while the others are in flight."""

            def __init__(self, **options): ...
            def __exit__(self, *exception): ...
            def __enter__(self):
                return self

            def update(self):
                if worker.is_running():
                    os.kill(worker.pid, signal.SIGKILL)

        outputs = llm.embed(TEXTS * 20, use_tqdm=Killer)
        assert worker not in psutil.Process().children()
    assert [output.outputs.embedding for output in outputs] == alone * 20


def test_a_vector_that_is_not_finite_fails_alone(embedder, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "model")
    edit_tensors(folder, lambda t: t["embeddings.word_embeddings.weight"][9].fill_(float("nan")))
    with start(folder) as llm:
        before, poisoned, after = llm.embed([[7, 8], [7, 9], [7, 8]], use_tqdm=False)
    assert "not finite" in poisoned.error and poisoned.outputs.embedding == []
    assert before.error is None and before.outputs == after.outputs


def emitted(folder, inputs, **settings):
    plan = LaunchPlan(EngineConfig(model=str(folder)))
    tokenizer, engine = plan.text.tokenizer, Offline(folder, **settings)
    engine.spoil_cache()
    prompts = Inputs(plan.model, tokenizer, plan.text.template, plan.length).prompts(
        inputs, PoolingParams(), "input", True, lambda text, _: tokenizer.encode(text, False)
    )
    for tokens, joined, coordinates in prompts:
        engine.scheduler.add(Request(tokens, GREEDY, 0, joined=joined, coordinates=coordinates))
    return [drawn.vector for drawn in engine.runner.execute(make_step(engine.scheduler.schedule()))]


@pytest.mark.parametrize("grid", [Grid(2, 2), Grid(5, 1), Grid(1, 5)])
def test_a_split_changes_no_bit(embedder, reranker, grid):
    for folder, inputs in (embedder, TEXTS), (reranker, [Pair("Who?", text) for text in TEXTS]):
        whole = emitted(folder, inputs)
        assert len(set(whole)) == len(TEXTS)
        assert emitted(folder, inputs, grid=grid, threads=1, page_size=5) == whole


def test_what_surrounds_the_model_is_part_of_its_identity(embedder, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "model")
    digests = [identify(folder).digest]
    assert digests == [identify(embedder).digest]
    edit_json(folder / "1_Pooling/config.json", pooling_mode="cls")
    digests.append(identify(folder).digest)
    edit_tensors(folder / "2_Dense", lambda tensors: tensors["linear.bias"].add_(1))
    assert len({*digests, identify(folder).digest}) == 3
