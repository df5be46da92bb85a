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
PROXIES = "FORWARDED_ALLOW_IPS"
WRONG_KEY = ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED")  # the second: of another algorithm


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


def trusted_proxies() -> list[str]:
    """With the IPv6 form of each IPv4 address, since that is how a listener on :: sees it."""
    names = [name.strip() for name in os.getenv(PROXIES, "127.0.0.1,::1").split(",")]
    if names == ["*"]:
        return names
    mapped = []
    for name in filter(None, names):
        try:
            network = ipaddress.ip_network(name)
        except ValueError as error:
            log.warning("An entry of %s matches no proxy: %s", PROXIES, error)
            continue
        if network.version == 4:
            mapped.append(f"::ffff:{network.network_address}/{96 + network.prefixlen}")
    return names + mapped


def tls_context(config: ServerConfig) -> ssl.SSLContext | None:
    if not config.ssl_certfile:
        if config.ssl_keyfile or config.ssl_ca_certs or config.ssl_cert_reqs or config.ssl_ciphers:
            raise StartupError("the other --ssl flags need --ssl-certfile")
        return None
    if config.ssl_cert_reqs and not config.ssl_ca_certs:
        raise StartupError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients against")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _load_chain(context, config.ssl_certfile, config.ssl_keyfile)
    if config.ssl_ca_certs:
        with _explained(f"use {config.ssl_ca_certs} as PEM certificates"):
            context.load_verify_locations(config.ssl_ca_certs)
    if config.ssl_ciphers:
        with _explained(f"use the ciphers {config.ssl_ciphers}"):
            context.set_ciphers(config.ssl_ciphers)
    context.verify_mode = ssl.VerifyMode(config.ssl_cert_reqs)
    return context


def _load_chain(context: ssl.SSLContext, chain: str, key: str | None) -> None:
    """OpenSSL names neither the file that is at fault nor, mostly, the fault."""
    files = f"{chain} and {key}" if key else chain
    with _explained(f"use {files} as a PEM certificate and its key"):
        try:
            context.load_cert_chain(chain, key, _no_password)
        except OSError as error:
            _require(chain, "CERTIFICATE", "--ssl-certfile")
            _require(key or chain, "PRIVATE KEY", "--ssl-keyfile")
            if isinstance(error, ssl.SSLError) and error.reason in WRONG_KEY:
                raise ValueError("the key is not that of the first certificate") from None
            if "PEM lib" in str(error):
                raise ValueError("the text is damaged, or has lost its line breaks") from None
            raise


def _require(path: str, label: str, flag: str) -> None:
    if Path(path).is_fifo():  # OpenSSL has emptied it
        return
    with _explained(f"read {path}"):
        content = Path(path).read_bytes()
    if f"{label}-----".encode() not in content:
        raise ValueError(f"{path} holds no {label.lower()} as PEM text; give one with {flag}")


def _no_password() -> str:
    """Or OpenSSL would wait for one at the terminal."""
    raise ValueError("the key is encrypted; decrypt it with `openssl pkey`")


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, ValueError) as error:
        # An SSLError's number is OpenSSL's own, and a failed look-up's is negative.
        number = 0 if isinstance(error, ssl.SSLError) else getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else error
        raise StartupError(f"cannot {action}: {cause}") from None
