"""What every container of tensors offers."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from tokenloom_worker.weights.checkpoint import TensorInfo


class WeightFile(Protocol):
    @property
    def path(self) -> Path: ...

    def infos(self) -> Mapping[str, TensorInfo]: ...

    def open(self, name: str) -> contextlib.AbstractContextManager[Any]:
        """Gives something to slice. The file is mapped anew, since pages that stayed mapped would count as memory."""
