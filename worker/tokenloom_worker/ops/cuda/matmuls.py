"""Picks the kernel for each weight's shape: the fastest one that proves right at start-up, on the real weight.

torch's matmuls promise no order of summation, and choose their kernel by the number of rows. So they are only given
numbers of rows at which they were seen to agree bit for bit, and other batches are padded to the next such number.
The Triton kernels have one order by design. They are checked too, for the faults of compilers: on Hopper a tensor core
reads decoded weights from registers while the next ones are being written.
"""

import bisect
import logging
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from tokenloom_worker.ops.codes import round_up
from tokenloom_worker.ops.device import Queue

log = logging.getLogger(__name__)

_EVERY_COUNT, _COUNT_STEP = 256, 32  # up to the first, each number of rows is tried; then the multiples of the second
TILE_COUNTS = (1, 16, 17, 32, 33, 64, 65, 200, 256, 1000)  # that reach every Triton tile, full and ragged
_REPEATS = 20
_TRAFFIC = 32 << 20  # bytes that are copied beside a kernel, to vary the timing of its loads


class Method(IntEnum):
    TORCH = 0
    TILES = 1  # a Triton kernel, with a tile that suits the batch
    CAREFUL = 2  # its plainest form: one tile, no split sums, and nothing of Hopper's that has been known to fail


@dataclass
class Product:
    """An op with one of the model's weights. Others of the same shape run the same kernels."""

    op: str
    name: str
    inputs: int
    multiply: Callable[[Tensor, Method, int], Tensor]  # the number is that of the rows which torch's matmul is given
    has_torch: bool = False
    quantized: bool = False
    most_rows: int = 0


class Matmuls:
    def __init__(self, invariant: bool) -> None:
        self.invariant = invariant
        self.seen: dict[Hashable, Product] = {}  # by shape, until they are checked
        self._floor: dict[str, Method] = {}  # by op
        self._torch_rows: dict[Hashable, Sequence[int]] | None = None  # by shape, once they are checked
        self._refused: list[str] = []  # the shapes that torch's matmul could not have

    @property
    def choices(self) -> str:
        """All that two workers must have chosen alike to give the same bits."""
        return repr((sorted(self._floor.items()), sorted(self._refused)))

    def retreat(self, op: str) -> bool:
        """From now on the op takes the next plainer method. False if there is none."""
        floor = self._floor.get(op, Method.TORCH if op in ("linear", "coded_linear") else Method.TILES)
        self._floor[op] = Method(min(floor + 1, Method.CAREFUL))
        return floor < Method.CAREFUL

    def choose(self, op: str, shape: Hashable, rows: int, describe: Callable[[], Product]) -> tuple[Method, int]:
        """The method, and the rows to pad or to cut the batch to. Only before the check does it trust a new shape."""
        floor = self._floor.get(op, Method.TORCH)
        if self._torch_rows is None:
            product = self.seen.get(shape) or self.seen.setdefault(shape, describe())
            product.most_rows = max(product.most_rows, rows)
            return max(floor, Method.TORCH if product.has_torch else Method.TILES), rows
        counts = self._torch_rows.get(shape, ())
        if floor == Method.TORCH and not self.invariant and (counts or op == "linear"):
            return floor, rows
        if floor == Method.TORCH and counts:
            return floor, counts[bisect.bisect_left(counts, min(rows, counts[-1]))]
        return max(floor, Method.TILES), rows

    def check(
        self, queue: Queue, place: torch.device, dtype: torch.dtype, tolerance: float, most_rows: int = 0
    ) -> tuple[set[str], bool]:
        """Tries each shape seen. Returns the ops that must now be careful, and whether no row depends on its batch."""
        products, self.seen, self._torch_rows = self.seen, {}, {}
        traffic = torch.zeros((2, _TRAFFIC), dtype=torch.uint8, device=place)

        def trial(product: Product) -> _Trial:
            rows = round_up(max(product.most_rows, most_rows, _EVERY_COUNT), _COUNT_STEP)
            x = torch.randn((rows, product.inputs), generator=torch.Generator(place).manual_seed(0), device=place)
            return _Trial(product, x.to(dtype), self.invariant, tolerance, lambda: _copy_aside(queue, traffic))

        in_triton = []
        for shape, product in products.items():
            if product.op == "linear" and not self.invariant:
                continue
            if product.has_torch and not self._floor.get(product.op):
                if counts := trial(product).rows_for_torch():
                    self._torch_rows[shape] = counts
                    continue
                log.warning("torch's matmul for %s depends on the batch, so a Triton kernel runs instead", product.name)
                self._refused.append(product.name)
            in_triton.append(product)
        careful = {op for op, floor in self._floor.items() if floor == Method.CAREFUL}
        failed = [each for each in in_triton if each.op not in careful and not trial(each).passes(Method.TILES)]
        for product in failed:
            log.error("the %s op is unsteady on %s, so its plainest kernel runs instead", product.op, product.name)
            self._floor[product.op] = Method.CAREFUL
        careful |= (newly := {product.op for product in failed})
        steady = all(trial(each).passes(Method.CAREFUL) for each in in_triton if each.op in careful)
        queue.wait()
        return newly, steady


@dataclass(frozen=True)
class _Trial:
    product: Product
    x: Tensor  # a smaller batch is its last rows, which thus lie at other places in their tiles
    invariant: bool
    tolerance: float
    disturb: Callable[[], object]

    def rows_for_torch(self) -> list[int]:
        """Those at which it gives the bits that it does at `_EVERY_COUNT`. None if that would mean much padding."""
        most = len(self.x)
        larger = range(_EVERY_COUNT, most, _COUNT_STEP)  # past 2,048 rows, 32 of each doubling are enough
        counts = [*range(1, _EVERY_COUNT), *(rows for rows in larger if not rows % (1 << rows.bit_length() - 6)), most]
        try:
            wanted = self._in_pieces(Method.TORCH)
            if self.product.quantized and not self._is_right(wanted):
                return []
            if not self.invariant:
                return [most]
            counts = list(self._where_equal(Method.TORCH, counts, wanted))
        except RuntimeError as error:
            log.warning("torch's matmul cannot take %s: %s", self.product.name, error)
            return []
        gaps = zip([0, *counts], counts, strict=False)
        few_gaps = most in counts and all(high <= max(64, 1.25 * low + _COUNT_STEP) for low, high in gaps)
        return counts if few_gaps else []

    def passes(self, method: Method) -> bool:
        """Whether it is right, has the same bits every time, and if that is asked, in every batch."""
        try:
            wanted = self._in_pieces(method)
            same = self._is_right(wanted)
            for rows in (*(count for count in TILE_COUNTS if count < len(self.x)), len(self.x)):
                expected = wanted if self.invariant else self._multiply(method, rows)
                repeats = [rows] * (_REPEATS if self.product.quantized else 1)
                same = same and self._where_equal(method, repeats, expected) == repeats
        except Exception as error:  # Triton has no one type for this
            log.error("the %s op cannot take %s: %s", self.product.op, self.product.name, error)
            return False
        return same

    def _multiply(self, method: Method, rows: int) -> Tensor:
        return self.product.multiply(self.x[-rows:].clone(), method, rows)

    def _in_pieces(self, method: Method) -> Tensor:
        """The product of all rows, from batches of one size. So workers with different limits hold to the same bits."""
        starts = sorted({*range(0, len(self.x) - _EVERY_COUNT, _EVERY_COUNT), len(self.x) - _EVERY_COUNT})
        pieces = [self.product.multiply(self.x[at : at + _EVERY_COUNT].clone(), method, _EVERY_COUNT) for at in starts]
        lengths = [after - at for at, after in zip(starts, [*starts[1:], len(self.x)], strict=True)]
        return torch.cat([piece[:length] for piece, length in zip(pieces, lengths, strict=True)])

    def _is_right(self, results: Tensor) -> bool:
        """Beside a kernel that shares no tile or matmul instruction with the others."""
        product = self.product
        wanted = self._multiply(Method.CAREFUL if product.op != "linear" else Method.TORCH, _EVERY_COUNT).float()
        return bool((results[-_EVERY_COUNT:].float() - wanted).abs().max() <= self.tolerance * wanted.abs().max())

    def _where_equal(self, method: Method, counts: Iterable[int], wanted: Tensor) -> list[int]:
        """It reads the verdicts back together, so that the launches follow each other as closely as in a step."""
        counts, verdicts = list(counts), []
        for turn, rows in enumerate(counts):
            if method != Method.TORCH and turn % 2:
                self.disturb()
            verdicts.append((self._multiply(method, rows) == wanted[-rows:]).all())
        return [rows for rows, equal in zip(counts, torch.stack(verdicts).tolist(), strict=True) if equal]


def _copy_aside(queue: Queue, traffic: Tensor) -> None:
    def copy() -> None:
        traffic[0].copy_(traffic[1])

    queue.aside(copy)
