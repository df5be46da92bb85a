"""Turns a prompt with images into tokens, with each picture's place and each token's coordinates.

Only the images' sizes are needed for that, so a request is checked and counted before any pixel is
decoded.
"""

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import PIL
from PIL import Image

from stanchion.api.pictures.fetch import Fetcher
from stanchion.api.pictures.images import PIXEL_BYTES, StoredImage
from stanchion.api.pictures.sources import read_url, source_of
from stanchion.engine.admission import Encoded
from stanchion.engine.engine import Engine
from stanchion.models.config import ModelConfig
from stanchion.models.towers import build_tower
from stanchion.models.towers.tower import Size, Tile, Tower
from stanchion.text.attachments import Attachment, Placeholder
from stanchion.text.chat import Prompt
from stanchion.types import checks, limits
from stanchion.types.errors import InvalidRequestError
from stanchion.types.pictures import Picture, Placement
from stanchion.types.step import AXES

log = logging.getLogger(__name__)


class Place(NamedTuple):
    """Names an image in errors. Its number helps where the field is a translated request's."""

    field: str
    number: int
    total: int


@dataclass(frozen=True, slots=True)
class TiledImage:
    """The PixelSource for one image."""

    place: Place
    image: StoredImage
    tiles: dict[bytes, Tile]  # by their pictures' digests
    resample: int

    @property
    def held_bytes(self) -> int:
        pixels = sum(tile.size.width * tile.size.height for tile in self.tiles.values())
        return self.image.held_bytes + 3 * pixels

    @property
    def scratch_bytes(self) -> int:
        """Pillow resizes the width first, and then the height."""
        resizings = {
            pair
            for tile in self.tiles.values()
            for pair in pairwise((self.image.size, *tile.steps))
        }
        pixels = sum(new.width * (old.height + new.height) for old, new in resizings)
        return self.image.decoding_bytes + PIXEL_BYTES * pixels

    def pixels(self) -> dict[bytes, bytes]:
        with _naming(self.place):
            resized: dict[tuple[Size, ...], Image.Image] = {(): self.image.decode()}

        def after(steps: tuple[Size, ...]) -> Image.Image:
            """Not recursive: a cycle would keep the images until a garbage collection."""
            for done, size in enumerate(steps):
                if steps[: done + 1] not in resized:
                    resized[steps[: done + 1]] = resized[steps[:done]].resize(size, self.resample)
            return resized[steps]

        return {digest: after(t.steps).crop(t.box).tobytes() for digest, t in self.tiles.items()}


class PicturePrompts:
    """It never changes, so any thread may use it."""

    def __init__(self, engine: Engine, tower: Tower) -> None:
        self._tower, self._tokenizer = tower, engine.text.tokenizer
        self._admission, self._most = engine.admission, engine.config.max_images
        domains = engine.config.allowed_media_domains
        self.fetcher = Fetcher(domains, self.check_count) if domains else None
        folder = engine.config.allowed_local_media_path
        self._folder = Path(folder).resolve() if folder else None
        spelling = (self._tokenizer.piece(tower.wrapper.get(key, int)) for key in tower.spelling)
        self.placeholder = Placeholder(self._tokenizer.piece(tower.placeholder), "".join(spelling))

    @classmethod
    def of(cls, engine: Engine) -> Self | None:
        """None if the model is served without images."""
        tower = build_tower(ModelConfig(engine.worker_config.model.config))
        if tower and tower.placeholder not in engine.text.tokenizer.added_tokens:
            log.warning("Only text is served, since the tokenizer lacks the token for an image")
            return None
        return cls(engine, tower) if tower else None

    def check_count(self, images: int) -> None:
        if images > self._most:
            problem = f"the prompt has {images} images; --limit-mm-per-prompt allows {self._most}"
            raise InvalidRequestError(problem, "messages")

    def encode(
        self, prompt: Prompt, tokenize: Callable[[str], list[int]], settings: Mapping[str, Any]
    ) -> Encoded:
        """`settings` are a request's own mm_processor_kwargs."""
        total, numbers = sum(1 for attachment in prompt.images if attachment), count(1)
        self.check_count(total)
        tower = type(self._tower)(self._tower.text, settings) if settings else self._tower
        token = self.placeholder.token
        first, *texts = prompt.text.split(token, len(prompt.images))
        written, sources = [first], dict[bytes, TiledImage]()
        pictures: list[Picture | None] = []  # for each placeholder that is written
        room, tokens = limits.MAX_MEDIA_BYTES, 0
        for attachment, text in zip(prompt.images, texts, strict=True):
            if attachment is None:
                pictures.append(None)
                written += [token, text]
                continue
            place = Place(attachment.name, next(numbers), total)
            with _naming(place):
                image = self._open(attachment, room)
                layout = tower.layout(image.size)
                tiles = {_digest(image, part): part for part in layout if isinstance(part, Tile)}
                if settings:
                    self._check_tiles(len(tiles), image.size)
                own = [self._picture(digest, tile.size) for digest, tile in tiles.items()]
            room, tokens = room - image.held_bytes, tokens + sum(each.tokens for each in own)
            self._check_length(tokens)
            sources[image.digest] = TiledImage(place, image, tiles, tower.resample)
            pictures += own
            written += [*map(self._spell, layout), text]
        ids, placements = self._expand(tokenize("".join(written)), pictures)
        ranges = [(each.position, each.position + each.picture.tokens) for each in placements]
        return Encoded(
            ids,
            joined=ranges if tower.is_joined else (),
            coordinates=self._coordinates(len(ids), placements) if tower.has_coordinates else b"",
            pictures=placements,
            pixel_sources=list(sources.values()),
        )

    def _open(self, attachment: Attachment, room: int) -> StoredImage:
        source = source_of(attachment.part)
        if isinstance(source, str):
            source = read_url(source, self._folder, room)
        if not isinstance(source, bytes | Image.Image):
            raise checks.refuse("it", "given by a URL, or as base64", attachment.part)
        return StoredImage(source)

    def _picture(self, digest: bytes, size: Size) -> Picture:
        """Its pixels come later."""
        columns, rows = self._tower.grid(size)
        self._check_length(columns * rows)
        if columns * rows > self._tower.max_tokens:
            raise InvalidRequestError(
                f"it takes {columns * rows} tokens, and the server's --mm-processor-kwargs "
                f"leave room for {self._tower.max_tokens}"
            )
        return Picture(digest, columns * rows, size.height, size.width, b"")

    def _check_tiles(self, count: int, size: Size) -> None:
        """A request's settings may not cost more than the server's."""
        if count > 1 and count > (most := sum(type(p) is Tile for p in self._tower.layout(size))):
            raise InvalidRequestError(
                f"it takes {count} tiles, and the server's --mm-processor-kwargs allow it {most}"
            )

    def _check_length(self, tokens: int) -> None:
        if tokens > self._admission.max_length:
            raise self._admission.too_long(f"the images take {tokens} or more", "messages")

    def _spell(self, part: str | int | Tile) -> str:
        if isinstance(part, Tile):
            return self.placeholder.token
        return part if isinstance(part, str) else self._tokenizer.piece(part)

    def _expand(
        self, short: list[int], pictures: Sequence[Picture | None]
    ) -> tuple[list[int], list[Placement]]:
        """Repeats each picture's one placeholder for all its tokens."""
        ids, placements, pending = list[int](), list[Placement](), iter(pictures)
        for token in short:
            picture = next(pending, None) if token == self._tower.placeholder else None
            if picture:
                placements.append(Placement(len(ids), picture))
            ids += [token] * (picture.tokens if picture else 1)
        if any(pending):
            raise InvalidRequestError("the tokenizer has lost an image's placeholder", "messages")
        return ids, placements

    def _coordinates(self, length: int, placements: Sequence[Placement]) -> bytes:
        """Time, row and column. Text has one number for all three, and a picture's count from where
        the text had come to. What follows it goes on from the largest.
        """
        coordinates = np.empty((length, AXES), np.int32)
        done = reached = 0
        for placement in placements:
            start, picture = placement.position, placement.picture
            coordinates[done:start] = np.arange(reached, reached + start - done)[:, None]
            reached, done = reached + start - done, start + picture.tokens
            columns, rows = self._tower.grid(Size(picture.width, picture.height))
            coordinates[start:done] = reached + np.indices((1, rows, columns)).reshape(AXES, -1).T
            reached += max(rows, columns)
        coordinates[done:] = np.arange(reached, reached + length - done)[:, None]
        return coordinates.tobytes()


def _digest(image: StoredImage, tile: Tile) -> bytes:
    """Pages on a disk may outlive the Pillow that made their pixels."""
    return hashlib.sha256(image.digest + f"{tile}{PIL.__version__}".encode()).digest()


@contextmanager
def _naming(place: Place) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        image = f"image {place.number} of {place.total}," if place.total > 1 else "the image"
        raise type(error)(f"{image} in {place.field}: {error}", place.field) from None
