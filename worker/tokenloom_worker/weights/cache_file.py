"""The weight cache's file format.

Version 1: 16 bytes of magic; the version, and the length and CRC-32 of the header, each a little-endian uint32; the
header, in JSON; then each tensor's bytes, starting on a page. The header lists each tensor's dtype, shape, offset from
the first page after the header, and CRC-32.

A change to this or to the loader's names needs a new version that still opens the old. A new packed layout needs a new
`Device.layout`, so that its entries are rebuilt.
"""

import contextlib
import itertools
import json
import math
import mmap
import struct
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from tokenloom_worker.weights.stored import checksum

VERSION = 1
_MAGIC = b"tokenloom-cache\n"
_START = struct.Struct("<16sIII")
_PAGE = 4096
# Huge pages spare a step most of its TLB misses. Linux keeps a file in them if it is written or read in such pieces.
HUGE_PAGE = 2 << 20


class UnusableError(Exception):
    """The file is damaged, or of another version."""


def write_tensors(file: BinaryIO, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> None:
    """The header is written last, so that a device's tensor crosses to the host once. Until then it is blank.

    `file` should have a buffer of `HUGE_PAGE`.
    """
    listed, offset = {}, 0
    for name, tensor in tensors.items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        listed[name] = {"dtype": dtype, "shape": tensor.shape, "offset": offset, "crc": 2**32 - 1}
        offset = _next_page(offset + tensor.nbytes)
    content = {"notes": notes, "tensors": listed}
    room = len(json.dumps(content))  # with checksums of the most digits
    file.write(bytes(_START.size + room))
    for name, tensor in tensors.items():
        listed[name]["crc"] = checksum(host := tensor.cpu())
        file.write(bytes(-file.tell() % _PAGE))
        data = host.reshape(-1).view(torch.uint8).numpy().data
        cuts = (0, *range(-file.tell() % HUGE_PAGE, len(data), HUGE_PAGE), len(data))
        file.writelines(data[start:end] for start, end in itertools.pairwise(cuts))
    header = json.dumps(content).encode().ljust(room)
    file.seek(0)
    file.write(_START.pack(_MAGIC, VERSION, room, zlib.crc32(header)) + header)


class MappedTensors:
    """Nothing writes to the tensors, so all processes that map one file share its pages."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            magic, version, length, crc = _START.unpack(file.read(_START.size).ljust(_START.size))
            if magic == _MAGIC and version != VERSION:
                raise UnusableError(f"has format version {version}, not {VERSION}")
            if magic != _MAGIC or length > path.stat().st_size or zlib.crc32(header := file.read(length)) != crc:
                raise UnusableError("is damaged")
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # torch wants memory that it could write to
        with contextlib.suppress(AttributeError, OSError):  # not every system has them
            pages.madvise(mmap.MADV_HUGEPAGE)
        content = json.loads(header)
        self.notes: dict[str, Any] = content["notes"]
        self.tensors: dict[str, Tensor] = {}
        self._checksums = [entry["crc"] for entry in content["tensors"].values()]
        for name, entry in content["tensors"].items():
            dtype, count = getattr(torch, entry["dtype"]), math.prod(entry["shape"])
            offset = _next_page(_START.size + length) + entry["offset"]
            if offset + count * dtype.itemsize > len(pages):
                raise UnusableError("is cut short")
            self.tensors[name] = torch.frombuffer(pages, dtype=dtype, count=count, offset=offset).view(entry["shape"])

    def verify(self) -> None:
        """Reads every page, which the first step would have to anyway."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            if list(pool.map(checksum, self.tensors.values())) != self._checksums:
                raise UnusableError("is damaged")


def _next_page(offset: int) -> int:
    return offset + -offset % _PAGE
