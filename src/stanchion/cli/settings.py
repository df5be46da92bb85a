"""Turns a command line and the environment into the engine's and the server's settings."""

import dataclasses
import json
import logging
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from stanchion.api.config import ServerConfig
from stanchion.cli import flags
from stanchion.cli.foreign import FOREIGN
from stanchion.cli.parsing import SECRETS, Flag, Parser
from stanchion.cli.values import number
from stanchion.types.config import EngineConfig, Parsers
from stanchion.types.errors import StartupError, noting, refuse_all
from stanchion.types.speculation import NGRAM

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Notice:
    """Tells what became of a flag or a variable."""

    given: str
    outcome: str
    is_ignored: bool = False


@dataclass(frozen=True, slots=True)
class Settings:
    engine: EngineConfig
    server: ServerConfig
    values: dict[str, Any]  # of every flag that was given
    notices: list[Notice]

    @classmethod
    def read(
        cls,
        usage: str,
        own_flags: Sequence[Flag],
        arguments: Sequence[str],
        foreign: Collection[str] = FOREIGN,
    ) -> Self:
        """For a command that takes the engine's flags and `own_flags`."""
        refused = [entry.flag for entry in flags.UNSUPPORTED]
        parser = Parser(
            usage,
            {usage.split()[0]: own_flags, **flags.ENGINE_FLAGS},
            [*flags.SPECULATION_KEYS, *flags.IGNORED, *refused],
            positional="model",
            foreign=foreign,
        )
        values, problems = parser.parse_all(arguments)
        notices, settings = [], values | _speculation(values)
        for flag in (flag for flag in parser.flags if flag.key in values):
            with noting(problems):
                notices.append(_notice(flag, values[flag.key]))
                # Alone, since a config stops at its first fault.
                _configs({"model": "", flag.key: settings[flag.key]})
        with noting(problems):
            settings = _from_environment() | settings
        if flags.API_KEY in own_flags:
            with noting(problems):
                settings["api_key"] = _api_keys(values.get("api_key"))
        refuse_all(problems)
        if "model" not in values:
            raise StartupError(f"name a model: stanchion {usage}")
        return cls(*_configs(settings), values, [*notices, *_variable_notices()])

    @property
    def parsers(self) -> Parsers:
        return self.server.tool_call_parser, self.server.reasoning_parser

    def flag_table(self) -> list[tuple[str, str]]:
        """Each flag and variable that was given, and what became of it."""
        return [
            (notice.given, f"no effect: {notice.outcome}" if notice.is_ignored else notice.outcome)
            for notice in self.notices
            if notice.given != "--dry-run"
        ]

    def log_notices(self) -> None:
        for notice in self.notices:
            if notice.is_ignored:
                log.info("%s has no effect: %s", notice.given, notice.outcome)


def _notice(flag: Flag, value: Any) -> Notice:
    shown = "***" if flag.key in SECRETS else _show(value)
    given = f"--{flag.name}" if value is True else f"--{flag.name} {shown}"
    for entry in flags.UNSUPPORTED:
        if entry.flag == flag:
            if value not in entry.harmless:
                raise StartupError(f"{given} is not supported: {flag.help}")
            return Notice(given, "that is the only behaviour", is_ignored=True)
    if flag == flags.API_KEY and not value:
        return Notice(f"--{flag.name}", "it has no value, so VLLM_API_KEY holds", is_ignored=True)
    if flag in flags.IGNORED:
        return Notice(given, flag.help, is_ignored=True)
    if flag in flags.SPECULATION_KEYS:
        return Notice(given, f"sets {flag.help} in --speculative-config")
    return Notice(given, "used")


def _show(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(_show, value))
    is_json = isinstance(value, dict | bool | None)
    return json.dumps(value, separators=(",", ":")) if is_json else str(value)


def _variable_notices() -> Iterator[Notice]:
    for name in sorted(name for name in os.environ if name.startswith("VLLM_")):
        if name in flags.VARIABLES:
            yield Notice(name, f"used: {flags.VARIABLES[name]}")
        else:
            yield Notice(name, "it has no meaning here", is_ignored=True)


def _from_environment() -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true"):
        settings["runtime_lora_updating"] = True
    if interval := os.environ.get("VLLM_LOG_STATS_INTERVAL"):
        try:
            settings["log_stats_interval"] = max(0.1, number(interval))
        except ValueError as wanted:
            raise StartupError(f"VLLM_LOG_STATS_INTERVAL must be {wanted}") from None
    return settings


def _api_keys(given: tuple[str, ...] | None) -> tuple[str, ...]:
    if given:
        return given
    if key := os.environ.get("VLLM_API_KEY"):
        if not key.strip():
            raise StartupError("VLLM_API_KEY holds only white space")
        return (key.strip(),)
    if given is not None:
        raise StartupError(
            "api-key has no value in the --config file, so the server would be open; "
            "in YAML, # starts a comment, so put the key in quotes"
        )
    return ()


def _speculation(values: dict[str, Any]) -> dict[str, Any]:
    """--speculative-config, under the keys that have flags of their own."""
    config = dict(values.get("speculative_config", {}))
    if values.get("speculative_model") in NGRAM and not config:  # whose default is vLLM's older one
        config["prompt_lookup_min"] = 1
    config |= {flag.help: values[flag.key] for flag in flags.SPECULATION_KEYS if flag.key in values}
    return {"speculative_config": config} if config else {}


def _configs(settings: dict[str, Any]) -> tuple[EngineConfig, ServerConfig]:
    def given(config: type[Any]) -> dict[str, Any]:
        return {f.name: settings[f.name] for f in dataclasses.fields(config) if f.name in settings}

    engine, server = EngineConfig(**given(EngineConfig)), ServerConfig(**given(ServerConfig))
    for name in engine.named_adapters.keys() & (server.served_model_name or {engine.model}):
        raise StartupError(f"--lora-modules: {name} is a name of the base model")
    return engine, server
