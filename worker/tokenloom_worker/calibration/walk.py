"""Takes windows through the one decoder a few layers at a time, so that the model need not fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom.config.engine import EngineOptions
from tokenloom.config.kv_cache import KVCacheOptions
from tokenloom_worker.calibration.windows import Window
from tokenloom_worker.kv_cache.spec import CacheSpec
from tokenloom_worker.loading.model import ModelDescription
from tokenloom_worker.loading.weights import Fetched, Weights, open_checkpoint
from tokenloom_worker.models.network import Network
from tokenloom_worker.models.spec import ModelSpec
from tokenloom_worker.ops.batch import ForwardBatch
from tokenloom_worker.ops.interface import LayerCache
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.parallel.world import World
from tokenloom_worker.runner.batch import build_step, view_batch
from tokenloom_worker.scheduling.plan import Limits, Slice
from tokenloom_worker.startup.stage import open_for

_BLOCK_SIZE = KVCacheOptions.block_size
_BATCH_TOKENS = 2048
_LOGIT_ROWS = 256


@dataclass(frozen=True)
class Opened:
    """A model on its device as a worker would serve it, with no weight loaded yet."""

    weights: Weights
    cache_dtype: torch.dtype

    @staticmethod
    def of(options: EngineOptions, model: ModelDescription) -> "Opened":
        options, split = replace(options, weight_cache=False, cuda_graphs=False), Split()
        checkpoint, world = open_checkpoint(options, model), World(split, lambda _: None, lambda: None)
        dtype, estimate, device = open_for(options, model, checkpoint, split, 1)
        cache_dtype = dtype if options.kv_cache_dtype == "auto" else estimate.cache.dtype  # observers read floats
        return Opened(Weights(options, model, checkpoint, dtype, device, world, None, 1), cache_dtype)

    def load(self, layers: range) -> Fetched:
        model = self.weights.model
        part = replace(model, shard=replace(model.shard, layers=layers))
        return replace(self.weights, model=part).load(lambda done, total: None)


class Walk:
    """Holds the windows' hidden states between layers."""

    def __init__(self, opened: Opened, windows: Sequence[Window]) -> None:
        self._opened, self._spec, self._windows = opened, opened.weights.model.spec, windows
        self._groups: list[list[Window]] = [[]]
        for window in windows:
            if self._groups[-1] and sum(map(len, self._groups[-1])) + len(window) > _BATCH_TOKENS:
                self._groups.append([])
            self._groups[-1].append(window)
        self._batches = [_batch(group, self._spec, opened.weights.device.place) for group in self._groups]

    def advance(self, fetched: Fetched, watch: Callable[[LayerCache, Tensor], None] | None = None) -> None:
        """Runs the next layers. `watch` gets each one's cache and the slots that a batch has just filled."""
        network, ops = fetched.network, self._opened.weights.device.ops
        blocks = max(len(batch.sequences.block_ids) for batch in self._batches)
        for layer in network.shard.layers:
            spec = self._opened.weights.model.layers[layer].mixer.cache
            assert isinstance(spec, CacheSpec)
            shape = (blocks, spec.kv_heads, _BLOCK_SIZE, spec.head_size)
            cache = ops.allocate_cache(shape, self._opened.cache_dtype, fetched.kv_scales.get(layer))
            for index, batch in enumerate(self._batches):
                hidden = network.forward(batch, {layer: cache}, range(layer, layer + 1))
                self._batches[index] = batch._replace(embeddings=hidden)
                if watch:
                    watch(cache, batch.slot_mapping)

    def logits(self, network: Network) -> Iterator[Tensor]:
        """After the last layer: some rows at a time, of those that `targets` lists."""
        for group, batch in zip(self._groups, self._batches, strict=True):
            assert batch.embeddings is not None
            for window, hidden in zip(group, batch.embeddings.split(list(map(len, group))), strict=True):
                for rows in hidden[self._spec.read_prompt(window)[1] : -1].split(_LOGIT_ROWS):
                    if len(rows):
                        yield network.logits(rows)[:, : self._spec.vocab_size]

    def targets(self) -> Tensor:
        return torch.tensor([token for each in self._windows for token in each[self._spec.read_prompt(each)[1] + 1 :]])


def _batch(windows: Sequence[Window], spec: ModelSpec, place: torch.device) -> ForwardBatch:
    """Every row is a logit row, so that the last layer sees them all."""
    slices, tokens, blocks = [], [token for window in windows for token in window], 0
    for window in windows:
        rope_length, bidirectional_prefix = spec.read_prompt(window)
        own = range(blocks, blocks := blocks - (-len(window) // _BLOCK_SIZE))
        slices.append(Slice(0, window, [own], rope_length=rope_length, bidirectional_prefix=bidirectional_prefix))
    step = build_step(0, slices, tokens, [], Limits(blocks, _BLOCK_SIZE, len(tokens), len(tokens), len(windows)), [])
    batch, _ = view_batch(torch.from_numpy(step.indices).to(place), step.extent)
    return batch._replace(logit_rows=torch.arange(len(tokens), dtype=torch.int32, device=place))
