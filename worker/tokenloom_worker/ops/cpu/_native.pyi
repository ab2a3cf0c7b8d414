"""The compiled kernels; see native/program.h."""

import enum

def instruction_sets() -> list[str]:
    """Those that this CPU can run, the default first."""

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu = 2
    gelu_tanh = 3
    relu = 4

class RowCount:
    value: int
    def __init__(self, value: int, /) -> None: ...

class Machine:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    @property
    def panel_width(self) -> int: ...
    @property
    def rounds_bf16_inputs(self) -> bool: ...

class Program:
    """Has a method for each op, which appends a call. Tapes reach the recordable ones by name."""

    def __init__(self, machine: Machine, /) -> None: ...
    def sample(self, *arrays: object) -> None: ...
    def score(self, *arrays: object) -> None: ...
    def run(self) -> None: ...
