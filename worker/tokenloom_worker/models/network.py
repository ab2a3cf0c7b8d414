"""What a step needs of a model: the one decoder is this, and so is a transformers module."""

from collections.abc import Mapping
from typing import ClassVar, Protocol

from torch import Tensor

from tokenloom_worker.models.shard import Shard
from tokenloom_worker.models.spec import ModelSpec
from tokenloom_worker.ops.batch import ForwardBatch
from tokenloom_worker.ops.interface import LayerCache


class Network(Protocol):
    recordable: ClassVar[bool]  # made of op calls alone, and so also as reproducible as they are

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def shard(self) -> Shard: ...

    @property
    def nbytes(self) -> int: ...

    def forward(self, batch: ForwardBatch, caches: Mapping[int, LayerCache], layers: range) -> Tensor:
        """Runs `layers`. The result is [tokens, hidden], or only `batch.logit_rows` after the model's last layer."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] to [rows, vocabulary], and perhaps a few more columns that mean nothing."""
