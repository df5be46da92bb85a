"""The memory and the threads that decoding takes."""

import asyncio
import json
import subprocess
import sys
import threading

import pytest

from stanchion.api.lanes import Lanes
from stanchion.types import limits

# Prints what each file was expected to take, and what the kernel saw it take.
MEASURE = """
import ctypes, io, json, re
from PIL import Image
from stanchion.api.pictures.images import StoredImage
from stanchion.api.pictures.prompt import Place, TiledImage
from stanchion.models.towers.tower import Size, Tile
libc = ctypes.CDLL(None)
libc.mallopt(-3, 1 << 20)  # as the server does
def status(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
turned = Image.Exif()
turned[274] = 6
for kind, mode, side, options in [
    ("JPEG", "RGB", 64, {}),
    ("JPEG", "RGB", 2000, {}),
    ("JPEG", "RGB", 64, {"exif": turned}),
    ("JPEG", "CMYK", 64, {"progressive": True, "subsampling": 0}),
    ("PNG", "LA", 64, {"exif": turned}),
    ("WEBP", "RGB", 64, {"method": 0}),
]:
    Image.new(mode, (1500, 1500)).save(file := io.BytesIO(), kind, **options)
    tile = Tile((Size(side, side),), Size(64, 64))
    place = Place("image", 1, 1)
    source = TiledImage(place, StoredImage(file.getvalue()), {b"": tile}, Image.BICUBIC)
    libc.malloc_trim(0)
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = status("VmRSS")
    source.pixels()
    print(json.dumps([source.scratch_bytes, status("VmHWM") - before]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_decoding_takes_about_the_memory_that_is_reserved_for_it():
    lines = subprocess.check_output([sys.executable, "-c", MEASURE]).splitlines()
    assert len(lines) == 6
    for reserved, taken in map(json.loads, lines):
        assert reserved / 2 < taken < reserved + (2 << 20)


def test_smaller_images_wait_for_none_of_the_largest():
    async def check():
        lanes, done = Lanes(), threading.Event()
        largest = lanes.for_image(4 * limits.MAX_IMAGE_PIXELS)
        busy = asyncio.gather(*(largest.run(done.wait) for _ in range(8)))
        await asyncio.sleep(0)
        try:
            async with asyncio.timeout(60):
                for pixels in 64 * 64, 4000 * 3000:
                    assert await lanes.for_image(4 * pixels).run(done.is_set) is False
        finally:
            done.set()
            await busy

    asyncio.run(check())
