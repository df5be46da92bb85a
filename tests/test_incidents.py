"""Five public reports in which something ordinary ended a vLLM engine, and every request in it.

Each runs with its own flags, on a small random model of its kind.
"""

import os
import shlex

from tests.support.families import FAMILIES, WIDE
from tests.support.quantised import quantise
from tests.support.server import serve
from tests.support.tiny import make_checkpoint, token_ids
from tests.support.traffic import MIXED

PLAIN = ("--no-enable-prefix-caching", "--no-enable-chunked-prefill", "--max-model-len=512")
LONG = {"max_position_embeddings": 262144}
EIGHT_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 8}


def quantised(folder, family, overrides, **how):
    twin = make_checkpoint(folder / "twin", **FAMILIES[family] | WIDE | overrides)
    return quantise(twin, folder / "quantised", **how)


def assert_agrees_with_one_plain_process(server, model, *flags):
    with serve(model, *PLAIN, *flags) as plain:
        alone = [plain.choice(**request) for request in MIXED]
    assert server.choices_at_once(MIXED) == server.choices_at_once(MIXED) == alone
    assert server.metric("vllm:prefix_cache_hits_total") > 0
    assert server.metric("stanchion:worker_restarts_total") == 0


def test_latent_attention_on_cached_context_over_ray_stages(tmp_path):
    """The report's tensor size was 8. INCIDENT_TENSOR_SIZE=8 runs that, in 24 processes."""
    size = int(os.environ.get("INCIDENT_TENSOR_SIZE", 2))
    flags = f"""--tensor-parallel-size {size} --pipeline-parallel-size 3
        --distributed-executor-backend ray"""
    model = quantised(tmp_path, "deepseek-v3", EIGHT_HEADS | {"num_hidden_layers": 4}, method="fp8")
    with serve(model, *flags.split(), env={"RAY_ADDRESS": ""}) as server:
        assert_agrees_with_one_plain_process(server, model)
        ranks = [worker for worker in server.workers() if "stanchion.worker" in worker.cmdline()]
        assert len(ranks) == 3 * size
        assert all(rank.parent().name().startswith("ray::StageActor") for rank in ranks)
        assert not any("dashboard.py" in " ".join(each.cmdline()) for each in server.workers())
        listening = [
            socket.laddr.ip.removeprefix("::ffff:")
            for worker in server.workers()
            for socket in worker.net_connections("inet")
        ]
        assert set(listening) == {"127.0.0.1"}


def test_latent_attention_cached_but_not_chunked(tmp_path):
    flags = """--trust-remote-code --tensor-parallel-size 8 --gpu-memory-utilization 0.9
        --dtype float16 --max-model-len 32768 --max-num-batched-tokens 32768 --enforce-eager
        --disable-log-requests --enable-chunked-prefill false --enable-prefix-caching"""
    model = quantised(tmp_path, "deepseek-v3", EIGHT_HEADS | LONG, method="awq", group=64)
    with serve(model, *flags.split()) as server:
        assert_agrees_with_one_plain_process(server, model, "--dtype", "float16")


def test_an_empty_prompt_under_speculation(tmp_path):
    flags = f"""--seed 1234 --trust-remote-code --tensor-parallel-size=1 --max-model-len=8192
        --gpu-memory-utilization=0.99 --max-num-batched-tokens=131072 --max-log-len=100
        --use-v2-block-manager --num-speculative-tokens=5 --ngram-prompt-lookup-max=4
        --enable-prefix-caching --speculative-model=[ngram] --download-dir={tmp_path}/hub"""
    model = make_checkpoint(tmp_path / "model", **FAMILIES["danube"] | LONG)
    with serve(f"--model={model}", *flags.split()) as server:
        assert server.try_complete(prompt="", temperature=0.3, stream=True).status_code == 400
        assert_agrees_with_one_plain_process(server, model)
        assert server.metric("vllm:spec_decode_num_draft_tokens_total") > 0


def test_dual_chunk_attention_with_a_step_that_samples_nothing(tmp_path):
    flags = """--max-model-len 140000 --max-num-seqs 1 --enforce-eager --gpu-memory-utilization 0.65
        --enable-server-load-tracking --enable-prefix-caching"""
    env = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1", "VLLM_ATTENTION_BACKEND": "DUAL_CHUNK_FLASH_ATTN"}
    model = make_checkpoint(tmp_path, **FAMILIES["dual-chunk"])
    with serve(model, *flags.split(), env=env) as server:
        reply = server.complete(prompt=token_ids(6000), repetition_penalty=1.05, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 8
        assert server.metric("stanchion:prefill_chunks_total") > 0
        assert_agrees_with_one_plain_process(server, model)


def test_speculation_in_a_mixed_batch_on_ascend_weights(tmp_path):
    flags = """--served-model-name qwen --tensor-parallel-size 4 --enable-auto-tool-choice
        --tool-call-parser hermes --quantization ascend --disable-log-requests
        --compilation_config '{"cudagraph_capture_sizes":[1,4,8,16,24,32]}'
        --speculative_config '{"method":"ngram","num_speculative_tokens":2,"prompt_lookup_max":4}'
        """
    model = quantised(tmp_path, "qwen3", {}, method="ascend")
    with serve(model, *shlex.split(flags)) as server:
        assert_agrees_with_one_plain_process(server, model)
        assert server.metric("vllm:spec_decode_num_draft_tokens_total") > 0
