"""Images as people really save them give the pixels that a viewer shows, or say why not."""

import io
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from stanchion.api.pictures.images import FORMATS, StoredImage
from stanchion.api.pictures.sources import read_url
from stanchion.types.errors import InvalidRequestError
from tests.support.vision import data_url, noise, png_chunk, png_of_size, saved

PLAIN = noise(36, 27)


def with_palette(image):
    """`quantize` may merge colours even if it has room for all."""
    colours, indexes = np.unique(np.reshape(image, (-1, 3)), axis=0, return_inverse=True)
    palette = Image.fromarray(indexes.reshape(image.height, image.width).astype(np.uint8))
    palette.putpalette(colours.tobytes())
    return palette


def pixels(source):
    stored = StoredImage(source)
    image = stored.decode()
    assert image.size == stored.size
    return np.asarray(image).astype(int)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_photo_is_set_upright(format, orientation):
    data = saved(PLAIN, format, exif=turned(orientation).tobytes())
    wanted = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert wanted.size == ((27, 36) if 5 <= orientation <= 8 else (36, 27))
    np.testing.assert_array_equal(pixels(data), wanted)
    np.testing.assert_array_equal(pixels(Image.open(io.BytesIO(data))), wanted)


def test_a_png_may_state_its_orientation_after_its_pixels():
    data = saved(PLAIN)
    late = data[:-12] + png_chunk(b"eXIf", turned(6).tobytes()[6:]) + data[-12:]
    np.testing.assert_array_equal(pixels(late), np.rot90(PLAIN, -1))


def test_damaged_notes_do_not_spoil_a_photo():
    assert pixels(saved(PLAIN, "JPEG", exif=b"Exif\0\0broken")).shape == (27, 36, 3)


def test_other_ways_to_store_the_same_pixels_give_them():
    grey, palette = PLAIN.convert("L"), with_palette(PLAIN)
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    for data, wanted in [
        (saved(PLAIN, "BMP"), PLAIN),
        (saved(PLAIN, "WEBP", lossless=True), PLAIN),
        (saved(PLAIN.convert("RGBA")), PLAIN),
        (saved(PLAIN.convert("CMYK"), "TIFF"), PLAIN),
        (saved(PLAIN) + b"a trailer", PLAIN),
        (saved(palette), PLAIN),
        (saved(palette, "GIF", save_all=True, append_images=[noise(36, 27, 1)]), PLAIN),
        (saved(grey), grey.convert("RGB")),
        (saved(deep), grey.convert("RGB")),
        (saved(deep, "TIFF"), grey.convert("RGB")),
    ]:
        np.testing.assert_array_equal(pixels(data), wanted)
    for format in ("JPEG", "MPO"):
        data = saved(PLAIN, format, quality=100, subsampling=0, progressive=True)
        assert abs(pixels(data) - PLAIN).max() <= 4


def test_what_is_transparent_lies_on_white():
    colours = np.asarray(PLAIN)
    alpha = np.random.default_rng(0).integers(0, 256, (27, 36, 1), np.uint8)
    veiled = Image.fromarray(np.dstack([colours, alpha]))
    wanted = np.round(colours * (alpha / 255) + 255 - alpha)
    np.testing.assert_array_equal(pixels(saved(veiled)), wanted)
    palette = with_palette(PLAIN)
    is_clear = np.asarray(palette)[..., None] == palette.getpixel((0, 0))
    for format in ("PNG", "GIF"):
        data = saved(palette, format, transparency=palette.getpixel((0, 0)))
        np.testing.assert_array_equal(pixels(data), np.where(is_clear, 255, colours))


def with_tiles(width, height):
    """A deflated TIFF of nine by nine pixels."""
    tags = {256: 9, 257: 9, 258: 8, 259: 8, 262: 1, 322: width, 323: height, 324: 8, 325: 1}
    entries = (struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return struct.pack("<2sHIH", b"II", 42, 8, len(tags)) + b"".join(entries) + bytes(4)


def with_scans(count):
    data = saved(PLAIN, "JPEG", progressive=True)
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * count + data[-2:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "it is HEIC"),
        (b"\0\0\0\x18ftypisom" + bytes(40), "it is video"),
        (b"\0\0\0\x14ftypjp2 " + bytes(40), "it is JPEG 2000"),
        (b'<?xml version="1.0"?><svg/>', "it is SVG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "unknown kind"),
        (png_of_size(9000, 8000), "9000 by 8000 pixels; the limit"),
        (png_of_size(1, 70_000), "along a side"),
        (png_of_size(60_000, 60_000), "too large"),
        (with_tiles(9008, 8000), "its tiles are 9008 by"),
        (with_tiles(32_000, 16_000), "the limit is"),  # Pillow may refuse it first
        (with_scans(200), "over 100 scans"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_or_enormous_file_is_refused_by_its_header(data, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        StoredImage(data)


FILES = [saved(PLAIN, format) for format in FORMATS]


@pytest.mark.parametrize("data", FILES, ids=FORMATS)
def test_half_a_file_is_refused(data):
    with pytest.raises(InvalidRequestError, match="damaged"):
        pixels(data[: len(data) // 2])


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(FILES), st.integers(0, 300), st.binary(min_size=1, max_size=2))
def test_any_damage_gives_pixels_of_the_stated_size_or_a_refusal(data, place, junk):
    try:
        assert pixels(data[:place] + junk + data[place + len(junk) :]).shape[2] == 3
    except InvalidRequestError as error:
        assert str(error).startswith("it")


def test_base64_may_be_wrapped_escaped_or_unpadded():
    data = bytes(range(256))
    head, text = data_url(data).split(",")
    assert set("+/=") <= set(text)
    for spelled in [
        text[:20] + "\r\n" + text[20:] + "\n",
        text.rstrip("="),
        text.replace("+", "%2B").replace("=", "%3D"),
        text.replace("+", "-").replace("/", "_"),
    ]:
        assert read_url(f"{head},{spelled}", None, 0) == data


@pytest.mark.parametrize("mode, value", [("I", 200), ("I", 200 * 257), ("I;16", 200 * 257)])
def test_wide_integers_keep_their_brightness(mode, value):
    assert StoredImage(Image.new(mode, (2, 2), value)).decode().getpixel((0, 0)) == (200,) * 3


def test_an_image_whose_file_is_closed_is_named(tmp_path):
    Image.new("RGB", (2, 2)).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as unread, Image.open(tmp_path / "a.png") as loaded:
        loaded.load()
    assert StoredImage(loaded).decode().size == (2, 2)
    with pytest.raises(InvalidRequestError, match="its file was closed"):
        StoredImage(unread)
