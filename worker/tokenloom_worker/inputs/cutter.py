"""Turns image files into tiles, on a thread beside the step loop and a few images at a time."""

import logging
import struct
from collections.abc import Iterable, Mapping, Sequence
from concurrent import futures

from tokenloom.errors import InternalError, TokenloomError
from tokenloom.protocol.images import PlacedImage
from tokenloom_worker.inputs.model_inputs import Images
from tokenloom_worker.scheduling.plan import Pixels

log = logging.getLogger(__name__)

HELD_IMAGES = 4
_BYTES_PER_PIXEL = 4  # in Pillow, for RGB too

Tiles = Sequence[Pixels]


class Cutter:
    """The scheduler's `TileSource`."""

    def __init__(self, images: Images) -> None:
        from tokenloom.image_files import decode_image

        self._decode = decode_image
        self._images = images
        self._thread = futures.ThreadPoolExecutor(1, "images")
        self._held: dict[bytes, futures.Future[Tiles | TokenloomError]] = {}  # by digest

    def prepare(self, wanted: Iterable[PlacedImage]) -> Mapping[bytes, Tiles | TokenloomError]:
        held, limit = {}, self._images.max_pixels
        for image in wanted:
            if image.digest in self._held:
                held[image.digest] = self._held.pop(image.digest)
            elif image.digest not in held:
                held[image.digest] = self._thread.submit(self._cut, image.data, limit)
            if len(held) == HELD_IMAGES:
                break
        for unwanted in self._held.values():
            unwanted.cancel()
        self._held = held
        return {digest: future.result() for digest, future in held.items() if future.done()}

    def wait(self, seconds: float) -> None:
        """Until another image is ready, at most."""
        futures.wait([each for each in self._held.values() if not each.done()], seconds, futures.FIRST_COMPLETED)

    def cut_blank(self, width: int, height: int) -> Tiles:
        """In the format that takes the most memory to decode, and on the thread whose heap will keep it."""
        tiles = self._thread.submit(self._cut, _blank_webp(width, height), width * height).result()
        if isinstance(tiles, TokenloomError):
            raise tiles
        return tiles

    def _cut(self, data: bytes, max_pixels: int) -> Tiles | TokenloomError:
        rule = self._images.rule
        try:
            image = self._decode(data, max_pixels, "an image")
            tiles = self._images.processor.cut(image)
            grid = rule.token_grid(*image.size)
            expected = [("RGB", *rule.size_of(grid))] * rule.count_tiles(*image.size)
            if [(tile.mode, *tile.size) for tile in tiles] != expected:
                return InternalError(f"the tiles of a {image.width} by {image.height} image are not those of its rule")
            return [Pixels(tile.tobytes(), grid) for tile in tiles]
        except TokenloomError as error:
            return type(error)(str(error))  # without the traceback, whose frames hold the pixels
        except Exception as error:
            log.exception("an image could not be cut into tiles")
            return InternalError(f"preparing an image failed with {type(error).__name__}")


def cutter_bytes(images: Images) -> int:
    """The most host memory that a `Cutter` takes."""
    from tokenloom.image_files import PEAK_BYTES_PER_PIXEL

    rule, pixels = images.rule, max(width * height for width, height in images.dummies)
    tiles = (HELD_IMAGES + 1) * rule.most_tiles * images.tile_pixels * 3  # one more, unwanted, may be under way
    return pixels * PEAK_BYTES_PER_PIXEL + images.processor.scratch_pixels * _BYTES_PER_PIXEL + tiles


def _blank_webp(width: int, height: int) -> bytes:
    """Lossless, and half transparent. It is written by hand, since an encoder would take more memory than decoding."""
    header = [(0x2F, 8), (width - 1, 14), (height - 1, 14), (1, 1), (0, 6)]  # with alpha; no transform, no cache
    codes = [(0b101 | value << 3, 11) for value in (128, 128, 128, 128, 0)]  # one symbol each, so pixels take no bits
    bits = 0
    for value, length in reversed(header + codes):
        bits = bits << length | value
    return struct.pack("<4sI8sI", b"RIFF", 28, b"WEBPVP8L", 16) + bits.to_bytes(16, "little")
