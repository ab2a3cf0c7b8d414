"""Keeps converted weights on disk, so that a later start maps them instead, and workers share their pages."""

import contextlib
import fcntl
import hashlib
import logging
import mmap
import os
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from tokenloom.config.weights import WeightCacheOptions
from tokenloom.sizes import format_size
from tokenloom_worker.weights.cache_file import HUGE_PAGE, MappedTensors, UnusableError, write_tensors
from tokenloom_worker.weights.source import file_identity

log = logging.getLogger(__name__)

_SAMPLES = 64  # pages of each source file that count towards its state


@dataclass(frozen=True)
class Converted:
    tensors: Mapping[str, Tensor]
    checksums: Mapping[str, int]  # of what was read to make them


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "tokenloom/weights"


def cache_folder(options: WeightCacheOptions) -> Path | None:
    if not options.weight_cache:
        return None
    return Path(options.weight_cache_dir).expanduser() if options.weight_cache_dir else default_folder()


@dataclass(frozen=True)
class WeightCache:
    """Whatever goes wrong here costs time, and never the start."""

    folder: Path
    limit: int  # bytes
    ranks: int = 1  # that each keep an entry here

    def holds(self, size: int) -> bool:
        """Whether the entries of all ranks fit. If only some did, they would evict each other at every start."""
        return size * self.ranks <= self.limit

    def get(self, sources: Sequence[Path], recipe: str, convert: Callable[[], Converted]) -> Converted:
        """`recipe` names all else that the result depends on. A change to the sources replaces their entry."""
        path, state = self.folder / f"{entry_name(sources, recipe)}.weights", source_state(sources)
        with contextlib.ExitStack() as held:
            # Before the lock too, since the folder may be read-only.
            tried = file_identity(path)
            if found := self._open(path, state):
                return found
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(_locked(path))  # a worker that starts beside this one waits, then shares
            except OSError as error:
                log.warning("the weight cache in %s cannot be used (%s); see --weight-cache-dir", self.folder, error)
                return convert()
            if file_identity(path) != tried and (found := self._open(path, state)):
                return found
            stored = self._store(path, state, convert())
        # Now that the first copy is gone. Pages that were not yet resident would be taken for free memory.
        for tensor in stored.tensors.values():
            tensor.reshape(-1)[:: mmap.PAGESIZE // tensor.itemsize].clone()
        return stored

    def _open(self, path: Path, state: str) -> Converted | None:
        try:
            mapped = MappedTensors(path)
            if mapped.notes["state"] != state:
                raise UnusableError("is of other weights than the model has now")
            mapped.verify()
        except (UnusableError, OSError) as error:
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                log.warning("rebuilding %s, which %s", path, error)
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # for eviction
        log.info("mapped the converted weights in %s", path)
        return Converted(mapped.tensors, mapped.notes["checksums"])

    def _store(self, path: Path, state: str, converted: Converted) -> Converted:
        """Returns the same tensors, mapped from the entry if it could be written."""
        size, partial = sum(tensor.nbytes for tensor in converted.tensors.values()), self.folder / "entry.partial"
        try:
            with _locked(partial):  # one writer at a time, so that each sees what the others have taken
                path.unlink(missing_ok=True)
                partial.unlink(missing_ok=True)  # of a writer that was killed
                if not self.holds(size):
                    log.info(
                        "not caching %s of weights, which is over --weight-cache-size", format_size(size * self.ranks)
                    )
                    return converted
                self._evict(self.limit - size)
                if size > shutil.disk_usage(self.folder).free // 2:
                    raise OSError("they would take over half of the free space")
                try:
                    with partial.open("wb", HUGE_PAGE) as file:
                        write_tensors(file, converted.tensors, {"state": state, "checksums": converted.checksums})
                    partial.replace(path)  # with no fsync: checksums find what a power cut leaves
                finally:
                    partial.unlink(missing_ok=True)
                return Converted(MappedTensors(path).tensors, converted.checksums)
        except OSError as error:
            log.warning("the weights could not be cached in %s (%s); see --weight-cache-dir", self.folder, error)
            return converted

    def _evict(self, room: int) -> None:
        """The least recently used go first. A worker that has one mapped keeps it until it ends."""
        entries = [(path.stat(), path) for path in self.folder.glob("*.weights")]
        for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime_ns, reverse=True):
            if (room := room - status.st_size) < 0:
                path.unlink()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def entry_name(sources: Sequence[Path], recipe: str) -> str:
    return hashlib.sha256(b"\n".join([recipe.encode(), *map(_location, sources)])).hexdigest()[:32]


def _location(path: Path) -> bytes:
    return bytes(path.resolve())


def source_state(sources: Sequence[Path]) -> str:
    """Sizes, times and a sample of the content, since images and archives may give all files one time."""
    states = []
    for path in sources:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            pages = (os.pread(file.fileno(), 4096, status.st_size * index // _SAMPLES) for index in range(_SAMPLES))
            states.append(f"{status.st_size} {status.st_mtime_ns} {zlib.crc32(b''.join(pages))}")
    return ", ".join(states)
