"""Runs a transformers module on a batch, as one long sequence whose attention is ours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor

from tokenloom_worker.models.layers.attention import Attention
from tokenloom_worker.models.shard import Shard
from tokenloom_worker.models.spec import ModelSpec
from tokenloom_worker.ops.batch import ForwardBatch, Sequences
from tokenloom_worker.ops.codes import ALIGNED
from tokenloom_worker.ops.interface import AttentionRule, LayerCache, Ops
from tokenloom_worker.weights.linear import LinearWeight

ATTENTION = "tokenloom"
_HARMLESS = ("position_ids", "cache_position")  # tensors that modules hand to every attention function


class UnsupportedError(Exception):
    """The module does what paged attention cannot."""


@dataclass
class _Pass:
    network: "ModuleNetwork"
    groups: list[tuple[Tensor, Sequences]]
    caches: Mapping[int, LayerCache]
    layer: int = 0


def _attend(
    module: Any,
    queries: Tensor,  # [1, heads, tokens, head size], rotated
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    paged: _Pass = module.paged
    if paged.layer not in paged.caches:
        raise UnsupportedError("it attends more than once in a layer")
    network = paged.network
    ops, spec, attention = network.ops, network.spec, network.attention
    cache, size = paged.caches[paged.layer], spec.attention.head_size
    extra = [name for name, value in options.items() if isinstance(value, Tensor) and name not in _HARMLESS]
    if "s_aux" in extra:
        raise UnsupportedError("its attention has sinks")
    if extra or attention_mask is not None:
        raise UnsupportedError(f"its attention takes {', '.join(extra) or 'a mask of its own'}")
    if False in (options.get("is_causal"), getattr(module, "is_causal", True)):
        raise UnsupportedError("its attention is not causal")
    shapes = [(each.shape[1], each.shape[3]) for each in (queries, keys, values)]
    if shapes != [(len(heads), size) for heads in (attention.heads, attention.kv_heads, attention.kv_heads)]:
        raise UnsupportedError(f"the heads of layer {paged.layer}, {shapes}, are not those that its config gives")

    kept = spec.attention.windows[paged.layer] if spec.attention.windows else None  # the cache frees older keys
    window = options.get("sliding_window", kept)
    if kept and (not window or window > kept):
        raise UnsupportedError(f"layer {paged.layer} attends past the window of {kept} that its config gives")
    slot_mapping, sequences = paged.groups[cache.group]
    rule = AttentionRule(options.get("scaling") or size**-0.5, window, cap=options.get("softcap"))
    qkv = torch.cat([each[0].transpose(0, 1) for each in (queries, keys, values)], 1).flatten(1)
    own = ops.rotary(qkv.to(network.activation_dtype), None, slot_mapping, None, cache)
    paged.layer += 1
    mixed = ops.attention(own, cache, sequences, rule)
    return mixed.to(queries.dtype).reshape(1, len(own), -1, size), None


transformers.AttentionInterface.register(ATTENTION, _attend)


@dataclass
class ModuleNetwork:
    recordable: ClassVar[bool] = False

    spec: ModelSpec
    shard: Shard
    ops: Ops
    place: torch.device
    activation_dtype: torch.dtype
    module: Any
    quantized: Sequence[LinearWeight] = ()  # these are no longer among its parameters
    _output_type: Any = field(default=None, init=False)

    @cached_property
    def attention(self) -> Attention:
        """This rank's heads, which are the same in every layer."""
        return Attention(self.spec.attention, self.spec, 0, self.shard)

    @cached_property
    def _attending(self) -> list[Any]:
        return [block for block in self.module.get_decoder().modules() if hasattr(block, "config")]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (*self.module.parameters(), *self.quantized))

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.module.get_input_embeddings().weight.dtype
        return dtype

    def forward(self, batch: ForwardBatch, caches: Mapping[int, LayerCache], layers: range) -> Tensor:
        ids, positions = batch.token_ids[None].long(), batch.positions[None].long()
        paged = _Pass(self, batch.by_group(self.ops), caches)
        for block in self._attending:  # not every module hands a caller's arguments down to its attention
            block.paged = paged
        output = self.module.get_decoder()(input_ids=ids, position_ids=positions, use_cache=False)
        if paged.layer != len(layers):
            raise UnsupportedError(f"only {paged.layer} of its {len(layers)} layers have attention")
        self._output_type = type(output)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden.index_select(0, batch.logit_rows)

    def logits(self, hidden: Tensor) -> Tensor:
        """The module's own forward pass with its layers stood in for, since many scale or cap their logits there."""
        decoder = self.module.get_decoder()
        decoder.forward = lambda *_, **__: self._output_type(last_hidden_state=hidden[None])
        try:
            ids = torch.zeros((1, len(hidden)), dtype=torch.int64, device=hidden.device)
            logits: Tensor = self.module(input_ids=ids, use_cache=False).logits[0]
        finally:
            del decoder.forward
        if padding := -logits.shape[1] % ALIGNED:  # rows start where the kernels were compiled for
            logits = torch.nn.functional.pad(logits, (0, padding))
        return logits.to(self.activation_dtype)
