"""The format of --kv-cache-dir: a file for each page, which any number of servers may share.

A file is HEADER, the CRC-32 of its name and contents, and the contents. It appears by a rename,
and is checked whenever it is read, so there is no lock and no index to fall out of step.
"""

import errno
import os
import re
import secrets
import stat
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

VERSION = 1
HEADER = b"stanchion page %d\n" % VERSION
CHECKSUM_BYTES = 4
OVERHEAD = len(HEADER) + CHECKSUM_BYTES
BLOCK = 4096  # a file takes whole blocks of about this size
OWN_SHELF = re.compile(r"[0-9a-f]{2}")
OWN_FILE = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16})?")  # with the suffix of one being written


class DamagedPageError(OSError):
    pass


def space_for(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


class PageFiles:
    """Its methods may block, and raise OSError. Names are 64 hexadecimal digits."""

    def __init__(self, folder: str) -> None:
        self.root = Path(folder) / f"pages-{os.getuid()}"

    def prepare(self) -> None:
        """Make a folder that only this user can enter, since pages give away their prompts."""
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        status = self.root.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
            raise PermissionError(errno.EPERM, f"{self.root.name} is a link, or another user's")
        if status.st_mode & 0o077:  # Kubernetes opens a volume to its group at each mount
            self.root.chmod(0o700)
        if not os.access(self.root, os.W_OK):
            raise PermissionError(errno.EACCES, f"{self.root.name} is read-only")

    def _path(self, name: str) -> Path:
        return self.root / name[:2] / name

    def touch(self, name: str) -> bool:
        """Whether it is there. If so, it now counts as the most recently used."""
        try:
            os.utime(self._path(name))
        except FileNotFoundError:
            return False
        return True

    def read(self, name: str, size: int) -> bytes:
        with self._path(name).open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if (status.st_uid, status.st_size) == (os.getuid(), OVERHEAD + size):
                head, content = file.read(OVERHEAD), file.readall()
                if head == _head(name, content):
                    return content
        self.remove(name)
        raise DamagedPageError(errno.EIO, "a damaged file was removed")

    def write(self, name: str, content: bytes) -> None:
        path = self._path(name)
        if not path.parent.is_dir():
            self.prepare()
            path.parent.mkdir(0o700, exist_ok=True)
        partial = path.with_suffix(f".{secrets.token_hex(8)}")
        try:
            with open(partial, "xb", opener=lambda at, flags: os.open(at, flags, 0o600)) as file:
                file.write(_head(name, content))
                file.write(content)
            partial.replace(path)
        except OSError:
            partial.unlink(missing_ok=True)
            raise

    def remove(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def remove_all(self, ending: str) -> None:
        for _, _, path in list(self._files()):
            if path.endswith(ending):
                Path(path).unlink(missing_ok=True)

    def shrink_to(self, limit: int) -> None:
        """Remove the least recently used, of whatever model or version."""
        files = sorted(self._files(), reverse=True)
        for _, size, path in files:
            if (limit := limit - size) < 0:
                Path(path).unlink(missing_ok=True)

    def _files(self) -> Iterator[tuple[int, int, str]]:
        for shelf in self.root.glob("*/"):
            if OWN_SHELF.fullmatch(shelf.name):
                for entry in os.scandir(shelf):
                    with suppress(FileNotFoundError):  # another server removed it
                        if OWN_FILE.fullmatch(entry.name) and entry.is_file():
                            status = entry.stat()
                            yield status.st_mtime_ns, space_for(status.st_size), entry.path


def _head(name: str, content: bytes) -> bytes:
    """It guards against damage. Against other users, the folder's mode does."""
    return HEADER + zlib.crc32(content, zlib.crc32(name.encode())).to_bytes(CHECKSUM_BYTES)
