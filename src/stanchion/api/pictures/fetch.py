"""Fetches the images that a request links to, from the hosts that the flags list and no others."""

import asyncio
import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import httpx

from stanchion.api.pictures.sources import FETCHED, NOT_LISTED, TOO_LARGE, is_link, source_of
from stanchion.text.attachments import IMAGE_PARTS, kind_of
from stanchion.types import limits
from stanchion.types.errors import InvalidRequestError, RequestError

Part = dict[str, Any]

SECONDS = 20  # for all of one request's
REDIRECTS = 5
URL_CHARS = 65_536  # as many as httpx takes
CONNECTIONS = 8  # of one request
HEADERS = {"User-Agent": "stanchion", "Accept-Encoding": "identity"}
CODINGS = ("gzip", "deflate", "br", "zstd")
NESTS = ("messages", "input", "content", "output")  # the keys under which the APIs keep parts


def linked_parts(node: object) -> Iterator[Part]:
    if isinstance(node, list | tuple):
        for item in node:
            yield from linked_parts(item)
    elif isinstance(node, dict):
        if kind_of(node) in IMAGE_PARTS and is_link(source_of(node)):
            yield node
        yield from linked_parts([node[key] for key in NESTS if key in node])


class Downloads:
    """All that is large in a fetch. One that fails leaves its frames in the libraries' reference
    cycles, so they reach the files and the request only through this, which is then emptied.
    """

    def __init__(self, urls: set[str], cover: Callable[[int], None]) -> None:
        self.waiting = urls
        self.files: dict[str, bytes] = {}
        self._pieces: dict[str, list[bytes]] = {}
        self._cover: Callable[[int], None] | None = cover
        self._total = 0

    async def read(self, url: str, response: httpx.Response) -> None:
        async for piece in response.aiter_raw():
            self._total += len(piece)
            if self._total > limits.MAX_MEDIA_BYTES:
                raise InvalidRequestError(TOO_LARGE, "messages")
            if self._cover is None:
                return
            try:
                self._cover(self._total)
            except RequestError as error:
                raise error.with_traceback(None) from None  # `cover`'s frame holds the request
            self._pieces.setdefault(url, []).append(piece)
        self.files[url] = await asyncio.to_thread(lambda: b"".join(self._pieces.pop(url, ())))

    def drop(self) -> None:
        self.waiting, self.files, self._pieces, self._cover = set(), {}, {}, None


class Fetcher:
    """Each of `domains` is a host, on any port, or a host and its port."""

    def __init__(self, domains: Sequence[str], check_count: Callable[[int], None]) -> None:
        self._check_count = check_count
        self._domains = {domain.lower() for domain in domains}
        self._certificates = httpx.create_ssl_context()  # too slow for the event loop

    async def fill(self, parts: Sequence[Part], cover: Callable[[int], None]) -> None:
        """Gives each part its bytes. `cover` is told their total as it grows, and may raise."""
        self._check_count(len(parts))
        cover(0)
        downloads = Downloads({str(source_of(part)) for part in parts}, cover)
        if long := next((url for url in downloads.waiting if len(url) > URL_CHARS), None):
            raise _refusal(long, f"its URL is longer than {URL_CHARS:,} characters")
        # A task of its own, so that its exceptions never hold the frames of the request.
        getting = asyncio.create_task(self._get_all(downloads))
        try:
            await asyncio.wait([getting])
            if error := getting.result():
                raise copy.copy(error)  # without its traceback
            for part in parts:
                part[FETCHED] = downloads.files[str(source_of(part))]
        finally:
            getting.cancel()
            downloads.drop()

    async def _get_all(self, downloads: Downloads) -> Exception | None:
        client = httpx.AsyncClient(headers=HEADERS, verify=self._certificates, timeout=None)
        deadline = asyncio.get_running_loop().time() + SECONDS

        async def get_in_turn() -> None:
            while downloads.waiting:
                url = downloads.waiting.pop()
                try:
                    async with asyncio.timeout_at(deadline):
                        await self._get(client, url, downloads)
                except TimeoutError:
                    raise _refusal(url, f"the downloads took over {SECONDS} seconds") from None

        try:
            async with client, asyncio.TaskGroup() as tasks:
                for _ in range(CONNECTIONS):  # the library's own queue is quadratic
                    tasks.create_task(get_in_turn())
        except ExceptionGroup as group:
            return group.exceptions[0]
        return None

    async def _get(self, client: httpx.AsyncClient, url: str, downloads: Downloads) -> None:
        refuse = partial(_refusal, url)
        try:
            request = client.build_request("GET", url)
            # The library's own following would read each redirect's body, however long.
            for hop in range(REDIRECTS + 1):
                if not self._allows(request.url):
                    raise refuse(f"after a redirect, {NOT_LISTED}" if hop else NOT_LISTED)
                response = await client.send(request, stream=True)
                try:
                    if response.is_success:
                        # Unpacking would have no bound, so none was offered.
                        coding = response.headers.get("Content-Encoding", "")
                        if coding.lower() in CODINGS:
                            raise refuse(f"its server compressed it with {coding}, unasked")
                        return await downloads.read(url, response)
                finally:
                    await response.aclose()
                    # It is in a cycle with its stream, and both hold what the socket read ahead.
                    response.stream, response.extensions = httpx.ByteStream(b""), {}
                if response.next_request is None:
                    raise refuse(f"its server answered {response.status_code}")
                request = response.next_request
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise refuse(f"{type(error).__name__}: {error!s:.200}") from None
        raise refuse(f"it is redirected more than {REDIRECTS} times")

    def _allows(self, url: httpx.URL) -> bool:
        usual = {"http": 80, "https": 443}.get(url.scheme)
        if usual is None or not 0 < (port := url.port or usual) < 1 << 16:
            return False
        host = url.raw_host.decode("ascii")
        return not self._domains.isdisjoint([host, f"{host}:{port}"])


def _refusal(url: str, cause: str) -> RequestError:
    return InvalidRequestError(f"cannot fetch the image {url[:200]!a}: {cause}", "messages")
