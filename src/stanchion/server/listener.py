"""Opens the socket that the server listens on, before anything slow is done."""

import errno
import ipaddress
import logging
import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stanchion.api.config import ServerConfig
from stanchion.types.errors import StartupError

log = logging.getLogger(__name__)

BACKLOG = 4096


def listen(config: ServerConfig) -> socket.socket:
    if config.uds:
        return _on_path(Path(config.uds))
    return _on_port(config.host, config.port, "https" if config.ssl_certfile else "http")


def _on_port(host: str, port: int, scheme: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with _explained(f"listen on {host}, port {port}"):
        listener = socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
        )
    address, port = listener.getsockname()[:2]
    is_local = ipaddress.ip_address(address).is_loopback
    log.info(
        "Listening on %s://%s:%d%s",
        scheme,
        f"[{address}]" if family == socket.AF_INET6 else address,
        port,
        " (this machine only; --host 0.0.0.0 opens it to others)" if is_local else "",
    )
    return listener


def _on_path(path: Path) -> socket.socket:
    with _explained(f"listen on {path}"):
        if path.is_socket() and _is_abandoned(path):
            path.unlink()
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(path))
        listener.listen(BACKLOG)
    log.info("Listening on unix:%s", path)
    return listener


def _is_abandoned(path: Path) -> bool:
    """A server that is killed leaves its socket's file behind."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(str(path)) == errno.ECONNREFUSED


def tls_context(config: ServerConfig) -> ssl.SSLContext | None:
    if not config.ssl_certfile:
        if config.ssl_keyfile or config.ssl_ca_certs or config.ssl_cert_reqs or config.ssl_ciphers:
            raise StartupError("the other --ssl flags need --ssl-certfile")
        return None
    if config.ssl_cert_reqs and not config.ssl_ca_certs:
        raise StartupError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients against")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    files = " and ".join(filter(None, (config.ssl_certfile, config.ssl_keyfile)))
    with _explained(f"use {files} as a PEM certificate and its key"):
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, _no_password)
    if config.ssl_ca_certs:
        with _explained(f"use {config.ssl_ca_certs} as PEM certificates"):
            context.load_verify_locations(config.ssl_ca_certs)
    if config.ssl_ciphers:
        with _explained(f"use the ciphers {config.ssl_ciphers}"):
            context.set_ciphers(config.ssl_ciphers)
    context.verify_mode = ssl.VerifyMode(config.ssl_cert_reqs)
    return context


def _no_password() -> str:
    """Or OpenSSL would wait for one at the terminal."""
    raise ValueError("the key is encrypted")


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, ValueError) as error:
        # An SSLError's number is OpenSSL's own, and a failed look-up's is negative.
        number = 0 if isinstance(error, ssl.SSLError) else getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else error
        raise StartupError(f"cannot {action}: {cause}") from None
