"""The access log, and a line for each request that is refused or fails. Neither holds a prompt."""

import logging
import re
from http.client import responses

from starlette.types import Scope

from stanchion.api.config import ServerConfig
from stanchion.server.exchange import Exchange
from stanchion.types.errors import RequestError, RequestFaultError

log = logging.getLogger(__name__)

MOST_CHARS = 300
# A message quotes the request in one of two ways. It ends with a value that was refused (a type is
# named in backticks) or with the complaint of a template, a grammar or a parser; or it has a repr.
ENDING = re.compile(r", got (?!`)|: ")
REPR = re.compile(r"""(?<!\w)(['"])(?:\\.|.)*?(?:\1|\Z)""", re.DOTALL)


class RequestLog:
    def __init__(self, config: ServerConfig) -> None:
        is_verbose = config.uvicorn_log_level in ("trace", "debug", "info")
        self._logs_access = is_verbose and not config.disable_uvicorn_access_log
        self._quiet = {path.strip() for path in config.disable_access_log_for_endpoints.split(",")}

    def record(self, exchange: Exchange) -> None:
        if failure := exchange.failure:
            log.log(
                logging.ERROR if isinstance(failure, RequestFaultError) else logging.WARNING,
                "%s %s%s with %d: %s",
                "Refused" if exchange.reply is None else "Failed",
                _request(exchange.scope),
                f" ({printable(exchange.id)})" if exchange.id else "",
                failure.status if exchange.status == 200 else exchange.status,
                cause(failure),
            )
        if self._logs_access and exchange.route not in self._quiet:
            log.info(  # as uvicorn words it, so that log parsers read it
                '%s - "%s HTTP/%s" %d %s in %.3f s',
                address(exchange.scope["client"]),
                _request(exchange.scope),
                exchange.scope["http_version"],
                exchange.status,
                responses.get(exchange.status, "Client Closed Request"),
                exchange.seconds,
            )


def cause(error: RequestError) -> str:
    """Its message, without what may quote the request."""
    message = str(error)[:MOST_CHARS]
    subjects = f"{error.param}: ", f"the image in {error.param}: "
    start = max(len(subject) * message.startswith(subject) for subject in subjects)
    ending = ENDING.search(message, start)
    return printable(REPR.sub("...", message[: ending.start() if ending else None]))


def printable(text: str) -> str:
    """Short, and unable to start another line or steer a terminal."""
    return text[:MOST_CHARS].encode("unicode_escape").decode()


def address(client: tuple[str, int] | None) -> str:
    return printable(f"{client[0]}:{client[1]}") if client else "local"


def _request(scope: Scope) -> str:
    """Without the query, where clients put keys."""
    return printable(f"{scope['method']} {scope['path']}").replace('"', "%22")
