import io
import random
import struct
import zlib

import numpy as np
import pytest
import transformers
from PIL import Image
from transformers.models.idefics3 import image_processing_pil_idefics3 as theirs

from tests.support.vision import picture, their_pixels
from tokenloom.errors import InvalidArgumentError
from tokenloom.image_files import decode_image, measure_image
from tokenloom.protocol.images import ImageRule

LIMIT = 10_000
KINDS = [
    *({"mode": mode} for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
    {"mode": "P", "transparency": 7},
    *({"format": "JPEG", "mode": mode} for mode in ("RGB", "L", "CMYK")),
    {"format": "JPEG", "progressive": True},
    *({"format": "WEBP", "mode": mode} for mode in ("RGB", "RGBA")),
    *({"format": "JPEG", "orientation": turn} for turn in range(1, 10)),
    *({"format": format, "mode": "RGBA", "orientation": 6} for format in ("PNG", "WEBP")),
]


def claiming(width, height):
    """A small PNG whose header promises this size."""
    data, header = picture(), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def with_chunks(kind, content, count):
    chunk = struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
    return picture()[:33] + chunk * count + picture()[33:]


def with_segments(content, count):
    segment = b"\xff\xe1" + struct.pack(">H", len(content) + 2) + content
    return b"\xff\xd8" + segment * count + picture(format="JPEG")[2:]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_kind_of_file_decodes_to_the_pixels_that_transformers_gets(kind):
    data = picture(**kind)
    expected = their_pixels(data)
    assert np.array_equal(decode_image(data, LIMIT, "x"), expected)
    assert measure_image(data, LIMIT, "x") == expected.shape[1::-1]


def test_16_bits_of_grey_are_scaled_and_not_clipped():
    Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)).save(file := io.BytesIO(), "PNG")
    assert np.array(decode_image(file.getvalue(), LIMIT, "x"))[0, :, 1].tolist() == [0, 100, 255]


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "is empty"),
        (b"https://example.com/cat.png", "PNG, JPEG or WebP"),
        (picture(format="GIF"), "starts with b'GIF8"),
        *((picture(format=format)[:-300], "is damaged") for format in ("PNG", "JPEG", "WEBP")),
        (b"\x89PNG" + bytes(40), "is damaged"),
        (picture(101, 100), "101 by 100 pixels; at most 10000"),
        (claiming(100_000, 100_000), "100000 by 100000 pixels"),
        (picture(1, 101), "at most 100 times"),
        (picture(format="JPEG") + b"\xff\xda" * 1000, "more than 1000 scans"),
        (with_segments(b"Exif\0\0", 33), "more than 32 EXIF segments"),
        (with_segments(b"", 50_000), "too many chunks or segments"),
        (with_chunks(b"prIv", b"", 70_000), "too many chunks or segments"),
        (with_chunks(b"iCCP", b"a\0\0" + zlib.compress(bytes(1 << 19)), 65), "more than 64 iCCP chunks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_field_and_the_cause(data, complaint):
    for read in (measure_image, decode_image):
        with pytest.raises(InvalidArgumentError, match=f"^field .*{complaint}"):
            read(data, LIMIT, "field")


@pytest.mark.parametrize(("edge", "tile"), [(2048, 512), (1456, 364), (1536, 384), (512, 512), (700, 300), (75, 25)])
def test_the_grid_is_that_of_transformers_and_never_past_its_bound(edge, tile):
    rule = ImageRule(token="", token_id=0, tile_tokens=1, tile_size=tile, longest_edge=edge)
    oracle, draw = transformers.Idefics3ImageProcessorPil(), random.Random(0).randint
    oracle.resize = lambda image, size, resample: (size.height // tile, size.width // tile)
    for width, height in [(9, 9), (400, 100), (100, 200), *((draw(50, 5000), draw(50, 5000)) for _ in range(3000))]:
        scaled = theirs.get_resize_output_image_size(np.empty((0, height, width)), edge)
        expected = oracle.resize_for_vision_encoder(np.empty((0, *scaled)), tile)
        if min(expected):  # transformers fails on the others
            assert rule.grid(width, height) == (expected if max(expected) > 1 else (0, 0))
        assert rule.count_tiles(width, height) <= rule.most_tiles
