"""No slip with an API key opens the server, locks everyone out or shows the key."""

import shlex

import pytest

from stanchion.cli.main import main
from stanchion.cli.serve import read_settings

KEY = "Xy9secret"


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in "VLLM_API_KEY", "OPENAI_API_KEY":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def refusal(capsys, caplog):
    def run(line):
        words = shlex.split(line)
        assert main([*words, "--dry-run"] if words[0] == "serve" else words) == 1
        said = capsys.readouterr().err
        assert KEY not in said + caplog.text
        return said

    return run


@pytest.mark.parametrize(
    "text, cause",
    [
        *((f"api-key: {value}", "# starts a comment") for value in (f"#{KEY}", "", "[]")),
        (f"{{api-key:{KEY}}}", "api-key has no value"),
        *((f"api-key: {mark}{KEY}", "at line 1, column") for mark in '@*!["'),
        (f"api-key={KEY}: 1", "no flag --api-key=..."),
        (f"api-key: !{KEY}!x", "at line 1, column"),
    ],
)
def test_a_key_that_yaml_loses_is_refused(tmp_path, refusal, text, cause):
    (tmp_path / "serve.yaml").write_text(text)
    assert cause in refusal(f"serve ./absent --config {tmp_path}/serve.yaml")


def test_a_file_may_leave_its_key_to_the_command_line_or_the_environment(tmp_path, monkeypatch):
    (path := tmp_path / "serve.yaml").write_text("api-key:")
    line = ["m", "--config", str(path)]
    assert read_settings([*line, "--api-key", "a"]).server.api_key == ("a",)
    monkeypatch.setenv("VLLM_API_KEY", "b")
    assert read_settings(line).server.api_key == ("b",)


@pytest.mark.parametrize(
    "line, cause",
    [
        (f"serve ./m --served-model-name x '--api-key {KEY}'", "--api-key shares its argument"),
        (f"serve ./m --served-model-name x ' --api-key={KEY}'", "--api-key shares"),
        (f"serve ./m '--served-model-name=x --api-key={KEY}'", "--api-key shares"),
        (f"serve ./m '--port=1 --api-key={KEY}'", "--api-key shares"),
        (f"serve ./m --port '1 --api-key {KEY}'", "got '1 --api-key ...'"),
        (f"serve ./m --api-key {KEY} '-tp 2'", "-tp shares"),
        (f"serve '--api-key {KEY}'", "--api-key shares"),
        (f"serve './m --api-key {KEY}'", "--api-key shares"),
        (f"chat --url http://127.0.0.1:0 '--api-key {KEY}'", "--api-key shares"),
        (f"'serve ./m --api-key {KEY}'", "no command 'serve ...'"),
        (f"serve ./m --api-key {KEY} \u2013max-num-seqs 4", "max-num-seqs has the wrong dashes"),
        (f"serve ./m \u2014api-key {KEY}", "api-key has the wrong dashes"),
        (f"serve ./m --api-key -{KEY}", "--api-key=KEY"),
        (f"serve ./m --api-key=a {KEY}", "the word after the key"),
        (f"serve ./m --api-key 'a\n{KEY}'", "line break"),
        (f"chat --url http://127.0.0.1:0 --api-key 'a\n{KEY}'", "not printable"),
    ],
)
def test_a_slip_in_the_arguments_is_named(refusal, line, cause):
    assert cause in refusal(line)


def test_values_may_still_hold_dashes_and_spaces():
    line = "m --api-key=--k -tp 1 --served-model-name 'a - b' -a+b --chat-template '--x {{ y }}'"
    settings = read_settings(shlex.split(line))
    assert settings.server.api_key == ("--k",)
    assert settings.server.served_model_name == ("a - b", "-a+b")
    assert settings.engine.chat_template == "--x {{ y }}"
    settings = read_settings(["m", "--api-key", "---k", "a --k", "--chat-template={# --seed #}"])
    assert settings.server.api_key == ("---k", "a --k")


def test_a_key_loses_the_newline_that_echo_gave_it(monkeypatch, server):
    monkeypatch.setenv("VLLM_API_KEY", f"{KEY}\n")
    for flags in [], ["--api-key", f"{KEY}\r\n"]:
        assert read_settings(["m", *flags]).server.api_key == (KEY,)
    assert main(["chat", "--url", server.url, "-q", "Hi", "--max-tokens", "1"]) == 0


def test_a_blank_key_does_not_open_the_server(monkeypatch, refusal):
    monkeypatch.setenv("VLLM_API_KEY", "\n")
    assert "VLLM_API_KEY holds only white space" in refusal("serve ./absent")
