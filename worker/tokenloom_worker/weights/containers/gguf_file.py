"""The header of a GGUF file: its metadata, and where each tensor lies.

The `gguf` package defines the types and their values. Its reader is not used: it makes several numpy arrays of every
token, which takes many seconds, and it needs the whole file, where a header can be read before a download.
"""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tokenloom.errors import StartupError, quote
from tokenloom.sizes import format_size
from tokenloom_worker.weights.source import refuse_lfs_pointer

MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# Each is many times what published models have.
_LARGEST_HEADER, _LONGEST_LIST, _MOST_ENTRIES, _MOST_DIMENSIONS = 128 << 20, 1 << 22, 1 << 16, 4
_FIRST_READ = 1 << 20
_LOOKALIKES = {
    (b"lmgg", b"fmgg", b"tjgg"): "is in GGML, the format before GGUF; download a GGUF file of the model",
    (b"PK\x03\x04",): "is a zip archive or a PyTorch file, not GGUF",
    (b"<!DO", b"<!do", b"<htm"): "is a web page, not GGUF; download the file itself",
}


class RandomAccess(Protocol):
    """A file on this machine, or one that is yet to be downloaded."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    @property
    def path(self) -> Path:
        """It need not exist before `download`."""

    def read(self, offset: int, count: int) -> bytes: ...

    def download(self) -> None: ...


@dataclass(frozen=True)
class GgufTensor:
    name: str
    type: str  # such as F16 or Q4_K
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    file: RandomAccess
    offset: int
    block: tuple[int, int]  # its values, and its bytes

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def bytes_of(self, values: int) -> int:
        return values // self.block[0] * self.block[1]

    def read(self, start: int, stop: int) -> np.ndarray:
        """The bytes of these values, which begin and end blocks."""
        return np.frombuffer(self.file.read(self.offset + self.bytes_of(start), self.bytes_of(stop - start)), np.uint8)

    def dequantize(self, rows: np.ndarray) -> np.ndarray:
        """From [rows, bytes] to float32."""
        import gguf

        with np.errstate(all="ignore"):
            return gguf.quants.dequantize(rows, gguf.GGMLQuantizationType[self.type])


@dataclass(frozen=True)
class Header:
    values: Mapping[str, Any]
    tensors: Mapping[str, GgufTensor]


def read_header(file: RandomAccess) -> Header:
    cursor = _Cursor(file)
    _require_gguf(file, cursor.buffer)
    cursor.at = 8
    tensor_count, value_count = cursor.count("tensors", _MOST_ENTRIES), cursor.count("keys", _MOST_ENTRIES)
    values = {cursor.string(): cursor.value(cursor.scalar("I")) for _ in range(value_count)}
    entries = [(cursor.string(), cursor.shape(), cursor.scalar("I"), cursor.scalar("Q")) for _ in range(tensor_count)]
    alignment = values.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.damaged(f"general.alignment is {quote(str(alignment))}, not a power of 2")
    start = cursor.at + -cursor.at % alignment
    tensors = {name: _tensor(cursor, name, shape, kind, start + offset) for name, shape, kind, offset in entries}
    if len(values) < value_count or len(tensors) < tensor_count:
        raise cursor.damaged("two keys or two tensors have one name")
    end = start
    for tensor in sorted(tensors.values(), key=lambda tensor: tensor.offset):
        if not end <= tensor.offset < end + alignment:  # as a wrong type or shape would make it
            raise cursor.damaged(f"{quote(tensor.name)} does not begin where the type and shape before it say")
        end = tensor.offset + tensor.bytes_of(tensor.count)
    if tensors and end > file.size:
        raise StartupError(
            f"{file.name} is cut short: it has {file.size} bytes, and its tensors need {end}; download it again"
        )
    return Header(values, tensors)


def _require_gguf(file: RandomAccess, start: bytes) -> None:
    refuse_lfs_pointer(file.name, start)
    if not start.startswith(MAGIC):
        causes = (cause for marks, cause in _LOOKALIKES.items() if start.lstrip().startswith(marks))
        other = "is a safetensors file; give the folder that holds it and config.json" if start[8:10] == b'{"' else ""
        unknown = "is not a GGUF file; give one, or the folder that holds config.json"
        raise StartupError(f"{file.name} {other or next(causes, unknown) if start else 'is empty; download it again'}")
    if len(start) >= 8 and (version := int.from_bytes(start[4:8], "little")) not in _VERSIONS:
        found = "for big-endian machines" if int.from_bytes(start[4:8], "big") in _VERSIONS else f"of version {version}"
        raise StartupError(f"{file.name} is a GGUF file {found}; little-endian files of version 2 or 3 can be read")


def _tensor(cursor: "_Cursor", name: str, shape: tuple[int, ...], kind: int, offset: int) -> GgufTensor:
    import gguf

    try:
        known = gguf.GGMLQuantizationType(kind)
    except ValueError:
        raise StartupError(
            f"{cursor.file.name} stores {quote(name)} in type {kind}, which the gguf package does not know; "
            "download another quantization of the model, such as Q4_K_M"
        ) from None
    block = gguf.GGML_QUANT_SIZES[known]
    if not all(shape) or shape[-1] % block[0]:
        raise cursor.damaged(f"{quote(name)} is {list(shape)}, which does not make whole blocks of {known.name}")
    return GgufTensor(name, known.name, shape, cursor.file, offset, block)


class _Cursor:
    def __init__(self, file: RandomAccess) -> None:
        self.file, self.at = file, 0
        self.buffer = bytes(file.read(0, min(file.size, _FIRST_READ)))

    def scalar(self, code: str) -> Any:
        [value] = struct.unpack(f"<{code}", self._take(struct.calcsize(code)))
        return float(str(np.float32(value))) if code == "f" else value  # 1e-05 as it was written, not 9.99999e-06

    def count(self, what: str, most: int) -> int:
        count: int = self.scalar("Q")
        if count > most:
            raise self.damaged(f"it claims {count} {what}, where at most {most} are plausible")
        return count

    def string(self) -> str:
        return self._take(_LENGTH.unpack(self._take(8))[0]).decode(errors="replace")

    def shape(self) -> tuple[int, ...]:
        if not 0 < (dimensions := self.scalar("I")) <= _MOST_DIMENSIONS:
            raise self.damaged(f"a tensor has {dimensions} dimensions")
        return struct.unpack(f"<{dimensions}Q", self._take(8 * dimensions))[::-1]

    def value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self.string() if kind == _STRING else self.scalar(self._code(kind))
        kind, count = self.scalar("I"), self.count("items in a list", _LONGEST_LIST)
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        code = self._code(kind)
        return list(struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(code))))

    def damaged(self, reason: str) -> StartupError:
        return StartupError(f"the header of {self.file.name} is damaged: {reason}; download it again")

    def _code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self.damaged(f"the value before byte {self.at} has the unknown type {kind}")
        return _SCALARS[kind]

    def _take(self, count: int) -> bytes:
        start, self.at = self.at, self.at + count
        if self.at > len(self.buffer):
            if self.at > _LARGEST_HEADER:
                raise self.damaged(f"it claims over {format_size(_LARGEST_HEADER)} of metadata")
            if self.at > self.file.size:
                raise StartupError(
                    f"{self.file.name} is cut short: it ends within its header, after {self.file.size} bytes; "
                    "download it again"
                )
            end = min(max(self.at, 2 * len(self.buffer)), self.file.size)
            self.buffer += self.file.read(len(self.buffer), end - len(self.buffer))
        return self.buffer[start : self.at]
