"""Where an image's bytes come from. Only what the flags allow is ever read."""

import base64
import binascii
import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from stanchion.types import checks, limits
from stanchion.types.errors import InvalidRequestError

FETCHED = "fetched"  # in a part, the bytes behind its link. No JSON value is of that type.
URL_SAFE = bytes.maketrans(b"-_", b"+/")
ESCAPES = "%2B", "%2b", "%2F", "%2f", "%3D", "%3d"
LONGEST_FILE_URL = 1 << 14
TOO_LARGE = f"a request's files and downloads may hold {limits.MAX_MEDIA_BYTES:,} bytes in all"
NOT_LISTED = "its host is not among the server's --allowed-media-domains"


def source_of(part: Mapping[str, Any]) -> object:
    """In a sound part of any API: a URL, a file's bytes, or a Pillow image."""
    if isinstance(part.get(FETCHED), bytes):
        return part[FETCHED]
    keys = "image_url", "source", "image", "image_pil"
    given = next((part[key] for key in keys if part.get(key) is not None), None)
    if not isinstance(given, Mapping):
        return given
    if given.get("type") == "base64" and isinstance(given.get("data"), str):
        return f"data:;base64,{given['data']}"
    return given.get("url")


def is_link(source: object) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


def read_url(url: str, folder: Path | None, room: int) -> bytes:
    """A file may lie in `folder`, and take `room` bytes. Raises InvalidRequestError."""
    if is_link(url):  # those that are allowed have been fetched
        raise InvalidRequestError(NOT_LISTED)
    scheme, _, rest = checks.text("its URL", url).lstrip().partition(":")
    if scheme.lower() == "data":
        return _read_data(rest)
    if scheme.lower() != "file":
        raise checks.refuse("its URL", "a data:, file:, http: or https: URL", url)
    if folder is None:
        raise InvalidRequestError("files are read only with --allowed-local-media-path")
    if len(rest) > LONGEST_FILE_URL:
        raise InvalidRequestError("its file's name is too long")
    return _read_file(rest, folder, room)


def _read_data(rest: str) -> bytes:
    """Its stated type is often wrong, so the bytes decide."""
    header, _, text = rest.partition(",")
    if not header.lower().endswith(";base64"):
        raise InvalidRequestError("a data: URL must have the form data:image/png;base64,...")
    # Encoders wrap lines, escape, leave out the padding, or use the alphabet for URLs.
    for escape in ESCAPES:
        text = text.replace(escape, unquote(escape))
    data = text.encode().translate(URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except binascii.Error:
        raise InvalidRequestError("its base64 is damaged or cut short") from None


def _read_file(rest: str, folder: Path, room: int) -> bytes:
    name = unquote(rest.removeprefix("//localhost").removeprefix("//"))
    # Links are followed first. The refusal does not tell whether a file outside exists.
    path = Path(os.path.realpath(name)) if name.startswith("/") and "\0" not in name else None
    # After a loop of links, realpath follows no more of them, though `..` still cancels the loop.
    if path is None or not path.is_relative_to(folder) or os.path.realpath(path) != str(path):
        raise InvalidRequestError("its file is not within --allowed-local-media-path")
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise InvalidRequestError("it is not a regular file")
        if status.st_size > room:
            raise InvalidRequestError(TOO_LARGE)
        with path.open("rb") as file:
            return file.read(status.st_size)
    except OSError as error:
        raise InvalidRequestError(f"its file cannot be read: {error.strerror}") from None
