import dataclasses
import re

import pytest

from stanchion.api.config import ServerConfig
from stanchion.cli import flags
from stanchion.cli.serve import read_settings
from stanchion.types.config import EngineConfig, Speculation
from stanchion.types.errors import StartupError
from tests.support.server import ROOT


def read(line):
    return read_settings(line.split())


def test_flags_take_vllms_spellings():
    line = """--model=m --max_model_len 2K --kv-cache-memory-bytes=1.5g --no-enable-prefix-caching
        --enable-chunked-prefill false --served-model-name a b"""
    settings = read(line)
    engine, server = settings.engine, settings.server
    assert (engine.model, engine.max_model_len) == ("m", 2048)
    assert engine.kv_cache_memory_bytes == 1_500_000_000
    assert not engine.enable_prefix_caching and not engine.enable_chunked_prefill
    assert (server.host, server.served_model_name) == ("127.0.0.1", ("a", "b"))


@pytest.mark.parametrize(
    "flags, wanted",
    [
        ('--speculative_config {"method":"ngram","num_speculative_tokens":2}', (2, 5, 5)),
        (
            '--speculative-config {"model":"[ngram]",'
            '"num_speculative_tokens":2,"prompt_lookup_max":4}',
            (2, 4, 4),
        ),
        (
            "--speculative-model=[ngram] --num-speculative-tokens=5 --ngram-prompt-lookup-max=4",
            (5, 1, 4),
        ),
        ("--spec-method ngram --spec-tokens 3 -sc.prompt_lookup_max 2", (3, 2, 2)),
    ],
)
def test_new_and_old_speculation_flags_keep_their_own_defaults(flags, wanted):
    assert read(f"m {flags}").engine.speculation == Speculation(*wanted)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--block-size 0", "block.size"),
        ("--max-num-seqs many", "max-num-seqs"),
        ("--dtype int8", "dtype"),
        ('--speculative-config {"method":"eagle","num_speculative_tokens":2}', "ngram"),
        ("--speculative-model [ngram]", "num_speculative_tokens"),
        ("--max-modle-len 8", "did you mean --max-model-len"),
        ("--max-num 8", "could be any of"),
        ("--port", "--port needs one value"),
        ("--shutdown-timeout nan", "shutdown-timeout must be a number"),
        ("--kv-cache-dtype fp8_e5m2", "kv_cache_dtype must be one of auto, fp8"),
        ("--lora-modules m=folder", "m is a name of the base model"),
        ("--hf-token hunter2", r"--hf-token \*\*\* is not"),
        ("--tool-call-parser zzyzx", "one of .*hermes"),
        ("--structured-outputs-config.reasoning_parser=qwen3", "use --reasoning-parser"),
        ("--structured-outputs-config.enable_in_reasoning=true", "reasoning is not supported"),
        ("--structured-outputs-config.disable_any_whitespace=often", "true or false"),
        ("other", "neither a flag nor"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(StartupError, match=message):
        read(f"m {flags}")


def test_one_run_names_every_flag_that_it_refuses(tmp_path):
    (tmp_path / "more.yaml").write_text("prot: 1\nthreads: many\n")
    line = "m --zzyzx secret --port x --default-mm-loras a --block-size 0 --dtype int8 --qqwxk"
    with pytest.raises(StartupError, match=r"^8 problems") as refusal:
        read(f"{line} --config {tmp_path}/more.yaml")
    names = "zzyzx --port lora block_size dtype qqwxk --prot --threads"
    assert all(name in str(refusal.value) for name in names.split())
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    "spelling",
    [
        "--enable-chunked-prefill false",
        "--enable_chunked_prefill=False",
        "--no-enable-chunked-prefill",
        "--disable-chunked-prefill",
        "--enable-chunked 0",
    ],
)
def test_a_switch_turns_off_in_every_spelling(spelling):
    assert read(f"{spelling} m").engine.enable_chunked_prefill is False


def test_a_switch_leaves_the_models_name_alone():
    engine = read("--enforce-eager my_model -tp 2 -pp=3 -q awq --max-model-len -1").engine
    assert (engine.model, engine.enforce_eager, engine.max_model_len) == ("my_model", True, None)
    assert (engine.tensor_parallel_size, engine.pipeline_parallel_size) == (2, 3)
    assert engine.quantization == "awq"


def test_dotted_keys_build_a_json_flag():
    line = "m --speculative_config.method ngram --speculative-config.num_speculative_tokens=2"
    assert read(line).engine.speculative_config == {"method": "ngram", "num_speculative_tokens": 2}


def test_flags_without_meaning_get_a_notice_each(monkeypatch):
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", "DUAL_CHUNK_FLASH_ATTN")
    settings = read(
        """m --trust-remote-code --max-log-len=100 --use-v2-block-manager --load-format auto
        --disable-log-requests --gpu-memory-utilization=0.99"""
    )
    assert {notice.given for notice in settings.notices if notice.is_ignored} == {
        "--trust-remote-code",
        "--max-log-len 100",
        "--use-v2-block-manager",
        "--load-format auto",
        "VLLM_ATTENTION_BACKEND",
    }
    assert settings.engine.gpu_memory_utilization == 0.99


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_what_the_command_line_leaves_out(tmp_path, encoding):
    path = tmp_path / "config.yaml"
    path.write_text(
        "model: m\r\nport: 1\r\nmax_model_len: 2K\r\nrevision: 0123\r\ntokenizer:\r\n"
        "enable-prefix-caching: no\r\nserved-model-name: [a, 1.10]\r\n"
        "speculative-config: {method: ngram, num_speculative_tokens: 3}",
        encoding,
    )
    settings = read(f"--port 2 --config {path}")
    assert settings.server == ServerConfig(port=2, served_model_name=("a", "1.10"))
    assert settings.engine == EngineConfig(
        model="m",
        max_model_len=2048,
        revision="0123",
        enable_prefix_caching=False,
        speculative_config={"method": "ngram", "num_speculative_tokens": 3},
    )


@pytest.mark.parametrize(
    "text, message",
    [("prot: 1", "did you mean --port"), ("- a", "flag: value"), ("a: [", "not valid YAML")],
)
def test_a_bad_config_file_is_named(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(StartupError, match=f"bad.yaml.*{message}"):
        read(f"m --config {tmp_path}/bad.yaml")


def test_every_setting_has_a_flag_and_every_flag_a_setting():
    groups = [*flags.ENGINE_FLAGS.values(), flags.SERVER_FLAGS]
    keys = {flag.key for group in groups for flag in group} - {"config", "dry_run"}
    fields = {f.name for config in (EngineConfig, ServerConfig) for f in dataclasses.fields(config)}
    assert keys == fields - {"log_stats_interval", "runtime_lora_updating"}


def test_the_docs_name_every_flag_and_variable():
    page = (ROOT / "docs/configuration.md").read_text()
    groups = [*flags.ENGINE_FLAGS.values(), flags.SERVER_FLAGS, flags.SPECULATION_KEYS]
    groups += [flags.IGNORED, [entry.flag for entry in flags.UNSUPPORTED]]
    names = {f"--{flag.name}" for group in groups for flag in group} | set(flags.VARIABLES)
    assert names <= set(re.findall(r"[\w-]+", page))


def test_an_optimisation_level_may_touch_its_flag():
    assert read("m -O3").values == read("m -O 3").values


@pytest.fixture
def from_file(tmp_path):
    def read_file(text, line=""):
        (tmp_path / "serve.yaml").write_text(text)
        return read(f"m --config {tmp_path}/serve.yaml {line}")

    return read_file


def test_later_files_win_and_a_file_that_names_another_gets_a_warning(tmp_path, caplog):
    (tmp_path / "first.yaml").write_text("api-key: k\nconfig: absent.yaml\nthreads: 2")
    (tmp_path / "second.yaml").write_text("threads: 3")
    settings = read(f"m --config {tmp_path}/first.yaml --config {tmp_path}/second.yaml")
    assert settings.server == ServerConfig(api_key=("k",)) and "config is ignored" in caplog.text
    assert settings.engine == EngineConfig(model="m", threads=3)


def test_the_command_line_replaces_a_files_json_but_a_short_flag_sets_one_key(from_file):
    flag, text = "--override-generation-config", "override-generation-config: {temperature: 0.1}"
    assert from_file(text, f"{flag}.top_p 0.5").server.override_generation_config == {"top_p": 0.5}
    text = "speculative-config: {method: ngram, num_speculative_tokens: 4}"
    assert from_file(text, "--spec-tokens 3").engine.speculation == Speculation(3, 5, 5)


def test_a_null_sets_nothing(from_file):
    assert from_file("api_key: null\nhost: ~\nport:").server == ServerConfig()
    assert from_file("api-key: k\napi_key:").server.api_key == ("k",)


def test_yaml_may_be_written_as_yaml_is(from_file, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    settings = from_file(
        "lora-modules: [{name: 1, path: p}, b=q]\nallowed-methods: []\nserved-model-name: []\n"
        "override-generation-config: {min_p: 1e-2}\ndefault-chat-template-kwargs: {at: 12e45}\n"
        "chat-template: ~/x.jinja\nssl-certfile: ~/x.pem"
    )
    assert settings.engine.named_adapters == {"1": "p", "b": "q"}
    assert settings.engine.chat_template == "/home/me/x.jinja"
    assert settings.server == ServerConfig(
        allowed_methods=(),
        override_generation_config={"min_p": 0.01},
        default_chat_template_kwargs={"at": "12e45"},
        ssl_certfile="/home/me/x.pem",
    )


def test_a_null_under_an_unknown_key_gets_a_warning(from_file, caplog):
    assert from_file("api-kye: #secret").server == ServerConfig()
    assert "did you mean --api-key" in caplog.text
