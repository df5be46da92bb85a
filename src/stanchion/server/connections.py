"""Bounds what a connection holds outside the queue: time, bytes and a descriptor."""

import asyncio
import contextlib
import logging
import resource
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from stanchion.server.pacer import Pacer
from stanchion.server.request_log import address

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 8192  # unless the queue needs more
SPARE_DESCRIPTORS = 256  # for restarting workers, and reading their files
IDLE_SECONDS = 75  # longer than clients and proxies idle, so they never race a close
UNREAD_SECONDS = 300
MAX_HEAD_BYTES = 32 << 10
HEADER_BYTES = 128  # that one takes beside its text
MAX_PIPELINED = 16
TOO_LONG = f"the head is longer than {MAX_HEAD_BYTES} bytes"


class Connections:
    """When there are too many, the address that owes most requests loses its oldest such."""

    def __init__(self, places: int) -> None:
        wanted = max(MAX_CONNECTIONS, 2 * places)
        allowed = _allow_descriptors(wanted + SPARE_DESCRIPTORS)
        self.most = min(wanted, max(allowed - SPARE_DESCRIPTORS, allowed // 2))
        self.open: set[Connection] = set()
        self.departures = Pacer()
        self._owing: dict[object, dict[Connection, None]] = {}  # by address

    @property
    def has_unsent_bytes(self) -> bool:
        return any(connection.transport.get_write_buffer_size() for connection in self.open)

    def add(self, connection: "Connection") -> None:
        self.open.add(connection)
        self.set_owing(connection, True)
        if len(self.open) > self.most:
            most_owed = max(self._owing.values(), key=len)
            oldest = next(iter(most_owed))
            self.remove(oldest)
            oldest.transport.abort()

    def remove(self, connection: "Connection") -> None:
        self.open.discard(connection)
        self.set_owing(connection, False)

    def set_owing(self, connection: "Connection", is_owing: bool) -> None:
        """It owes a request while it is idle or has sent only a part of one."""
        address = connection.client and connection.client[0]
        owing = self._owing.setdefault(address, {})
        owing.pop(connection, None)
        if is_owing and connection in self.open:
            owing[connection] = None
        if not owing:
            del self._owing[address]


def _allow_descriptors(wanted: int) -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:  # no limit is -1 on Linux
        with contextlib.suppress(ValueError, OSError):
            raised = wanted if hard < 0 else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            return raised
        return soft
    return wanted


def _with_path(url: bytes) -> bytes:
    """`http://host` means `/`, but uvicorn fails on it."""
    try:
        parts = httptools.parse_url(url)
    except httptools.HttpParserInvalidURLError:  # it quotes the query, which must not be logged
        raise ValueError("the URL is malformed") from None
    return url if parts.path else b"/?" + (parts.query or b"")


class Connection(HttpToolsProtocol):
    """uvicorn's own bounds neither a request's head nor the time before it or after its reply."""

    def __init__(self, group: Connections, **settings: Any) -> None:
        super().__init__(**settings)
        self._group = group
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._head_bytes = self._unparsed_bytes = 0
        self._answering: RequestResponseCycle | None = None

    def _set_timer(self, name: str, seconds: float | None) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()
        if seconds is not None:
            self._timers[name] = self.loop.call_later(seconds, self.transport.abort)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_timer("head", IDLE_SECONDS)
        self._group.add(self)

    def eof_received(self) -> bool:  # type: ignore[override]
        """True keeps it open until its turn to close. TLS would close it regardless."""
        self._group.departures.call(self.transport.close)
        return self.scheme == "http"

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        super()._start_asgi_task(cycle, app)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._answering:  # uvicorn would tell only the last request of a pipeline
            self.cycle = self._answering
        super().connection_lost(exc)
        self._unset_keepalive_if_required()  # after a reset, uvicorn's timer would keep it alive
        self._group.remove(self)
        for timer in self._timers.values():
            timer.cancel()

    def data_received(self, data: bytes | memoryview) -> None:
        self._unparsed_bytes += len(data)
        self._unset_keepalive_if_required()
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError as error:
            self._refuse(str(error.__context__ or error))
        if self._unparsed_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self._refuse(TOO_LONG)
        if self.pipeline and sum(len(cycle.body) for cycle, _ in self.pipeline) <= HIGH_WATER_LIMIT:
            self.flow.resume_reading()  # only a read shows that the client has left

    def _parse(self, data: bytes | memoryview) -> bytes:
        """The parser drops the body of a request that offers another protocol, as Java's client
        does with each one. Such a request is returned without the offer, to be parsed again."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as stop:
            if not self._offers_upgrade:  # CONNECT
                return b""
            version = self.parser.get_http_version().encode()
            lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own
            return b"\r\n".join([*lines, b"", data[stop.args[0] :]])
        return b""

    @property
    def _offers_upgrade(self) -> bool:
        return self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)

    def _refuse(self, cause: str) -> None:
        log.warning("Refused a request from %s with 400: %s", address(self.client), cause)
        self.send_400_response(f"Invalid HTTP request received: {cause}")

    # An exception in a callback of the parser gives a 400, and closes the connection.
    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0
        self._group.set_owing(self, True)
        if len(self.pipeline) >= MAX_PIPELINED:
            raise ValueError(f"more than {MAX_PIPELINED} requests are pipelined")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value) + HEADER_BYTES
        if self._head_bytes + len(self.url) > MAX_HEAD_BYTES:
            raise ValueError(TOO_LONG)
        if name.lower() == b"content-length":  # int() refuses thousands of digits, even zeros
            value = value.strip().lstrip(b"0") or b"0"
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self._offers_upgrade:
            return
        self._unparsed_bytes = 0
        self._set_timer("head", None)
        if all(name != b"host" for name, _ in self.headers):
            self.on_header(b"host", b"")  # uvicorn would refuse a probe that was typed so
        self.url = _with_path(self.url)
        super().on_headers_complete()
        self.headers = []  # or a trailer would pass for a header, such as a proxy's X-Forwarded-For

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._offers_upgrade:
            return
        super().on_message_complete()
        if not self.cycle.response_complete:
            self._group.set_owing(self, False)

    def on_response_complete(self) -> None:
        if not self.pipeline and self in self._group.open:
            self._set_timer("head", UNREAD_SECONDS if self.flow.write_paused else IDLE_SECONDS)
            self._group.set_owing(self, True)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._set_timer("unread", UNREAD_SECONDS)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._set_timer("unread", None)
