"""Decodes a client's image, alike in router and worker. Only a process that meets an image imports this."""

import contextlib
import io
import warnings
from collections.abc import Iterable, Iterator

from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from tokenloom.errors import InvalidArgumentError, quote
from tokenloom.protocol.images import MAX_ASPECT_RATIO

PEAK_BYTES_PER_PIXEL = 16  # of a WebP: its decoder's two canvases, the frame that it hands over, and the image
_MAX_READS = 1 << 17  # Pillow walks a file's chunks in Python, with about three reads for each
# Parts that may take just a few bytes, and cost a pass over all the pixels, over all the metadata, or a megabyte.
_COSTLY_IN_JPEG = ((b"\xff\xda", 1000, "scans"), (b"Exif\0\0", 32, "EXIF segments"))
_COSTLY_IN_PNG = tuple((mark, 64, f"{mark.decode()} chunks") for mark in (b"iCCP", b"zTXt", b"iTXt"))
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

warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")  # or each damaged EXIF tag is a line in the log


class _File(io.BytesIO):
    """Refuses a file of too many parts."""

    def __init__(self, data: bytes, field: str, costly: Iterable[tuple[bytes, int, str]]) -> None:
        super().__init__(data)
        self._field, self._reads = field, 0
        for mark, most, parts in costly:
            if data.count(mark) > most:
                raise InvalidArgumentError(f"{field} has more than {most} {parts}; save it with fewer", param=field)

    def read(self, size: int | None = -1) -> bytes:
        self._reads += 1
        if self._reads > _MAX_READS:
            raise InvalidArgumentError(
                f"{self._field} is cut into too many chunks or segments; save it with fewer", param=self._field
            )
        return super().read(size)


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
        raise InvalidArgumentError(f"{size}; at most {max_pixels} in all are allowed (--max-image-pixels)", param=field)
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise InvalidArgumentError(f"{size}; one side may be at most {MAX_ASPECT_RATIO} times the other", param=field)
    image.load()
    return image


def _read_header(data: bytes, field: str) -> ImageFile.ImageFile:
    """By signature, so that no other of Pillow's readers ever sees a client's bytes."""
    if data.startswith(b"\x89PNG"):
        return PngImagePlugin.PngImageFile(_File(data, field, _COSTLY_IN_PNG))
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        return WebPImagePlugin.WebPImageFile(io.BytesIO(data))
    if not data.startswith(b"\xff\xd8\xff"):
        found = f"starts with {data[:12]!r}" if data else "is empty"
        raise InvalidArgumentError(f"{field} {found}; it must be the bytes of a PNG, JPEG or WebP file", param=field)
    return JpegImagePlugin.JpegImageFile(_File(data, field, _COSTLY_IN_JPEG))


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
        raise InvalidArgumentError(
            f"{field} is damaged and cannot be decoded: {quote(str(error), 100)}", param=field
        ) from None
