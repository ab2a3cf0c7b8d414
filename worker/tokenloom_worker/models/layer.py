"""One layer: a mixer and a feed-forward of any kind, with the norms and residual sums around them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom_worker.kv_cache.spec import CacheSpec, LayerCacheSpec, SharedCache
from tokenloom_worker.models.layer_inputs import LayerInputs
from tokenloom_worker.models.layers import FEED_FORWARDS, MIXERS
from tokenloom_worker.models.layers.kind import Block, FeedForward, Mixer
from tokenloom_worker.models.layers.packed_attention import PackedAttention
from tokenloom_worker.models.parameters import LayerPaths, NormSource, Parameters, TensorSource
from tokenloom_worker.models.runtime import ForwardPass, Runtime
from tokenloom_worker.models.shard import Shard, most_stages, shard_of
from tokenloom_worker.models.spec import LayerNames, ModelSpec
from tokenloom_worker.models.weights import Rows, Weights
from tokenloom_worker.ops.codes import Remap
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.weights.linear import LinearSource, Place

# Each starts the names of its block's norms: `_norm` before it, `_post_norm` after it, and `_residual`.
MIXER, FEED_FORWARD = "attention", "mlp"


@dataclass(frozen=True)
class LayerPlan:
    """One rank's part of a layer, before any weight is read."""

    model: ModelSpec
    index: int
    mixer: Mixer[Any]
    feed_forward: FeedForward[Any]

    @property
    def blocks(self) -> tuple[Block[Any], Block[Any]]:
        return self.mixer, self.feed_forward

    @property
    def inputs(self) -> LayerInputs | None:
        return LayerInputs(self.model.layer_inputs, self.model) if self.model.layer_inputs else None

    def parameters(self, names: LayerNames) -> Parameters:
        paths = LayerPaths(names, self.index)
        parameters: Parameters = {}
        for block in self.blocks:
            place = Place(self.index, self.model.layers, self.model.hidden_size, in_mixer=block is self.mixer)
            for name, part in block.parameters(paths).items():
                parameters[name] = replace(part, place=place) if isinstance(part, LinearSource) else part
        parameters |= dict(self._norms(paths))
        if self.inputs:
            parameters |= self.inputs.layer_parameters(paths)
        if self.model.layer_scalars:
            parameters["layer_scalar"] = TensorSource(paths.vector("layer_scalar"), (1,))
        return parameters

    def norm_readers(self, names: LayerNames) -> dict[str, list[str]]:
        """For each norm whose result goes nowhere but into matrices, those matrices."""
        paths, readers = LayerPaths(names, self.index), dict[str, list[str]]()
        norms = dict(self._norms(paths))
        for prefix, block in zip((MIXER, FEED_FORWARD), self.blocks, strict=True):
            norm = (
                f"{prefix}_norm" if f"{prefix}_norm" in norms or not self.model.parallel_residual else f"{MIXER}_norm"
            )
            if norm in norms and not self.model.normed_residual:
                readers.setdefault(norm, []).extend(
                    name
                    for name, part in block.parameters(paths).items()
                    if isinstance(part, LinearSource) and part.role in ("block_input", "router")
                )
        return readers

    def _norms(self, paths: LayerPaths) -> Iterator[tuple[str, NormSource]]:
        names, model = paths.names, self.model

        def norm(module: str) -> NormSource:
            return NormSource.of(module, model.hidden_size, model.norm)

        first, middle = (name and paths.module(name) for name in (names.attention_norm, names.mlp_norm))
        if names.post_norm:
            first, middle = norm_after(names, self.index - 1), first
        elif names.normed_input and self.index == 0:
            first = None
        for prefix, module in ((MIXER, first), (FEED_FORWARD, middle)):
            if module:
                yield f"{prefix}_norm", norm(module)
                if (factor := model.normed_residual or 1) != 1:
                    yield f"{prefix}_residual", replace(norm(module), factor=factor)
        for prefix, module in zip((MIXER, FEED_FORWARD), names.output_norms or (), strict=False):
            yield f"{prefix}_post_norm", norm(paths.module(module))


def plan_layers(model: ModelSpec, shard: Shard) -> list[LayerPlan]:
    plans = []
    for index in shard.layers:
        spec = model.layer(index)
        kind: type[Mixer[Any]] = PackedAttention if model.pooling else MIXERS[type(spec.mixer)]
        mixer = kind(spec.mixer, model, index, shard)
        feed_forward = FEED_FORWARDS[type(spec.feed_forward)](spec.feed_forward, model, index, shard)
        plans.append(LayerPlan(model, index, mixer, feed_forward))
    return plans


def cache_specs(model: ModelSpec, shard: Shard) -> list[LayerCacheSpec]:
    """For each layer of the whole model, this shard's part, whichever pipeline stage has it."""
    caches = [plan.mixer.cache for plan in plan_layers(model, replace(shard, layers=range(model.layers)))]
    for index in shard.layers:
        if isinstance(cache := caches[index], SharedCache) and cache.layer not in shard.layers:
            raise StartupError(
                f"layer {index} reads the KV cache of layer {cache.layer}, so they must be in one pipeline stage; "
                "lower --pipeline-parallel-size"
            )
    return [
        replace(cache, kv_heads=len(shard.part_or_copy(cache.kv_heads))) if isinstance(cache, CacheSpec) else cache
        for cache in caches
    ]


def require_divisible(model: ModelSpec, split: Split) -> None:
    blocks = [block for plan in plan_layers(model, shard_of(model, Split())) for block in plan.blocks]
    if split.stages > (stages := most_stages(model)) and stages < model.layers:
        raise StartupError(
            f"--pipeline-parallel-size is {split.stages}, but layers {stages - 1} to {model.layers - 1} share their "
            f"KV cache and so must be in one stage; it can be at most {stages}"
        )
    if split.stages <= model.layers and all(block.divides_among(split.shards) for block in blocks):
        return
    sizes = ", ".join(dict.fromkeys(block.describe_sizes() for block in blocks))
    counts = [
        count for count in range(1, model.attention.heads + 1) if all(each.divides_among(count) for each in blocks)
    ]
    allowed = f"1 to {len(counts)}" if counts[-1] == len(counts) > 2 else ", ".join(map(str, counts))
    raise StartupError(
        f"a model with {sizes} and {model.layers} layers cannot be split with "
        f"--tensor-parallel-size {split.shards} and --pipeline-parallel-size {split.stages}; "
        f"the first can be {allowed}, and the second 1 to {stages}"
    )


def norm_after(names: LayerNames, index: int) -> str | None:
    """In a post-norm model. It is loaded as the norm before what follows, whose residual is then the normed input."""
    return LayerPaths(names, index).module(names.mlp_norm) if index >= 0 and names.mlp_norm else None


class Layer:
    def __init__(self, plan: LayerPlan, weights: Weights, runtime: Runtime) -> None:
        self.plan, self.weights, self.runtime = plan, weights, runtime
        self._mix, self._feed = plan.mixer.build(weights, runtime), plan.feed_forward.build(weights, runtime)
        scalar = weights.tensors.get("layer_scalar")
        self._scaling = None if scalar is None else Remap.scaling(scalar.repeat(plan.model.hidden_size))

    def with_weights(self, weights: Weights) -> "Layer":
        return Layer(self.plan, weights, self.runtime)

    def forward(self, x: Tensor, update: Tensor | None, step: ForwardPass) -> tuple[Tensor, Tensor | None]:
        """The hidden state is x + update, here and in the result. That sum is left to the next norm, which fuses it."""
        ops, model, adapters = self.runtime.ops, self.plan.model, step.batch.adapters
        rows = Rows(ops, self.weights, adapters.slots if adapters else None)
        x, normed = self._enter(MIXER, rows, x, update)
        mixed, inputs = self._mix(rows, normed, step), step.layer_inputs
        shares_norm = model.parallel_residual and f"{FEED_FORWARD}_norm" not in self.weights.norms
        if self.plan.index == model.layers - 1 and not step.keeps_rows:  # the others have left their keys in the cache
            x, mixed = ops.gather(x, step.batch.logit_rows), ops.gather(mixed, step.batch.logit_rows)
            normed = ops.gather(normed, step.batch.logit_rows) if shares_norm else normed
            inputs = None if inputs is None else ops.gather(inputs, step.batch.logit_rows)
            rows = Rows(ops, self.weights, adapters.logit_slots if adapters else None)
        update = rows.linear(self.plan.mixer.output, mixed)
        if model.parallel_residual:  # one sum over the ranks then serves both blocks
            update = self._feed(rows, normed if shares_norm else rows.norm(f"{FEED_FORWARD}_norm", x), update)
        else:
            x, normed = self._enter(FEED_FORWARD, rows, x, self._leave(MIXER, rows, self.runtime.all_reduce(update)))
            update = self._feed(rows, normed, None)
        update = update if self.plan.feed_forward.sums_over_ranks else self.runtime.all_reduce(update)
        update = self._leave(FEED_FORWARD, rows, update)
        if self.plan.inputs and inputs is not None:
            x = ops.add(x, update)
            update = self.plan.inputs.update(rows, x, inputs, self.plan.index)
        if self.plan.index < model.images.deepstack and inputs is not None:
            own = slice(self.plan.index * model.hidden_size, (self.plan.index + 1) * model.hidden_size)
            x, update = ops.add(x, update), ops.call(lambda sets: sets[:, own].contiguous(), model.hidden_size, inputs)
        return (ops.remap(ops.add(x, update), self._scaling), None) if self._scaling else (x, update)

    def _enter(self, block: str, rows: Rows, x: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        """Adds the last block's update, and gives this one its residual and its input."""
        ops, norm = self.runtime.ops, self.weights.norms.get(f"{block}_norm")
        if norm is None:
            x = normed = x if update is None else ops.add(x, update)
        else:
            x, normed = (x, ops.norm(x, norm)) if update is None else ops.add_norm(x, update, norm)
            normed = rows.adapt(f"{block}_norm", normed)
        if self.plan.model.normed_residual:
            x = rows.norm(f"{block}_residual", x) if f"{block}_residual" in self.weights.norms else normed
        return x, normed

    def _leave(self, block: str, rows: Rows, result: Tensor) -> Tensor:
        """From the block's result to its update."""
        update, factor = rows.norm(f"{block}_post_norm", result), self.plan.model.residual_scale
        return update if factor == 1 else self.runtime.ops.scale(update, factor)
