"""The settings of the routes, and of the HTTP server."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stanchion.types.errors import StartupError
from stanchion.types.sampling import GENERATION_KEYS, sampling_defaults

OVERRIDE = "--override-generation-config"


@dataclass(frozen=True, kw_only=True, slots=True)
class ServerConfig:
    """docs/configuration.md describes each field."""

    served_model_name: tuple[str, ...] = ()
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    override_generation_config: Mapping[str, Any] = field(default_factory=dict)
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: tuple[str, ...] = ()
    max_num_queued_reqs: int = 2048
    shutdown_timeout: float = 25.0  # inside Kubernetes' default grace of 30 s
    enable_log_requests: bool = False
    disable_log_stats: bool = False
    log_stats_interval: float = 10.0

    def __post_init__(self) -> None:
        if "" in self.api_key:
            raise StartupError("--api-key is empty")
        if unknown := self.override_generation_config.keys() - GENERATION_KEYS.keys():
            raise StartupError(f"{OVERRIDE} has the unsupported key {min(unknown)}")
        sampling_defaults(self.override_generation_config, OVERRIDE)

    @property
    def sampling_overrides(self) -> dict[str, Any]:
        return sampling_defaults(self.override_generation_config, OVERRIDE)
