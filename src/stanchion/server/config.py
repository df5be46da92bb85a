"""The HTTP server's own settings."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, slots=True)
class ServerConfig:
    """docs/configuration.md describes each field."""

    host: str = "127.0.0.1"
    port: int = 8000
    served_model_name: tuple[str, ...] = ()
    api_key: tuple[str, ...] = ()
    max_num_queued_reqs: int = 2048
    shutdown_timeout: float = 25.0  # inside Kubernetes' default grace of 30 s
