"""Which part of a model a rank holds. Each layer kind says what it divides by that."""

from dataclasses import dataclass

from tokenloom_worker.models.spec import ModelSpec
from tokenloom_worker.ops.codes import ALIGNED, round_up
from tokenloom_worker.parallel.split import Split


@dataclass(frozen=True)
class Shard:
    layers: range
    vocabulary: range  # equally long on all ranks, so it may reach past the last token
    index: int = 0  # this rank's place among those that divide the same layers
    count: int = 1

    def part(self, total: int) -> range:
        return _part(total, self.index, self.count)

    def part_or_copy(self, total: int) -> range:
        """With more ranks than items, several hold the same one."""
        own = self.part(total)
        return own or range(own.start, own.start + 1)


def shard_of(spec: ModelSpec, split: Split, added_tokens: int = 0) -> Shard:
    shard, shards, tokens = split.shard, split.shards, spec.vocab_size + added_tokens
    if shards > 1:
        tokens = round_up(tokens, shards * ALIGNED) // shards
    return Shard(_stage_layers(spec, split), range(shard * tokens, (shard + 1) * tokens), shard, shards)


def most_stages(spec: ModelSpec) -> int:
    """The last pipeline stage must hold every layer from the first whose KV cache another one reads."""
    sources = [each.kv_from for each in spec.other_attentions if each.kv_from is not None]
    return min(sources, default=spec.layers - 1) + 1


def _stage_layers(spec: ModelSpec, split: Split) -> range:
    latest, last = most_stages(spec) - 1, split.stages - 1
    if _part(spec.layers, last, split.stages).start <= latest:
        return _part(spec.layers, split.stage, split.stages)
    return range(latest, spec.layers) if split.stage == last else _part(latest, split.stage, last)


def _part(total: int, index: int, count: int) -> range:
    return range(total * index // count, total * (index + 1) // count)
