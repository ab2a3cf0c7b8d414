"""Decodes a client's image, alike in router and worker. Only a process that meets an image imports this."""

import contextlib
import io
from collections.abc import Iterator

from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from tokenloom.errors import InvalidArgumentError, quote
from tokenloom.images import MAX_ASPECT_RATIO

PEAK_BYTES_PER_PIXEL = 16  # of a WebP: its decoder's two canvases, the frame that it hands over, and the image
_MAX_SCANS = 1000  # each scan of a JPEG is a pass over all its pixels, and may take just a few bytes
_T = Image.Transpose
_UPRIGHT = {
    2: _T.FLIP_LEFT_RIGHT,
    3: _T.ROTATE_180,
    4: _T.FLIP_TOP_BOTTOM,
    5: _T.TRANSPOSE,
    6: _T.ROTATE_270,
    7: _T.TRANSVERSE,
    8: _T.ROTATE_90,
}


def measure_image(data: bytes, max_pixels: int, field: str) -> tuple[int, int]:
    """Width and height when upright. It decodes every pixel, since nothing less finds a damaged file."""
    with _blaming(field):
        image = _load(data, max_pixels, field)
        return image.size[::-1] if _orientation(image) > 4 else image.size


def decode_image(data: bytes, max_pixels: int, field: str) -> Image.Image:
    """Upright and in RGB, on white where it is transparent. Of an animation, the first frame."""
    with _blaming(field):
        image: Image.Image = _load(data, max_pixels, field)
        turn = _UPRIGHT.get(_orientation(image))
        # One conversion a statement, so that each frees the copy before it.
        if image.mode.startswith("I"):  # 16 bits of grey, which converting would clip
            image = image.point(lambda value: value / 257 + 0.5).convert("L")
        if image.has_transparency_data:
            image = image.convert("RGBA")
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        image = image.convert("RGB")
        return image if turn is None else image.transpose(turn)


def _load(data: bytes, max_pixels: int, field: str) -> ImageFile.ImageFile:
    image = _read_header(data, field)
    size = f"{field} is {image.width} by {image.height} pixels"
    if image.width * image.height > max_pixels:
        raise InvalidArgumentError(f"{size}; at most {max_pixels} in all are allowed (--max-image-pixels)")
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise InvalidArgumentError(f"{size}; one side may be at most {MAX_ASPECT_RATIO} times the other")
    image.load()
    return image


def _read_header(data: bytes, field: str) -> ImageFile.ImageFile:
    """By signature, so that no other of Pillow's readers ever sees a client's bytes."""
    if data.startswith(b"\x89PNG"):
        return PngImagePlugin.PngImageFile(io.BytesIO(data))
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        return WebPImagePlugin.WebPImageFile(io.BytesIO(data))
    if not data.startswith(b"\xff\xd8\xff"):
        found = f"starts with {data[:12]!r}" if data else "is empty"
        raise InvalidArgumentError(f"{field} {found}; it must be the bytes of a PNG, JPEG or WebP file")
    if data.count(b"\xff\xda") > _MAX_SCANS:
        raise InvalidArgumentError(f"{field} is a JPEG of more than {_MAX_SCANS} scans; save it with fewer")
    return JpegImagePlugin.JpegImageFile(io.BytesIO(data))


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # damaged metadata leaves the picture as it is, as in a viewer
        return 1
    return int(value) if value in _UPRIGHT else 1


@contextlib.contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except (InvalidArgumentError, MemoryError):
        raise
    except Exception as error:  # Pillow has no one type for this
        raise InvalidArgumentError(f"{field} is damaged and cannot be decoded: {quote(str(error), 100)}") from None
