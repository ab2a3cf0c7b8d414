"""The compiled kernels; see native/program.h."""

import enum

def instruction_sets() -> list[str]:
    """Those that this CPU can run, the default first."""

class PoolingMode(enum.Enum):
    cls = 0
    max = 1
    mean = 2
    mean_sqrt_len_tokens = 3
    weightedmean = 4
    lasttoken = 5

def search_scales(*arguments: object) -> None:
    """See native/scale_search.h."""

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu = 2
    gelu_tanh = 3
    relu = 4
    clamped_swiglu = 5

class Levels(enum.Enum):
    integer = 0
    codebook = 1
    e4m3 = 2

class Steps(enum.Enum):
    none = 0
    span = 1
    row = 2
    static = 3
    fine = 4
    run = 5
    split = 6
    bfloat16 = 7
    bounded = 8

class ScaleType(enum.Enum):
    float16 = 1
    int8 = 3
    float8_e4m3fn = 4
    float8_e8m0fnu = 5
    uint8 = 6

class BlockArrays:
    def __init__(self, *fields: object) -> None: ...

class Rounding:
    def __init__(self, steps: Steps, step: float, outliers: float, /) -> None: ...

class CodedWeight:
    def __init__(self, *fields: object) -> None: ...

class CacheArrays:
    def __init__(self, *fields: object) -> None: ...

class AdapterSite:
    def __init__(self, *fields: object) -> None: ...

class RemapArrays:
    def __init__(self, *fields: object) -> None: ...

class ExpertMatrix:
    def __init__(self, *fields: object) -> None: ...

class ExpertGroup:
    def __init__(self, *fields: object) -> None: ...

class RowCount:
    value: int
    def __init__(self, value: int, /) -> None: ...

class Machine:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def idle(self) -> None: ...
    def skip_repeats(self, on: bool, /) -> None:
        """While on, a program's matmuls of one shape and output run only once, which spoils its results."""

    def time_stages(self, on: bool, /) -> list[tuple[str, float, float, float]]:
        """Name, seconds, bytes and operations of each stage since the last call, if that turned timing on."""

    @property
    def has_unit(self) -> bool: ...
    @property
    def panel_width(self) -> int: ...

class Program:
    """Has a method for each op, which appends a call. Tapes reach the recordable ones by name."""

    def __init__(self, machine: Machine, /) -> None: ...
    def make_words(self, *arrays: object) -> None: ...
    def sample(self, *arrays: object) -> None: ...
    def score(self, *arrays: object) -> None: ...
    def run(self) -> None: ...
