"""Reads an image with Pillow: first its size alone, and later its pixels, upright and in RGB."""

import hashlib
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.TiffImagePlugin import TILELENGTH, TILEWIDTH, TiffImageFile

from stanchion.models.towers.tower import Size
from stanchion.types import limits
from stanchion.types.errors import InvalidRequestError

# Pillow knows many more, and gives some of them to other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# What people send instead, by bytes near the start.
OTHER_FILES = {
    b"ftyphei": "HEIC",
    b"ftypmif1": "HEIF",
    b"ftypavi": "a damaged AVIF",
    b"<svg": "SVG",
    b"%PDF": "PDF",
    b"<html": "a web page",
    b"<!DOCTYPE html": "a web page",
    b"ftypM4A": "audio",
    b"WAVEfmt": "audio",
    b"ftypjp2": "JPEG 2000",
    b"ftyp": "video",
    b"\x1a\x45\xdf\xa3": "video",
}
# For each EXIF orientation, what sets it upright. From 5 on, the sides change places.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Each scan of a JPEG passes over the whole image, and may take only a few bytes. Ten are usual.
SCAN_HEADERS = [b"\xff\xda\0%c" % (6 + 2 * components) for components in range(1, 5)]
MAX_SCANS = 100
PIXEL_BYTES = 4  # Pillow pads RGB
TOO_LARGE = (
    f"the limit is {limits.MAX_IMAGE_PIXELS:,} pixels, and {limits.MAX_IMAGE_SIDE:,} along a side"
)


class StoredImage:
    """A file's bytes, or a caller's own image. Both steps raise InvalidRequestError."""

    def __init__(self, source: bytes | Image.Image) -> None:
        self._source = source
        with _reading():
            image = self._open()
            width, height = image.size
            pixels, scans = _checked_cost(image, source)
            self._orientation = _orientation(image, source)
            self.decoding_bytes = pixels * _pixel_bytes(image, scans, self._orientation)
            self.size = Size(height, width) if self._orientation >= 5 else Size(width, height)
        self.held_bytes = len(source) if isinstance(source, bytes) else 0
        content = source if isinstance(source, bytes) else self.decode().tobytes()
        self.digest = hashlib.sha256(content).digest() + repr((type(source), self.size)).encode()

    def decode(self) -> Image.Image:
        """An animation gives its first frame."""
        with _reading():
            image = _in_rgb(self._open())
            turn = TURNS.get(self._orientation)
            return image if turn is None else image.transpose(turn)

    def _open(self) -> Image.Image:
        if not isinstance(self._source, bytes):
            return self._source
        try:
            return Image.open(io.BytesIO(self._source), formats=FORMATS)
        except UnidentifiedImageError:
            start = self._source[:256]
            known = (kind for signature, kind in OTHER_FILES.items() if signature in start)
            kind = next(known, "damaged, or of an unknown kind" if start else "empty")
            raise InvalidRequestError(f"it is {kind}; send one of {', '.join(FORMATS)}") from None


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (InvalidRequestError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise InvalidRequestError(f"it is too large; {TOO_LARGE}") from None
    except Exception as error:  # decoders meet a damaged file with any kind of error
        cause = f": {error!s:.200}" if str(error) else ", or its file was closed before it was read"
        raise InvalidRequestError(f"it is damaged{cause}") from None


def _checked_cost(image: Image.Image, source: bytes | Image.Image) -> tuple[int, int]:
    """Its pixels and scans. A thread that decodes cannot be stopped, so they are bounded first."""
    sizes = {"it is": image.size}
    if isinstance(image, TiffImageFile):
        sizes["its tiles are"] = image.tag_v2.get(TILEWIDTH, 1), image.tag_v2.get(TILELENGTH, 1)
    for subject, (width, height) in sizes.items():
        is_long = max(width, height) > limits.MAX_IMAGE_SIDE
        if is_long or not 0 < width * height <= limits.MAX_IMAGE_PIXELS:
            raise InvalidRequestError(f"{subject} {width} by {height} pixels; {TOO_LARGE}")
    jpeg = source if isinstance(source, bytes) and image.format in ("JPEG", "MPO") else b""
    if (scans := sum(map(jpeg.count, SCAN_HEADERS))) > MAX_SCANS:
        raise InvalidRequestError(f"it is a JPEG of over {MAX_SCANS} scans")
    return max(width * height for width, height in sizes.values()), scans


def _pixel_bytes(image: Image.Image, scans: int, orientation: int) -> int:
    """At the peak of `decode`. Beside the result there may be a decoder's buffers, and copies."""
    if image.format in ("WEBP", "AVIF"):
        return 4 * PIXEL_BYTES
    is_one_pass = image.format in ("PNG", "BMP") or (image.format == "JPEG" and scans == 1)
    if is_one_pass and image.mode == "RGB" and not image.has_transparency_data:
        return PIXEL_BYTES * (1 + (orientation in TURNS))
    return 3 * PIXEL_BYTES


def _orientation(image: Image.Image, source: bytes | Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    if image.format == "PNG" and isinstance(source, bytes) and (late := _png_exif(source)):
        image.info.setdefault("exif", late)
    try:
        # A PNG's own method would decode all its pixels, to reach the chunks that follow them.
        stated = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # viewers show a photo whose notes are damaged
        return 1
    return int(stated) if stated in TURNS else 1


def _png_exif(data: bytes) -> bytes:
    start = data.rfind(b"eXIf")
    end = start + 4 + int.from_bytes(data[start - 4 : start])
    is_chunk = start > 0 and zlib.crc32(data[start:end]).to_bytes(4) == data[end : end + 4]
    return data[start + 4 : end] if is_chunk else b""


def _in_rgb(image: Image.Image) -> Image.Image:
    image.load()
    if image.mode == "F":
        raise InvalidRequestError("its pixels are floats, with no fixed range; send 8 or 16 bits")
    # Pillow's conversion would clip these to white. Plain `I` is also what it widens 8 bits to.
    is_wide = image.mode == "I" and cast(int, image.getextrema()[1]) > 255
    if is_wide or image.mode.startswith("I;"):
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if image.has_transparency_data:
        white = Image.new("RGB", image.size, "white")
        clear = image if image.mode == "RGBA" else image.convert("RGBA")
        white.paste(clear, mask=clear)
        return white
    return image if image.mode == "RGB" else image.convert("RGB")
