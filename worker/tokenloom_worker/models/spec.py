"""A model as data: its arithmetic, and where its checkpoint keeps each weight."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from tokenloom.errors import InvalidArgumentError
from tokenloom.identity import spelled
from tokenloom_worker.models.drafter_spec import DrafterSpec
from tokenloom_worker.models.pooling_spec import PoolingSpec
from tokenloom_worker.ops.interface import Activation

MASK_BITS = 16  # an open prompt's rope length is its length, shifted by this, plus the position of its mask
COLUMN_BITS = 16  # with `ImageSpec.axes`, an image token's rope length is its row, shifted by this, plus its column


class BlockSpec:
    """Half a layer, of one of the kinds in `layers/`."""


@spelled(
    "AttentionSpec(heads={heads}, kv_heads={kv_heads}, head_size={head_size}, scales={scales}, windows={windows}, "
    "alibi={alibi}, log_scaled_past={log_scaled_past})",
    optional={
        "cap": "cap",
        "stepped_gain": "stepped_gain",
        "norms_across_heads": "norms_across_heads",
        "sinks": "sinks",
        "value_norm": "value_norm",
        "values_from_keys": "values_from_keys",
        "kv_from": "kv_from",
        "gated": "gated",
        "bidirectional": "bidirectional",
        "distance_biases": "distance_biases",
    },
)
@dataclass(frozen=True)
class AttentionSpec(BlockSpec):
    heads: int
    kv_heads: int
    head_size: int
    scales: Sequence[float] | None = None  # for each layer; None is 1 / sqrt(head_size)
    windows: Sequence[int | None] | None = None  # for each layer; a window counts the token itself
    alibi: float | None = None  # a factor on the standard slopes
    log_scaled_past: int | None = None  # later queries grow with the logarithm of their position
    cap: float | None = None  # a score x becomes cap * tanh(x / cap)
    stepped_gain: tuple[float, int] | None = None  # a and n: a query is multiplied by 1 + a * log(1 + position // n)
    gated: bool = False  # each stored query head is followed by as many gates, whose sigmoids multiply its result
    norms_across_heads: bool = False  # `LayerNames.head_norms` take all queries as one vector, and all keys
    sinks: bool = False  # each head has a learned score that takes a share of the softmax, and has no value
    value_norm: bool = False  # `LayerNames.head_norms` are joined by one for values, which has no weights
    values_from_keys: bool = False  # one matrix makes both
    kv_from: int | None = None  # the layer makes only queries, and reads the KV cache of this earlier one
    bidirectional: bool = False  # a token sees later ones too, and a window reaches as far ahead as back
    distance_biases: bool = False  # a learned bias for each head and distance is added to the scores


@spelled("MlpSpec(width={width}, activation={activation}, gated={gated})")
@dataclass(frozen=True)
class MlpSpec(BlockSpec):
    width: int
    activation: Activation
    gated: bool = False


@spelled("NormSpec(eps={eps}, center={center}, bias={bias}, gain={gain})", optional={"offset": "offset"})
@dataclass(frozen=True)
class NormSpec:
    eps: float
    center: bool = False  # LayerNorm, not RMSNorm
    bias: bool = False
    gain: bool = True
    offset: float = 0.0  # the gain is this plus what is stored


@spelled("Stretch(trained={trained}, rule={rule}, factor={factor}, frequencies={frequencies})")
@dataclass(frozen=True)
class Stretch:
    """Frequencies that depend on the length. That is the prompt's, so that no sequence mixes keys of two kinds."""

    trained: int  # longer prompts are stretched
    rule: Literal["gradual", "doubling", "switch"]
    factor: float = 1.0  # of the gradual rule
    frequencies: Sequence[float] = ()  # to switch to

    def level(self, length: int) -> int:
        if length <= self.trained:
            return 0
        doublings = math.ceil(math.log2(length / self.trained))
        return {"gradual": length - self.trained, "doubling": doublings, "switch": 1}[self.rule]


@spelled(
    "RotarySpec(frequencies={frequencies}, amplitude={amplitude}, stored={stored}, stretch={stretch}, reach={reach})"
)
@dataclass(frozen=True)
class RotarySpec:
    """Element i of a head pairs with element i + len(frequencies), once loading has put it in that order."""

    frequencies: Sequence[float]
    amplitude: float = 1.0
    stored: Literal["halves", "interleaved", "quarters"] = "halves"  # quarters: each half of a head is in halves
    stretch: Stretch | None = None
    reach: int = 0  # positions that the scaling is meant for

    @property
    def size(self) -> int:
        return 2 * len(self.frequencies)


@spelled("OpenPrompt(start={start}, masks={masks})")
@dataclass(frozen=True)
class OpenPrompt:
    """Tokens before `start` see each other. Later ones rotate by the mask's position and by their distance from it."""

    start: int
    masks: Sequence[int]  # the first of these that the prompt has counts


@spelled("LayerInputsSpec(width={width}, activation={activation})")
@dataclass(frozen=True)
class LayerInputsSpec:
    """Per-layer embeddings; see layer_inputs.py."""

    width: int  # for each layer
    activation: Activation


@dataclass(frozen=True)
class ImageSpec:
    """How the decoder treats the tokens of an image, beyond taking their embeddings from the vision tower."""

    # For each rotary pair, whether it turns by the image's start (0), a token's row (1) or its column (2). An image
    # then takes up as many positions as its longer side has tokens.
    axes: Sequence[int] = ()
    deepstack: int = 0  # after each of so many first layers, a further set of the tower's features is added
    bidirectional: Literal["", "windowed layers", "all layers"] = ""  # where they see each other
    token_id: int | None = None  # whose per-layer embeddings they take


@spelled("LayerSpec(mixer={mixer}, feed_forward={feed_forward}, rotary={rotary})")
@dataclass(frozen=True)
class LayerSpec:
    mixer: BlockSpec
    feed_forward: BlockSpec
    rotary: RotarySpec | None = None


@spelled(
    "ModelSpec(vocab_size={vocab_size}, hidden_size={hidden_size}, layers={layers}, max_positions={max_positions}, "
    "attention={attention}, mlp={mlp}, norm={norm}, rotary={rotary}, parallel_residual={parallel_residual}, "
    "normed_residual={normed_residual}, embedding_size={embedding_size}, open_prompt={open_prompt})",
    optional={
        "other_layers": "other_layers",
        "token_scale": "token_scale",
        "input_scale": "input_scale",
        "residual_scale": "residual_scale",
        "logit_scale": "logit_scale",
        "logit_cap": "logit_cap",
        "layer_inputs": "layer_inputs",
        "layer_scalars": "layer_scalars",
        "token_types": "token_types",
        "pooling": "pooling",
    },
    # `images` changes no text, and with images the fingerprint has all of config.json. A drafter changes no answer.
    omitted=["images", "drafter"],
)
@dataclass(frozen=True)
class ModelSpec:
    """`attention`, `mlp` and `rotary` hold for every layer that `other_layers` does not list."""

    vocab_size: int
    hidden_size: int
    layers: int
    max_positions: int
    attention: AttentionSpec
    mlp: BlockSpec  # an `MlpSpec`, or another feed-forward
    norm: NormSpec
    rotary: RotarySpec | None = None
    parallel_residual: bool = False  # attention and MLP both read the layer's input
    normed_residual: float | None = None  # if set, the residual is this times the normed input, not the input
    embedding_size: int | None = None  # if not the hidden size
    open_prompt: OpenPrompt | None = None
    other_layers: Mapping[int, LayerSpec] | None = None
    token_scale: float = 1.0  # multiplies the embeddings of tokens
    input_scale: float = 1.0  # multiplies those, and images and learned prompts too
    residual_scale: float = 1.0  # multiplies each block's result
    logit_scale: float = 1.0
    logit_cap: float | None = None  # a scaled logit x becomes cap * tanh(x / cap)
    layer_inputs: LayerInputsSpec | None = None
    layer_scalars: bool = False  # each layer ends by multiplying the residual stream by a stored number
    token_types: int = 0  # how many have an embedding, such as one for each text of a pair
    pooling: PoolingSpec | None = None  # in place of the language model's head, if it embeds or reranks
    images: ImageSpec = ImageSpec()
    drafter: DrafterSpec | None = None  # if it is one, and drafts tokens for another model

    @property
    def carried_width(self) -> int:
        """Of what a token takes from one layer to the next: the hidden state, and then its inputs for later layers."""
        per_layer = self.layers * self.layer_inputs.width if self.layer_inputs else 0
        return (1 + self.images.deepstack) * self.hidden_size + per_layer

    @property
    def other_attentions(self) -> list[AttentionSpec]:
        return [each.mixer for each in (self.other_layers or {}).values() if isinstance(each.mixer, AttentionSpec)]

    @property
    def usual_layer(self) -> LayerSpec:
        return LayerSpec(self.attention, self.mlp, self.rotary)

    def layer(self, index: int) -> LayerSpec:
        return (self.other_layers or {}).get(index) or self.usual_layer

    @cached_property
    def rotaries(self) -> list[RotarySpec]:
        """Each distinct one, since layers that rotate alike share a table."""
        distinct: list[RotarySpec] = []
        for layer in (self.usual_layer, *(self.other_layers or {}).values()):
            if layer.rotary and layer.rotary not in distinct:
                distinct.append(layer.rotary)
        return distinct

    def read_prompt(self, prompt: Sequence[int]) -> tuple[int, int]:
        """The scheduler's `PromptRule`."""
        if rule := self.open_prompt:
            head = prompt[: prompt.index(rule.start)] if rule.start in prompt else ()
            mask = next((head.index(token) for token in rule.masks if token in head), None)
            if mask is None:
                raise InvalidArgumentError(f"this model's prompts need token {rule.masks[0]}, and later {rule.start}")
            return len(head) << MASK_BITS | mask, len(head)
        return self.rotary.stretch.level(len(prompt)) if self.rotary and self.rotary.stretch else 0, 0


@dataclass(frozen=True)
class Projection:
    """The checkpoint modules that make up one matrix: one fused module, or one for each part."""

    modules: Sequence[str]
    bias: bool = False
    transposed: bool = False


@dataclass(frozen=True)
class LayerNames:
    """Relative to `path`."""

    path: str  # with {} for the index
    attention_norm: str | None
    qkv: Projection
    attention_out: Projection
    mlp_norm: str | None  # in a parallel block, None stands for the attention's
    mlp_in: Projection  # gate, then up
    mlp_out: Projection
    # grouped: each KV head's queries, its key, its value. quartered: four times some queries, values and keys.
    qkv_layout: Literal["stacked", "grouped", "quartered"] = "stacked"
    head_norms: tuple[str, str] | None = None  # of queries and keys; with {} if each head has its own
    post_norm: bool = False  # each norm follows its residual sum
    normed_input: bool = False  # the first layer has no `attention_norm`, since the embedding's serves
    output_norms: tuple[str, str] | None = None  # of each block's result, before its residual sum
    matrices: Mapping[str, Projection] = field(default_factory=dict)  # of other layer kinds, by the names they declare
    vectors: Mapping[str, str] = field(default_factory=dict)  # their norms and plain tensors, in the same way
    # Tensors that files or adapters may have in place of some modules' weights, which then divide its rows evenly.
    # If those modules have {} for an expert's number, it is a stack of all the experts.
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Stacks are [experts, inputs, outputs], their modules' outputs alternate, and biases are in `NAME_bias`.
    interleaved_stacks: bool = False
    # By alias, how many inputs a stack has, if files may hold it either way round: outputs first, or inputs first.
    stack_inputs: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Head:
    module: str
    tied: bool = False  # to the embedding, unless it is stored and differs
    bias: bool = False
    unit_rows: bool = False


@dataclass(frozen=True)
class TensorNames:
    """Module names, without `prefix`."""

    prefix: str
    embedding: str
    layer: LayerNames
    final_norm: str | None
    head: Head
    embedding_norm: str | None = None
    learned_positions: str | None = None
    position_offset: int = 0  # unused rows at the start of that table
    projections: tuple[str, str] | None = None  # from the embedding's size to the hidden size, and back
    layer_inputs: tuple[str, str, str] | None = None  # their table, their projection and its norm
    token_types: str | None = None
    classifier: PoolingSpec | None = None  # what transformers adds for sequence classification, if more than `score`
    unused: Sequence[str] = ()  # modules that files may hold, though the model never reads them
    # If the files hold other models too: the prefixes of this one's tensors, and what stands for each in these names.
    within: Mapping[str, str] | None = None
