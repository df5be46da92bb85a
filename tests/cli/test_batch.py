import json
import subprocess
import tracemalloc

import pytest

from stanchion.cli.batch_files import read_lines
from stanchion.types import limits
from tests.support.server import STANCHION, eventually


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


def test_a_file_that_is_not_this_jobs_output_is_left_alone(tiny, tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text(text := line("a", prompt="x"))
    result = run(*command(tiny, source, source))
    assert result.returncode == 1 and "cannot resume" in result.stderr
    assert source.read_text() == text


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


def test_memory_does_not_grow_with_the_file(tiny, tmp_path, monkeypatch):
    from stanchion.cli import batch

    monkeypatch.setattr(batch.signal, "signal", lambda *_: None)
    source = tmp_path / "in.jsonl"
    source.write_text((line("a", prompt="x", max_tokens=1, user="u" * 100_000) + "\n") * 400)
    tracemalloc.start()
    try:
        batch.main(f"-i {source} -o {tmp_path}/out --model {tiny} --max-num-seqs 2".split())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(rows(tmp_path / "out")) == 400 and peak < source.stat().st_size / 4
