"""Turns a command line and the environment into the engine's and the server's settings."""

import dataclasses
import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from stanchion.cli import flags
from stanchion.cli.parsing import Flag, Parser
from stanchion.cli.values import number
from stanchion.server.config import ServerConfig
from stanchion.types.config import EngineConfig
from stanchion.types.errors import StartupError

log = logging.getLogger(__name__)

SECRETS = ("api_key", "hf_token")


@dataclass(frozen=True, slots=True)
class Fate:
    """What became of a flag or a variable."""

    given: str
    outcome: str
    is_ignored: bool = False


@dataclass(frozen=True, slots=True)
class Settings:
    engine: EngineConfig
    server: ServerConfig
    values: dict[str, Any]  # of every flag that was given
    fates: list[Fate]

    @classmethod
    def read(cls, usage: str, own_flags: Sequence[Flag], arguments: Sequence[str]) -> Self:
        """For a command that takes the engine's flags and `own_flags`."""
        refused = [entry.flag for entry in flags.UNSUPPORTED]
        parser = Parser(
            usage,
            {usage.split()[0]: own_flags, **flags.ENGINE_FLAGS},
            [*flags.OLDER_SPECULATION, *flags.IGNORED, *refused],
            positional="model",
        )
        values = parser.parse(arguments)
        fates = [_fate(flag, values[flag.key]) for flag in parser.flags if flag.key in values]
        if "model" not in values:
            raise StartupError(f"name a model: stanchion {usage}")
        settings = _from_environment() | values | _older_speculation(values)
        engine = EngineConfig(**_fields_of(EngineConfig, settings))
        server = ServerConfig(**_fields_of(ServerConfig, settings))
        return cls(engine, server, values, [*fates, *_variable_fates()])

    def log_notices(self) -> None:
        for fate in self.fates:
            if fate.is_ignored:
                log.info("%s has no effect: %s", fate.given, fate.outcome)


def _fate(flag: Flag, value: Any) -> Fate:
    shown = "***" if flag.key in SECRETS else _show(value)
    given = f"--{flag.name}" if value is True else f"--{flag.name} {shown}"
    for entry in flags.UNSUPPORTED:
        if entry.flag == flag:
            if value not in entry.harmless:
                raise StartupError(f"{given} is not supported: {flag.help}")
            return Fate(given, "that is the only behaviour", is_ignored=True)
    if flag in flags.IGNORED:
        return Fate(given, flag.help, is_ignored=True)
    if flag in flags.OLDER_SPECULATION:
        return Fate(given, f"sets {flag.help} in --speculative-config")
    return Fate(given, "used")


def _show(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(_show, value))
    is_json = isinstance(value, dict | bool | None)
    return json.dumps(value, separators=(",", ":")) if is_json else str(value)


def _variable_fates() -> Iterator[Fate]:
    for name in sorted(name for name in os.environ if name.startswith("VLLM_")):
        if name in flags.VARIABLES:
            yield Fate(name, f"used: {flags.VARIABLES[name]}")
        else:
            yield Fate(name, "it has no meaning here", is_ignored=True)


def _from_environment() -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if key := os.environ.get("VLLM_API_KEY"):
        settings["api_key"] = (key,)
    if interval := os.environ.get("VLLM_LOG_STATS_INTERVAL"):
        try:
            settings["log_stats_interval"] = max(0.1, number(interval))
        except ValueError as wanted:
            raise StartupError(f"VLLM_LOG_STATS_INTERVAL must be {wanted}") from None
    return settings


def _older_speculation(values: dict[str, Any]) -> dict[str, Any]:
    older = {flag.help: values[flag.key] for flag in flags.OLDER_SPECULATION if flag.key in values}
    if older and "speculative_config" in values:
        raise StartupError("use --speculative-config or the older flags, not both")
    return {"speculative_config": {"prompt_lookup_min": 1} | older} if older else {}


def _fields_of(config: type[Any], settings: dict[str, Any]) -> dict[str, Any]:
    return {f.name: settings[f.name] for f in dataclasses.fields(config) if f.name in settings}
