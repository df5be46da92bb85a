import json
import re
import shutil
import subprocess
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file

from stanchion.checkpoint.config import read_config
from stanchion.checkpoint.identity import identify
from stanchion.cli.batch import weights_stamp
from stanchion.cli.batch_input import read_lines
from stanchion.cli.main import main
from stanchion.engine.plan import LaunchPlan
from stanchion.models import build_model
from stanchion.ops import costs
from stanchion.types import limits
from stanchion.types.config import EngineConfig
from tests.support.server import STANCHION, eventually
from tests.support.tiny import edit_tensors


def line(name, url="/v1/completions", **body):
    request = {"custom_id": name, "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False)


def command(tiny, source, target):
    return [*STANCHION, "run-batch", "-i", source, "-o", target, "--model", tiny, "--threads", "1"]


def run(*arguments):
    return subprocess.run(arguments, capture_output=True, text=True, timeout=300)


def rows(path):
    return [json.loads(row) for row in path.read_bytes().splitlines()]


def test_each_line_gets_its_row_and_a_bad_one_fails_alone(tiny, server, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    greedy = {"max_tokens": 8.0, "temperature": 0}
    talk = {"messages": [{"role": "user", "content": "Hi"}], "guided_choice": ["yes"]}
    lines = [
        line("a", prompt="The ferry", stream=True, **greedy),
        "",
        "{broken",
        line("b", prompt=""),
        line("c", "/v1/embeddings"),
        line("d", prompt="caf\udce9"),
        line("e", prompt="x" * limits.MAX_BODY_BYTES),
        line("f", prompt="x", model="other"),
        line("g", "/v1/chat/completions", **talk),
    ]
    source.write_text("\n".join(lines), errors="surrogateescape")
    result = run(*command(tiny, source, target))
    assert result.returncode == 0 and "8/8" in result.stderr and "6 are errors" in result.stderr
    first, *bad, last = rows(target)
    assert first["response"]["body"]["choices"] == [server.choice()] and first["error"] is None
    assert last["response"]["body"]["choices"][0]["message"]["content"] == "yes"
    assert [(r["custom_id"], r["error"]["line"], r["response"]["status_code"]) for r in bad] == [
        (None, 3, 400),
        ("b", 4, 400),
        ("c", 5, 400),
        (None, 6, 400),
        (None, 7, 413),
        ("f", 8, 404),
    ]


def test_a_killed_job_resumes_to_the_results_of_an_unbroken_one(tiny, tmp_path):
    source, whole, broken = (tmp_path / name for name in ("in", "whole", "broken"))
    source.write_text("\n".join(line(n, prompt="The", max_tokens=60) for n in range(150)))
    assert run(*command(tiny, source, whole)).returncode == 0
    with subprocess.Popen([*command(tiny, source, broken), "--max-num-seqs", "1"]) as process:
        eventually(lambda: broken.exists() and broken.read_bytes().count(b"\n") > 2)
        process.kill()
    kept = broken.read_bytes()[:-10]  # as if it died in the middle of a row
    broken.write_bytes(kept)
    assert kept.count(b"\n") < 149
    assert "Resuming" in run(*command(tiny, source, broken)).stderr
    assert broken.read_bytes().startswith(kept[: kept.rindex(b"\n")])
    resumed, unbroken = (
        [(row["custom_id"], row["response"]["body"]["choices"]) for row in rows(path)]
        for path in (broken, whole)
    )
    assert resumed == unbroken and len({str(choices) for _, choices in resumed}) > 100
    assert "Loaded" not in run(*command(tiny, source, broken)).stderr


@pytest.fixture
def batch(tiny, tmp_path, monkeypatch, capsys):
    """Runs a job of three lines in this process, and returns its error line, if it has one."""
    monkeypatch.setattr("stanchion.cli.batch.signal.signal", lambda *_: None)

    def run_batch(*flags):
        words = command(run_batch.model, run_batch.source, run_batch.target)[len(STANCHION) :]
        status = main([*map(str, words), *flags])
        errors = re.findall("stanchion: error: (.*)", capsys.readouterr().err)
        assert status == len(errors)
        return "".join(errors)

    run_batch.source, run_batch.target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    run_batch.model = shutil.copytree(tiny, tmp_path / "model")
    run_batch.source.write_text("\n".join(line(name, prompt=name) for name in ("a", "", "c")))
    return run_batch


def texts(path):
    bodies = [row["response"]["body"] for row in rows(path)]
    return [body["choices"][0]["text"] if "choices" in body else None for body in bodies]


@pytest.mark.parametrize(
    "content",
    [b"notes", b"notes\n", b"\0\0\0 ftypmp42\n", b"{}\n", '{"id":1}\n'.encode("utf-16-le")],
)
def test_a_file_that_is_not_this_jobs_output_is_left_alone(batch, content):
    batch.target.write_bytes(content)
    assert "cannot resume" in batch() and "cannot resume" in batch("--retry-errors")
    assert batch.target.read_bytes() == content


def test_the_input_is_never_overwritten(batch):
    batch.target, before = batch.source, batch.source.read_bytes()
    assert "is the input" in batch("--overwrite") and batch.source.read_bytes() == before


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_gets_one_error(batch, indent):
    batch.source.write_text(json.dumps([json.loads(line("a", prompt="x"))] * 2, indent=indent))
    assert "is a JSON array" in batch() and not batch.target.exists()


def test_results_of_other_weights_are_refused_until_they_are_overwritten(batch):
    assert not batch()
    before, old_texts = batch.target.read_bytes(), texts(batch.target)
    edit_tensors(batch.model, lambda tensors: tensors["lm_head.weight"].neg_())
    for flags in (), ("--retry-errors",):
        assert re.search("line 1 .* other weights .* --overwrite", batch(*flags))
    assert batch.target.read_bytes() == before
    (unfinished_retry := batch.target.with_name("out.jsonl.retry")).write_bytes(before)
    assert not batch("--overwrite") and not unfinished_retry.exists()
    assert len(texts(batch.target)) == 3 and texts(batch.target) != old_texts


def test_a_later_version_gives_the_same_weights_the_same_stamp(tmp_path):
    """Another stamp would refuse to resume every job that is under way."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 8, "num_hidden_layers": 1}
    config = sizes | {"architectures": ["LlamaForCausalLM"], "num_attention_heads": 1}
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    shapes = costs.tensor_shapes(build_model(read_config(tmp_path)).trace.calls)
    tensors = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 8}')
    factors = {f"model.layers.0.mlp.up_proj.lora_{x}.weight": np.eye(8, dtype="f") for x in "AB"}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    plan = LaunchPlan(EngineConfig(model=str(tmp_path), lora_modules=(f"a={tmp_path}",)))
    identity = identify(tmp_path)
    assert weights_stamp(identity, None, {}) == "5b22bc637990"
    assert weights_stamp(identity, "int8", plan.adapters.named) == "ff90dc1434c5"


def test_rows_of_the_first_release_and_a_power_cuts_nul_bytes_resume(batch):
    assert not batch()
    wanted, (first, second, third) = texts(batch.target), batch.target.read_bytes().splitlines(True)
    unnamed = re.sub(rb"(batch_req_\w{32})_\w+", rb"\1", first)
    assert unnamed != first
    for kept, lost in (unnamed, b""), (first, second[:40] + b"\0" * 9 + third), (b"", b""):
        batch.target.write_bytes(kept + lost + b"\0" * 3_000_000)
        assert not batch()
        assert batch.target.read_bytes().startswith(kept) and texts(batch.target) == wanted


def test_a_retry_answers_only_the_errors_even_if_their_lines_were_corrected(batch):
    assert not batch()
    first, _, third = batch.target.read_bytes().splitlines(True)
    batch.source.write_text("\n".join(line(name, prompt=name) for name in "abcd"))
    assert re.search("line 2 .* --retry-errors", batch())
    batch.target.with_name("out.jsonl.retry").write_bytes(first + third[:30])  # an interrupted one
    assert not batch("--retry-errors")
    assert batch.target.read_bytes().splitlines(True)[::2] == [first, third]
    assert all(texts(batch.target)) and len(rows(batch.target)) == 4
    assert not list(batch.target.parent.glob("*.retry"))


def test_a_full_disk_stops_the_job_with_one_line(batch):
    batch.target = "/dev/full"
    assert "No space left on device; the same command resumes" in batch()


def test_wide_lines_wait_for_memory_and_one_that_never_fits_fails_alone(batch):
    wide = {"prompt": "a", "n": 1000, "max_tokens": 1, "logprobs": 5}
    huge = wide | {"max_tokens": 1000, "ignore_eos": True}
    batch.source.write_text("\n".join(line(0, **body) for body in (wide, wide, huge, wide)))
    assert not batch("--request-memory-bytes", "16M")
    *answered, refused, last = (row["response"]["body"] for row in rows(batch.target))
    assert [len(body["choices"]) for body in (*answered, last)] == [1000] * 3
    assert "--request-memory-bytes" in refused["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("separator", ["\r\n", "\r", "\n\n \n", "\n\ufeff"], ids=ascii)
def test_files_as_people_save_them_read_as_a_clean_one(tmp_path, encoding, separator):
    lines = [line("a", prompt="é\u2028😀"), line("b", prompt="x")]
    (tmp_path / "clean").write_text("\n".join(lines) + "\n")
    (tmp_path / "saved").write_bytes(separator.join(lines).encode(encoding))
    clean, saved = (
        [(read.content, read.key) for read in read_lines(tmp_path / name, "job")]
        for name in ("clean", "saved")
    )
    assert saved == clean and [content.decode() for content, _ in clean] == lines


def test_memory_does_not_grow_with_the_file(batch):
    batch.source.write_text((line("a", prompt="x", max_tokens=1, user="u" * 100_000) + "\n") * 400)
    tracemalloc.start()
    try:
        assert not batch("--max-num-seqs", "2")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(rows(batch.target)) == 400 and peak < batch.source.stat().st_size / 4


@pytest.mark.parametrize("kind", ["input", "notes", "results"])
def test_another_file_with_the_name_of_a_retry_is_left_alone(batch, kind):
    other, target = batch.target.with_name("out.jsonl.retry"), batch.target
    if kind == "input":
        batch.source = batch.source.rename(other)
    elif kind == "notes":
        other.write_text("notes")
    else:
        assert not batch("-o", str(other), "--seed", "1")
    before = other.read_bytes()
    assert not batch() and len(rows(target)) == 3 and other.read_bytes() == before
    assert "move or delete that" in batch("--retry-errors") and other.read_bytes() == before


def test_results_outlast_an_overwrite_that_fails_to_start(batch):
    batch.target.write_text("results")
    assert "nope.jinja" in batch("--overwrite", "--chat-template", "nope.jinja")
    assert batch.target.read_text() == "results"


def test_a_job_resumes_past_a_blank_line_if_its_model_is_spelled_the_same(batch):
    batch.source.write_text("\n".join(line(name, prompt=name) for name in "ab"))
    assert not batch()
    wanted, (first, _) = texts(batch.target), batch.target.read_bytes().splitlines(True)
    batch.target.write_bytes(first + b"\r\n")
    assert "spell --model as it was" in batch("--model", f"{batch.model}/")
    assert not batch()
    assert all(wanted) and texts(batch.target) == wanted


def test_a_later_version_gives_the_same_line_the_same_key(tmp_path):
    (tmp_path / "in").write_text("{}")
    assert next(read_lines(tmp_path / "in", "m/ None")).key == "f0806ed4a4f265b3f7b6f3c8c607d056"


def test_vllms_flags_and_urls_are_taken_or_named(batch):
    assert not batch("--disable-log-stats", "--enable-log-requests")
    assert "--enable-metrics is a flag of vLLM's" in batch("--enable-metrics")
    for flag in "-i", "-o":
        assert "does not read or write URLs" in batch(flag, "http://127.0.0.1:0/a.jsonl")
