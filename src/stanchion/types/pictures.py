"""Pictures, as a vision tower takes them."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Picture:
    """An image, or one tile of it. The tower sees it whole, and gives a row for each token."""

    digest: bytes  # of all that decides those rows
    tokens: int
    height: int
    width: int
    pixels: bytes  # RGB, row by row; empty until its PixelSource has been read


@dataclass(frozen=True, slots=True)
class Placement:
    """A picture in a prompt, where it stands for `picture.tokens` placeholders."""

    position: int
    picture: Picture


class PixelSource(Protocol):
    """An image that is decoded only once its request has been given the memory."""

    @property
    def held_bytes(self) -> int:
        """Its file, and its pictures' pixels."""

    @property
    def scratch_bytes(self) -> int:
        """The most that it takes beside those, while `pixels` runs."""

    def pixels(self) -> dict[bytes, bytes]:
        """Those of each of its pictures, by digest. Slow. Raises InvalidRequestError."""
