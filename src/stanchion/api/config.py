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
    uds: str | None = None
    root_path: str = ""
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    ssl_ciphers: str | None = None
    allowed_origins: tuple[str, ...] = ()
    allowed_methods: tuple[str, ...] = ("*",)
    allowed_headers: tuple[str, ...] = ("*",)
    allow_credentials: bool = False
    api_key: tuple[str, ...] = ()
    max_num_queued_reqs: int = 2048
    shutdown_timeout: float = 25.0  # inside Kubernetes' default grace of 30 s
    runtime_lora_updating: bool = False
    enable_log_requests: bool = False
    disable_log_stats: bool = False
    log_stats_interval: float = 10.0
    uvicorn_log_level: str = "info"
    disable_uvicorn_access_log: bool = False
    disable_access_log_for_endpoints: str = "/health,/ping,/ready,/metrics,/load,/status"
    otlp_traces_endpoint: str | None = None

    def __post_init__(self) -> None:
        if "" in self.api_key:
            raise StartupError("--api-key is empty")
        if any("\n" in key for key in self.api_key):
            raise StartupError("an API key holds a line break, which no client can send")
        if self.ssl_cert_reqs not in (0, 1, 2):
            raise StartupError("--ssl-cert-reqs must be 0 (none), 1 (optional) or 2 (required)")
        if unknown := self.override_generation_config.keys() - GENERATION_KEYS.keys():
            raise StartupError(f"{OVERRIDE} has the unsupported key {min(unknown)}")
        sampling_defaults(self.override_generation_config, OVERRIDE)

    @property
    def sampling_overrides(self) -> dict[str, Any]:
        return sampling_defaults(self.override_generation_config, OVERRIDE)
