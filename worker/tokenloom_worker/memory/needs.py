"""What a rank needs on its device beside the KV cache, estimated from the config and the options."""

import bisect
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError
from tokenloom.sizes import format_size
from tokenloom_worker.adapters import budget
from tokenloom_worker.kv_cache.groups import CacheGroups, group_layers
from tokenloom_worker.kv_cache.spec import LayerCacheSpec, StateSpec
from tokenloom_worker.kv_cache.states import most_sequences
from tokenloom_worker.loading.encoder import encoder_memory
from tokenloom_worker.loading.model import ModelDescription, options_for_draft
from tokenloom_worker.loading.weights import WeightEstimate, declared_dtype, foresee
from tokenloom_worker.models.layer import cache_specs
from tokenloom_worker.models.spec import TensorNames
from tokenloom_worker.ops.decoded_rows import EXTRA_DECODED_ROWS
from tokenloom_worker.ops.device import Traits
from tokenloom_worker.ops.interface import CacheKind
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.runner.buckets import bucket_sizes, prompt_bucket_sizes
from tokenloom_worker.runner.hidden_states import DRAFTED_STREAMS
from tokenloom_worker.runner.swap import staging_blocks
from tokenloom_worker.weights.dummy import DummyCheckpoint

LISTED_TOKENS = 2048  # that a request may bias or stop on
ALTERNATIVES = 20

_REQUESTS = 64 << 20  # on a host: queued prompts, and scores on their way out
_TRANSFORMERS = 145 << 20  # on a host, once it is imported
_GRAPH_LAYER = 256 << 10  # what the driver keeps of one layer in one graph
_EMPTY_BLOCK = 4096  # charged on a rank without attention, so that the number of blocks stays modest
_HOST_STATES = 4096
_DRAFT_CACHE, _DRAFTER_CACHE = 1 << 30, 256 << 20
_DRAFTER_TOKENS = 1024  # in a step, at most
_DRAFT_STATES = 32  # it keeps one for each token that it has drafted


@dataclass(frozen=True)
class MemoryNeeds:
    """In bytes, but for the host's blocks and states."""

    runtime: int  # these three are held once the model is loaded
    weights: int
    image_cache: int
    activations: int  # these three in the largest step
    logits: int
    image_work: int
    graphs: int  # these five are set aside
    swapping: int
    adapters: int
    requests: int
    draft: int
    block_bytes: int
    host_blocks: int
    state_bytes: int  # of one slot
    host_states: int

    @property
    def loaded(self) -> int:
        return self.runtime + self.weights + self.image_cache

    @property
    def step(self) -> int:
        return self.activations + self.logits + self.image_work

    @property
    def reserves(self) -> int:
        return self.graphs + self.swapping + self.adapters + self.requests + self.draft


@dataclass(frozen=True)
class Rank:
    """All that its needs depend on."""

    options: EngineOptions
    model: ModelDescription
    split: Split
    dtype: torch.dtype
    estimate: WeightEstimate
    traits: Traits
    drafter_bytes: int | None = None  # of its drafter's weights, once the files have shown that

    @cached_property
    def drafter(self) -> "Rank | None":
        """Its drafter's. It keeps keys in the served model's type, for which the device has set its kernels up."""
        if self.split.rank or not (model := self.model.drafter_model()):
            return None
        tokens = min(self.batch_limits(self.model.context)[0], _DRAFTER_TOKENS)
        options = replace(options_for_draft(self.options, model.source.name, model), max_batch_tokens=tokens)
        own = _drafting_rank(options, model, self.dtype, self.traits)
        size, served = self.drafter_bytes or own.estimate.weight_bytes, self.estimate.cache.dtype
        cache = own.estimate.cache if served == torch.int16 else CacheKind(served)  # int16 does not suit every head
        own = replace(own, estimate=replace(own.estimate, weight_bytes=size, cache=cache))
        return _with_cache(own, self.model.context, _DRAFTER_CACHE)

    def with_usable_drafter(self) -> "Rank":
        """Gives up a drafter that its config rules out, such as one in a quantized format that is not known."""
        try:
            _ = self.drafter
        except StartupError as error:
            return replace(self, model=self.model.without_drafter(str(error)))
        return self

    @cached_property
    def caches(self) -> list[LayerCacheSpec]:
        return cache_specs(self.model.spec, self.model.shard)

    @property
    def recurrent_layers(self) -> int:
        """Of the whole model."""
        return sum(isinstance(cache, StateSpec) for cache in self.caches)

    @cached_property
    def groups(self) -> CacheGroups:
        """The same on every rank."""
        model, split = self.model, self.split
        stages = [model.on(replace(split, rank=stage * split.shards)).shard.layers for stage in range(split.stages)]
        return group_layers(self.caches, model.context, stages)

    @cached_property
    def block_bytes(self) -> int:
        kind, places = self.estimate.cache, self.groups.places(self.caches, self.model.shard.layers).values()
        elements = sum(tensor.elements for tensor in {place.tensor for place in places})
        heads = sum(heads for _, heads in {(place.tensor, place.heads) for place in places})
        token = elements * kind.dtype.itemsize + heads * kind.scale_bytes + self._hidden_state_bytes
        return self.options.block_size * token or _EMPTY_BLOCK

    @property
    def _hidden_state_bytes(self) -> int:
        """That the cache keeps of each token for a drafter."""
        return self.drafter.model.spec.hidden_size * self.dtype.itemsize if self.drafter else 0

    @property
    def state_bytes(self) -> int:
        own = (self.caches[layer] for layer in self.model.shard.layers)
        return sum(cache.nbytes for cache in own if isinstance(cache, StateSpec))

    def blocks_for(self, tokens: int) -> int:
        """The most that a sequence needs on its way to this length."""
        return self.groups.most_blocks(tokens, self.options.block_size, self.batch_limits(self.model.context)[0])

    def context_in(self, blocks: int) -> int:
        """The longest sequence that so many blocks serve, up to the model's context."""
        return bisect.bisect_right(range(1, self.model.context + 1), blocks, key=self.blocks_for)

    def batch_limits(self, context: int, states: int = 0) -> tuple[int, int]:
        """The most tokens in a step, and the most sequences, which so many slots for `states` may limit."""
        size = self.options.max_batch_size or self.traits.batch_size
        spec, images = self.model.spec, self.model.inputs.images
        whole, what, length = 0, "", ""  # tokens that see each other, and must fit beside every running stream
        if spec.open_prompt:
            whole, what, length = context, "a prompt", "the context"
        elif images and spec.images.bidirectional:
            whole, what, length = images.rule.tile_tokens, "an image", "an image's tokens"
        least = whole + size if whole else 1
        tokens = self.options.max_batch_tokens or max(self.traits.batch_tokens, least)
        if tokens < least:
            raise StartupError(
                f"--max-batch-tokens is {tokens}, but this model computes {what} in one step, so it must be at least "
                f"{length} plus the batch size, {least}"
            )
        return tokens, min(size, tokens, most_sequences(states) if states else size)

    def needs(self, host_memory: int) -> MemoryNeeds:
        """`host_memory` is this rank's share of it."""
        options, model, on_host = self.options, self.model, self.traits.on_host
        tokens, size = self.batch_limits(model.context)
        images, swap = encoder_memory(model, options, self.dtype, self.split), self._swap_bytes(host_memory)
        host_states = min(swap // 2 // max(self.state_bytes, 1), _HOST_STATES) if self.recurrent_layers else 0
        host_blocks = (swap - host_states * self.state_bytes) // self.block_bytes
        table = model.rotation_bytes
        module = not isinstance(model.build, TensorNames)
        captures = options.cuda_graphs and not on_host and not module
        buckets = bucket_sizes(size) + prompt_bucket_sizes(tokens) if captures else []
        last = model.shard.layers.stop == model.spec.layers  # its graphs keep only the rows that have logits
        graphs = sum(
            _GRAPH_LAYER * len(model.shard.layers)
            + (min(rows, size) if last else rows) * self._row(model.spec.carried_width)
            for rows in buckets
        )
        imports = module or images.weights > 0 or (model.adapted and not self.split.rank) or model.merge is not None
        tiers = ((host_blocks, self.block_bytes), (host_states, self.state_bytes))
        return MemoryNeeds(
            runtime=self.traits.runtime_bytes + table + _TRANSFORMERS * (on_host and imports),
            weights=self.estimate.weight_bytes + images.weights + self.drafter_weights,
            image_cache=images.cache,
            activations=self._activations(tokens, size),
            logits=self._logits(tokens, size) if last else 0,
            image_work=images.working + images.host * on_host,
            graphs=graphs + self._activations(max(buckets), min(size, max(buckets))) + self.block_bytes
            if buckets
            else 0,
            swapping=sum((2 * staging_blocks(count, size) + count * on_host) * size for count, size in tiers if size),
            adapters=self._adapters() if model.adapted else 0,
            requests=_REQUESTS if on_host and not self.split.rank else 0,
            draft=self._draft(),
            block_bytes=self.block_bytes,
            host_blocks=host_blocks,
            state_bytes=self.state_bytes,
            host_states=host_states,
        )

    @property
    def drafter_weights(self) -> int:
        """Unlike a draft model's, they are loaded before the KV cache is sized."""
        return self.drafter.estimate.weight_bytes if self.drafter else 0

    def _draft(self) -> int:
        rank = draft_rank(self.model, self.dtype, self.traits) if self.model.draft else self.drafter
        if not rank or self.split.rank:
            return 0
        own = rank.needs(0)
        held = own.loaded - self.traits.runtime_bytes - self.drafter_weights + (rank.options.kv_cache_memory or 0)
        beside_blocks = (2 * self.options.block_size + DRAFTED_STREAMS) * self._hidden_state_bytes
        return held + own.step + own.reserves + beside_blocks

    def _adapters(self) -> int:
        weights, hosts = self.estimate.weight_bytes, self.traits.on_host and not self.split.rank
        on_host = budget.host_bytes(self.options, weights, self.split.ranks) if hosts else 0
        return budget.device_bytes(self.options, weights) + on_host

    def _row(self, width: int) -> int:
        return width * (4 if self.traits.on_host else self.dtype.itemsize)

    def _activations(self, tokens: int, size: int) -> int:
        """A layer's results live until the next layer's replace them."""
        spec, on_host = self.model.spec, self.traits.on_host
        queries = len(self.model.shard.part(spec.attention.heads)) * spec.attention.head_size
        # The CPU kernels apply the activation as they go, unless an adapter must come first.
        fused = on_host and isinstance(self.model.build, TensorNames) and not self.model.adapted
        widest = max(sum(block.activation_width(fused) for block in layer.blocks) for layer in self.model.layers)
        width = 6 * spec.hidden_size + widest + 5 * (spec.carried_width - spec.hidden_size)
        if self.drafter and (drafter := self.drafter.model.spec.drafter):  # the taps, normed, joined, and normed again
            width += (4 * len(drafter.taps) + 1) * drafter.tap_width
        tables = 2 * 4 * size * len(self.groups) * -(-self.model.context // self.options.block_size)
        decoded = min(tokens, size + EXTRA_DECODED_ROWS)
        splits = 0 if on_host else decoded * min(self.model.context // 256 + 1, 64) * queries * 4
        return tokens * self._row(width) + tables + splits

    def _logits(self, tokens: int, size: int) -> int:
        vocabulary = self.model.spec.vocab_size + (self.model.added_tokens or 0)
        rows = min(tokens, self.traits.logit_rows)
        # Peers gather theirs and put them in order. A GPU keeps the last piece's. Masks go to a float32 copy.
        copies = 1 + 2 * (self.split.shards > 1) + (not self.traits.on_host)
        edited = min(rows, size) * vocabulary * (4 if self.traits.on_host else 5)
        edits = 13 * size * min(self.model.context + LISTED_TOKENS, vocabulary)
        return copies * rows * self._row(vocabulary) + edited + edits + 3 * 4 * tokens * (1 + 2 * ALTERNATIVES)

    def _swap_bytes(self, host_memory: int) -> int:
        asked = self.options.swap_space or 0
        if asked > host_memory:
            raise StartupError(
                f"--swap-space is {format_size(asked)}, but each rank has {format_size(host_memory)} of host memory"
            )
        return asked


def draft_rank(model: ModelDescription, dtype: torch.dtype, traits: Traits) -> Rank:
    """The draft model of `model`."""
    assert model.draft
    return _with_cache(_drafting_rank(*model.draft, dtype, traits), model.context, _DRAFT_CACHE)


def _drafting_rank(options: EngineOptions, draft: ModelDescription, dtype: torch.dtype, traits: Traits) -> Rank:
    options = replace(options, dtype=str(dtype).removeprefix("torch."), max_batch_size=DRAFTED_STREAMS, swap_space=0)
    estimate = foresee(options, draft, DummyCheckpoint(declared_dtype(draft)), dtype, traits)
    return Rank(options, draft, Split(), dtype, estimate, traits)


def _with_cache(rank: Rank, served_context: int, most: int) -> Rank:
    """For a few whole contexts, within `most` bytes."""

    def with_context(context: int) -> Rank:
        return replace(rank, model=replace(rank.model, context=context))

    def one_context(context: int) -> int:
        own = with_context(context)
        return own.blocks_for(context) * own.block_bytes

    context = bisect.bisect_right(range(1, min(served_context, rank.model.context) + 1), most, key=one_context)
    memory = min(4 * one_context(context), most) + _DRAFT_STATES * with_context(context).state_bytes
    return replace(with_context(context), options=replace(rank.options, max_model_len=context, kv_cache_memory=memory))
