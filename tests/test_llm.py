import argparse
import asyncio
import gc
import multiprocessing
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from tqdm import tqdm
from transformers import AutoTokenizer

from stanchion import LLM, EngineArgs, SamplingParams, StructuredOutputsParams, TokensPrompt
from stanchion.llm.arguments import read_arguments
from stanchion.text.grammar.compiler import Grammar
from tests.support.server import eventually
from tests.support.tiny import STORY, edit_json, largest_gap, reference_logprobs, token_ids

GREEDY = SamplingParams(temperature=0, max_tokens=8)
LONG = SamplingParams(n=512, max_tokens=1000, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, dtype="float32", max_model_len=None, trust_remote_code=True) as running:
        yield running


def tokens(outputs):
    return [choice.token_ids for output in outputs for choice in output.outputs]


def test_outputs_come_in_order_for_every_form_of_prompt(llm, capsys):
    (text,) = llm.generate(STORY, GREEDY)
    assert "1/1" in capsys.readouterr().err
    ids = text.prompt_token_ids
    mixed = llm.generate(
        [{"prompt_token_ids": ids}, "x", {"prompt": STORY}], GREEDY, use_tqdm=False
    )
    assert capsys.readouterr().err == ""
    assert tokens(mixed)[0] == tokens(mixed)[2] == tokens([text])[0] != tokens(mixed)[1]
    assert [output.prompt for output in mixed] == [None, "x", STORY]
    assert mixed[0].num_cached_tokens >= 32
    assert llm.generate([]) == []


def test_logprobs_match_transformers(llm, tiny):
    prompt = token_ids(20)
    params = SamplingParams(max_tokens=5, seed=3, logprobs=2, prompt_logprobs=2, ignore_eos=True)
    (output,) = llm.generate({"prompt_token_ids": prompt}, params)
    (choice,) = output.outputs
    ids = prompt + choice.token_ids
    first, *positions = output.prompt_logprobs + choice.logprobs
    assert first is None
    for row, token, entries in zip(
        reference_logprobs(tiny, ids[:-1]), ids[1:], positions, strict=True
    ):
        assert set(entries) == {token, *row.topk(2).indices.tolist()}
        assert largest_gap([e.logprob for e in entries.values()], row[list(entries)]) < 1e-4
        assert entries[token].rank == 1 + (row > row[token]).sum()
    sampled = zip(choice.logprobs, choice.token_ids, strict=True)
    assert choice.cumulative_logprob == sum(entries[token].logprob for entries, token in sampled)


def test_chat_applies_the_template(llm):
    talk = [{"role": "user", "content": "Hi"}]
    (one,) = llm.chat(talk, GREEDY)
    assert one.prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert tokens(llm.chat([talk, talk], GREEDY)) == tokens([one]) * 2
    assert llm.chat(talk, GREEDY, chat_template="{{ messages[0].content }}")[0].prompt == "Hi"


def test_a_bad_argument_raises_and_the_engine_goes_on(llm):
    with pytest.raises(ValueError, match="prompt 1: prompt is empty"):
        llm.generate(["fine", ""])
    with pytest.raises(ValueError, match="2 items for 1 prompts"):
        llm.generate("fine", [GREEDY, GREEDY])
    with pytest.raises(ValueError, match="multi_modal_data"):
        llm.generate({"prompt": "fine", "multi_modal_data": {"image": b""}})
    changed = GREEDY.clone()
    changed.top_p = 7
    with pytest.raises(ValueError, match="top_p"):
        llm.generate("fine", changed)
    with pytest.raises(TypeError, match="max_model_length"):
        LLM("anything", max_model_length=5)
    assert len(tokens(llm.generate("fine", GREEDY))[0]) == 8


def test_it_works_inside_a_running_event_loop(llm):
    async def cell():
        return llm.generate("x", GREEDY)

    assert tokens(asyncio.run(cell())) == tokens(llm.generate("x", GREEDY))


def test_a_script_repeats_itself_and_its_worker_ends_with_the_object(tiny):
    before, runs = psutil.Process().children(), []
    for seed in (0, 0, 1):
        runs.append(tokens(LLM(tiny, seed=seed).generate(["x", "x"])))
        gc.collect()
        assert psutil.Process().children() == before
    assert runs[0] == runs[1] != runs[2] and runs[0][0] != runs[0][1]


def test_generation_config_applies_only_without_parameters(llm, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (greedy,) = tokens(llm.generate("x", GREEDY))
    edit_json(folder / "generation_config.json", top_k=1, eos_token_id=[2, greedy[3]])
    with LLM(folder, dtype="float32") as configured:
        assert tokens(configured.generate("x")) == [greedy[:4]]
        assert tokens(configured.generate("x", SamplingParams())) != [greedy[:4]]


def test_a_prompt_with_non_finite_logits_fails_alone(llm, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][332] = float("nan")
    save_file(tensors, folder / "model.safetensors")
    prompts = [{"prompt_token_ids": [5] * 40 + [last]} for last in (332, 6)]
    with LLM(folder, dtype="float32") as damaged:
        bad, good = damaged.generate(prompts, GREEDY)
    assert (bad.outputs[0].finish_reason, good.error) == ("error", None)
    assert "not finite" in bad.error
    assert tokens([good]) == tokens(llm.generate(prompts[1], GREEDY))


def test_a_text_error_fails_alone(llm, monkeypatch):
    tokenizer = llm._engine.text.tokenizer
    spell = tokenizer.token_bytes
    monkeypatch.setattr(
        tokenizer, "token_bytes", lambda token: spell(token) if token != 9 else 1 / 0
    )
    bad, good = llm.generate(["x", "x"], [SamplingParams(allowed_token_ids=[t]) for t in (9, 8)])
    assert "text failed" in bad.error
    assert tokens([good]) == [[8] * 16]


def test_structured_outputs_shape_each_prompt_by_its_own_params(llm):
    shapes = [StructuredOutputsParams(choice=["yes"]), {"regex": "no"}]
    params = [SamplingParams(structured_outputs=shape) for shape in shapes]
    outputs = llm.generate(["a", "b"], params, use_tqdm=False)
    assert [output.outputs[0].text for output in outputs] == ["yes", "no"]
    with pytest.raises(ValueError, match="prompt 0: the grammar of structured_outputs"):
        llm.generate("a", SamplingParams(structured_outputs={"regex": "("}))


def test_a_prompt_holds_its_compiled_grammar_only_while_it_runs(llm):
    def count():
        gc.collect()
        return sum(type(each) is Grammar and each._start is not None for each in gc.get_objects())

    @contextmanager
    def bar(**settings):
        counts.append(count())
        yield SimpleNamespace(update=lambda: counts.append(count()))

    counts, before = [], count()
    llm.generate(["a"] * 3, SamplingParams(structured_outputs={"regex": "yes"}), use_tqdm=bar)
    assert counts[0] == counts[-1] == before < counts[1]


@pytest.fixture
def ctrl_c():
    """A process that is started in the background inherits an ignored SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_stops_its_own_call(llm, ctrl_c):
    before = llm._engine.tokens_generated

    def interrupt():
        eventually(lambda: llm._engine.tokens_generated > before + LONG.n)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        llm.generate("x", LONG, use_tqdm=False)
    assert len(tokens(llm.generate("fine", GREEDY))[0]) == 8
    assert llm._engine.unfinished == 0


def test_prompts_wait_for_memory_and_one_that_never_fits_raises(tiny):
    wide = SamplingParams(n=1000, max_tokens=1)
    with LLM(tiny, threads=1, request_memory_bytes=16 << 20) as llm:
        assert len(tokens(llm.generate(["x"] * 3, wide, use_tqdm=False))) == 3000
        with pytest.raises(ValueError, match=r"prompt 1: .* --request-memory-bytes"):
            llm.generate(["x", "x"], [wide, LONG])


def test_a_shutdown_ends_the_calls_of_other_threads(tiny):
    llm = LLM(tiny, threads=1)

    def shut_down_first(**settings):
        llm.shutdown()
        return tqdm(**settings)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(llm.generate, "x", LONG, use_tqdm=False)
        eventually(lambda: llm._engine.unfinished)
        with pytest.raises(RuntimeError, match="has been shut down"):
            llm.generate("x", use_tqdm=shut_down_first)
        assert "shutting down" in running.result()[0].error


def test_arguments_are_read_as_the_command_line_reads_them():
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    line = "--model m --max-model-len 2K -tp 2 --no-enable-prefix-caching --swap-space 4"
    args = EngineArgs.from_cli_args(parser.parse_args([*line.split(), "--lora-modules", "a=b"]))
    older = {"speculative_model": "[ngram]", "num_speculative_tokens": 3, "load_format": "auto"}
    config = read_arguments(asdict(args) | older | {"disable_log_requests": True}).engine
    assert (config.max_model_len, config.tensor_parallel_size, config.seed) == (2048, 2, 0)
    assert not config.enable_prefix_caching and config.lora_modules == ("a=b",)
    assert config.speculation.tokens == 3
    with pytest.raises(RuntimeError, match="load-format gguf is not supported"):
        LLM.from_engine_args(EngineArgs("m", load_format="gguf"))
    with pytest.raises(TypeError, match="vLLM's argument worker_cls"):
        LLM("m", worker_cls="x")


def test_the_tokenizer_agrees_with_transformers(llm, tiny):
    talk, text = [{"role": "user", "content": "Hi"}], f"{STORY}é<|im_end|>"

    def answers(tokenizer):
        ids = tokenizer.encode(text)
        return (
            tokenizer([text, "x"]).input_ids,
            tokenizer.batch_decode([ids, ids[:3]], skip_special_tokens=True),
            tokenizer.decode(ids[-1]),
            tokenizer.convert_tokens_to_ids(tokenizer.tokenize(text)),
            tokenizer.convert_ids_to_tokens(ids),
            tokenizer.apply_chat_template([talk, talk], tokenize=False, add_generation_prompt=True),
            tokenizer.apply_chat_template(talk, return_dict=True)["input_ids"],
            (len(tokenizer), tokenizer.eos_token, tokenizer.eos_token_id, tokenizer.pad_token_id),
        )

    assert answers(llm.get_tokenizer()) == answers(AutoTokenizer.from_pretrained(tiny))


def test_a_reset_forgets_prefixes_and_sleep_ends_the_worker(tiny):
    others = set(psutil.Process().children())
    with LLM(tiny, threads=1) as llm:

        def ask():
            return llm.generate(TokensPrompt(prompt_token_ids=token_ids(40)), GREEDY)[0]

        first = ask()
        assert ask().num_cached_tokens == 32
        assert llm.reset_prefix_cache() and ask().num_cached_tokens == 0
        llm.sleep()
        assert set(psutil.Process().children()) <= others
        with pytest.raises(RuntimeError, match="wake_up"):
            ask()
        llm.wake_up()
        assert ask().outputs == first.outputs


def test_arguments_may_be_the_values_that_scripts_compute():
    draft = {"model": Path("draft"), "num_speculative_tokens": np.int64(3)}
    given = {"dtype": torch.bfloat16, "kv_cache_memory_bytes": 4e9, "speculative_config": draft}
    config = read_arguments({"model": "m", **given}).engine
    assert (config.dtype, config.kv_cache_memory_bytes) == ("bfloat16", 4 * 10**9)
    assert config.speculative_config == {"model": "draft", "num_speculative_tokens": 3}


def test_the_tokenizer_takes_a_template_and_numpys_ids(llm):
    tokenizer, talk = llm.get_tokenizer(), [{"role": "user", "content": "Hi"}]
    given, named, own = (
        tokenizer.apply_chat_template(talk, chat_template=template, tokenize=False)
        for template in ("X{{ messages[0].content }}", "default", None)
    )
    assert given == "XHi" and named == own
    assert tokenizer.decode(np.int64(50)) == tokenizer.decode([50])
    assert tokenizer.convert_ids_to_tokens(np.int64(50)) == tokenizer.convert_ids_to_tokens(50)


def test_a_chat_overlays_the_default_template_variables(tiny):
    template, talk = "{{ a }}{{ b }}{{ messages[0].content }}", [{"role": "user", "content": "Hi"}]
    defaults = {"a": 1, "b": 2}
    with LLM(tiny, threads=1, chat_template=template, default_chat_template_kwargs=defaults) as llm:
        assert llm.chat(talk, GREEDY, chat_template_kwargs={"b": 3})[0].prompt == "13Hi"


def test_prompts_may_come_from_numpy_or_a_generator(llm):
    ids = np.array([5, 6, 7])
    for given in ids, list(ids), ids[None], {"prompt_token_ids": ids}, (each for each in [ids]):
        assert [output.prompt_token_ids for output in llm.generate(given, GREEDY)] == [[5, 6, 7]]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda llm: llm.generate(["a", float("nan")]), "prompt 1: .* a string, .* got nan"),
        (lambda llm: llm.generate({"text": "a"}), "a dict with prompt .* got {'text'"),
        (lambda llm: llm.generate(None), "a string, .* got None"),
        (lambda llm: llm.generate("a", {"max_tokens": 3}), "must be a SamplingParams"),
        (lambda llm: llm.chat({"role": "user", "content": "Hi"}), "a list of messages"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(llm, call, message):
    with pytest.raises(ValueError, match=message):
        call(llm)


def test_a_forked_process_is_refused_and_leaves_the_engine_running(llm):
    def use():
        with pytest.raises(RuntimeError, match="forked process"):
            llm.generate("x", use_tqdm=False)
        llm.shutdown()

    child = multiprocessing.get_context("fork").Process(target=use)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0 and len(tokens(llm.generate("fine", GREEDY))[0]) == 8
