"""A wrong draft changes no reply, so the guesses themselves are checked."""

import shutil
from dataclasses import astuple, replace

import pytest
import torch

from stanchion.engine.plan import LaunchPlan
from stanchion.types.config import EngineConfig
from stanchion.types.request import Request
from stanchion.types.step import GREEDY, Sampler
from stanchion.types.worker import Grid
from tests.support.offline import Offline
from tests.support.tiny import VOCAB_SIZE, edit_json, edit_tensors, make_checkpoint, token_ids

MTP = ["deepseek-v3", "glm4-moe", "glm5", "qwen3.5", "qwen3.5-moe"]
ITSELF = {"method": "draft_model"}
NOISY = Sampler(seed=7, temperature=1.3, top_p=0.9, repetition_penalty=1.3, frequency_penalty=0.4)


def record_guesses(engine, truth):
    """Each step's guesses, by the length that they follow.

    The scheduler gets others, which are right up to a place that varies.
    """
    execute, seen = engine.runner.execute, {}

    def swap(draw, drawn):
        if not drawn.guesses:
            return drawn
        seen[length := draw.position + 1] = list(drawn.guesses)
        right = truth[length:][: len(seen) % 4]
        return drawn._replace(guesses=[*right, 0, 0, 0][: len(drawn.guesses)])

    engine.runner.execute = lambda step: list(map(swap, step.draws, execute(step)))
    return seen


def check_head(engine, reference, folder):
    request = Request(token_ids(75), GREEDY, max_tokens=24)
    (alone,) = Offline(folder, "float32", threads=1).run([request])
    truth = request.prompt + [drawn.token for drawn in alone]
    seen = record_guesses(engine, truth)
    assert engine.run([request]) == [alone]
    assert engine.stats.accepted_tokens and sum(map(len, seen.values())) > 15
    assert seen == {n: reference.guesses(truth[:n], len(own)) for n, own in seen.items()}
    first = dict(seen)
    seen.clear()
    engine.run([request])
    assert engine.stats.prefix_hits and seen == first


@pytest.mark.parametrize("name", [*MTP, "eagle3", "speculator"])
def test_a_head_guesses_what_the_reference_does(head, drafting, name):
    reference, folder, config = head(name)
    engine = drafting(folder, config, dtype="float32", step_tokens=29)
    engine.runner._backend.max_rows = 13  # so that spans are cut, among their drafts too
    check_head(engine, reference, folder)


@pytest.mark.parametrize("name, ranks", [("eagle3", 1), ("deepseek-v3", 2), ("qwen3.5", 2)])
def test_a_head_guesses_the_same_when_the_target_is_split(head, drafting, name, ranks):
    reference, folder, config = head(name)
    config = config | {"draft_tensor_parallel_size": ranks}
    check_head(drafting(folder, config, dtype="float32", grid=Grid(2, 2)), reference, folder)


def check_confidence(engine, reference):
    """It decides whether a head guesses on, so the tokens that the head lacks must take none."""
    backend, guessed = engine.runner._proposer._backend, []

    def draw(rows, draws, sound=backend.draw):
        guessed.extend(drawn := list(sound(rows, draws)))
        return drawn

    backend.draw, prompt = draw, token_ids(9)
    seen = record_guesses(engine, [])
    (reply,) = engine.run([Request(prompt, GREEDY, max_tokens=5)])
    known = [*prompt, *(drawn.token for drawn in reply)][: min(seen)]
    assert reference.guesses(known, 1) == [guessed[0].token]
    assert guessed[0].logprob == pytest.approx(reference.last_logprob, abs=1e-3)


def test_a_head_with_a_small_vocabulary_is_as_sure_as_the_reference(head, drafting):
    reference, folder, config = head("eagle3")
    check_confidence(drafting(folder, config, dtype="float32"), reference)


def noisy_requests():
    prompts = [token_ids(70)[:shared] + token_ids(3, shared) for shared in (5, 40, 40, 70)]
    samplers = (replace(NOISY, choice=i, prompt_length=len(p)) for i, p in enumerate(prompts))
    return [Request(p, sampler, 50) for p, sampler in zip(prompts, samplers, strict=True)]


def assert_never_wrong(stats):
    assert stats.accepted_tokens == stats.draft_tokens > 30


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5", "mistral"])
def test_a_model_that_drafts_for_itself_is_never_wrong(family, drafting, name):
    """So it has the target's noise, penalties and context, through hits and preemptions."""
    folder, _ = family(name)
    engine = drafting(folder, ITSELF | {"model": str(folder)}, step_tokens=29, tokens=208)
    assert engine.run(noisy_requests()) == Offline(folder, threads=1).run(noisy_requests())
    assert_never_wrong(engine.stats)
    assert engine.stats.prefix_hits and (engine.stats.preemptions or name == "mistral")


def padded_copy(folder, to, rows):
    """Its tables end in copies of their last row, as its draft's will."""

    def pad(tensors):
        for name, table in tensors.items():
            if len(table) == VOCAB_SIZE:
                tensors[name] = torch.cat([table, table[-1:].expand(rows, -1)])

    shutil.copytree(folder, to)
    edit_tensors(to, pad)
    edit_json(to / "config.json", vocab_size=VOCAB_SIZE + rows)
    return to


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("padded", ["target", "draft"])
def test_a_draft_that_differs_only_in_padding_is_never_wrong(
    drafting, tmp_path, padded, ranks, is_tied
):
    """Qwen2.5-0.5B has 128 rows fewer than Qwen2.5-7B."""
    short = make_checkpoint(tmp_path / "short", tie_word_embeddings=is_tied)
    long = padded_copy(short, tmp_path / "long", 400)
    target, draft = (long, short) if padded == "target" else (short, long)
    config = {"model": str(draft), "draft_tensor_parallel_size": ranks}
    engine = drafting(target, config, grid=Grid(ranks))
    replies = engine.run(noisy_requests())
    assert replies == Offline(target, threads=1).run(noisy_requests())
    assert_never_wrong(engine.stats)
    has_padding = any(drawn.token >= VOCAB_SIZE for reply in replies for drawn in reply)
    assert has_padding == (padded == "target")


def test_a_draft_model_catches_up_on_pages_that_were_filled_while_it_rested(tiny, drafting):
    engine, prompt = drafting(tiny, ITSELF | {"model": str(tiny)}), token_ids(300)
    proposer = engine.runner._proposer
    progress = proposer._ledger._pages[:, 2].copy()
    engine.run([Request(prompt, GREEDY, max_tokens=1)])
    assert (proposer._ledger._pages[:, 2] == progress).all()
    proposer._device = replace(proposer._device, step_tokens=100)
    engine.run([Request(prompt, replace(NOISY, prompt_length=300), 60)])
    assert engine.stats.prefix_hits
    assert_never_wrong(engine.stats)


def test_the_ranks_of_a_split_draft_keep_in_step_whatever_their_speeds(tiny, drafting):
    config = ITSELF | {"model": str(tiny), "draft_tensor_parallel_size": 2}
    engine = drafting(tiny, config, grid=Grid(2))
    slow = engine.runner.runners[0]._proposer
    slow._device = replace(slow._device, step_tokens=32)
    requests = [Request(token_ids(200), replace(NOISY, prompt_length=200), 60)]
    assert engine.run(requests) == Offline(tiny, threads=1).run(requests)
    assert_never_wrong(engine.stats)


def test_quantising_a_draft_makes_its_guesses_cheaper_but_not_its_catching_up(tiny):
    config = ITSELF | {"quantization": "int4", "num_speculative_tokens": 3}
    plan = LaunchPlan(EngineConfig(model=str(tiny), speculative_config=config))
    device = replace(Offline(tiny, threads=1).device, weight_bytes=500, draft_bytes=100)
    assert astuple(plan.draft.costs(device)) == pytest.approx((0.25, 1, 0.85))


@pytest.mark.parametrize("split, share", [("tensor", 0.5), ("pipeline", 0.25)])
def test_only_ranks_that_work_side_by_side_make_a_guess_dearer(tiny, split, share):
    config = {"quantization": "int4", "num_speculative_tokens": 3}
    sizes = {f"{split}_parallel_size": 2}
    plan = LaunchPlan(EngineConfig(model=str(tiny), speculative_config=config, **sizes))
    device = replace(Offline(tiny, threads=1).device, weight_bytes=500, draft_bytes=100)
    assert plan.draft.costs(device).share == pytest.approx(share)
