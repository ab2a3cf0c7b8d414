"""A request and its results as token ids: all that passes between a router and a worker."""

import enum
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from tokenloom.errors import InvalidArgumentError, TokenloomError
from tokenloom.protocol.images import ImageRule, PlacedImage
from tokenloom.protocol.pooling import PoolingRules, Task
from tokenloom.protocol.text_rules import ChatFormat, Infilling, SentencePieceRules


class FinishReason(enum.IntEnum):
    """Numbered as on the wire."""

    STOP = 1
    LENGTH = 2
    TOOL_CALLS = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """Checked settings, with every default applied."""

    max_tokens: int
    seed: int = 0
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop_token_ids: frozenset[int] = frozenset()  # end-of-sequence ids included
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    allowed_tokens: bytes = b""  # a bit for each token that may be drawn, lowest first; if empty, all may
    banned_sequences: Sequence[tuple[int, ...]] = ()  # no answer gets the token that would complete one

    @property
    def filters_tokens(self) -> bool:
        return bool(self.allowed_tokens or self.banned_sequences)

    @property
    def penalizes(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


@dataclass(frozen=True, slots=True)
class AdapterVersion:
    name: str
    digest: str  # of its files' content, so a replaced adapter is another one


@dataclass(frozen=True, slots=True)
class BlockSource:
    """A worker that has a request's KV blocks, or will compute them."""

    address: str
    tls_name: str  # in its certificate
    worker: str  # this and the next are its `TransferIdentity`
    layout: str
    min_tokens: int  # fewer than this are computed in place
    marks: Sequence[int] = ()  # of the prompt's prefixes, for it to tell routers of


@dataclass(frozen=True, slots=True)
class TokenRequest:
    """A request's whole state. Any worker with the same fingerprint can carry it on from here."""

    prompt: Sequence[int]
    sampling: Sampling
    # The unfinished choices by index, each with the tokens that it already has.
    choices: Mapping[int, Sequence[int]] = field(default_factory=lambda: {0: ()})
    priority: int = 0
    cache_salt: str = ""
    images: Sequence[PlacedImage] = ()  # in the order of the prompt
    adapter: AdapterVersion | None = None
    grammar: str = ""  # in llguidance's form
    tenant: str = ""  # whose request it is: the name of an API key, never the key
    tenant_weight: int = 1  # busy tenants share the batch slots in proportion to this
    turn: int = 0  # if the answer may be a tool call: the mark under which a worker may be told to keep its prefix
    source: BlockSource | None = None


class SlotDemand(NamedTuple):
    """What a request asks of a worker's batch slots."""

    tenant: str = ""
    tenant_weight: int = 1
    priority: int = 0
    choices: int = 1  # unfinished

    @classmethod
    def of(cls, request: TokenRequest) -> "SlotDemand":
        return cls(request.tenant, request.tenant_weight, request.priority, len(request.choices))

    @property
    def can_yield(self) -> bool:
        """Whether it may have to give up slots to an equally urgent request. One choice of no tenant never does."""
        return self.choices > (0 if self.tenant else 1)


def count_demand(choices: Counter[int], yielding: Counter[SlotDemand], demand: SlotDemand, change: int) -> None:
    """Adds or removes a request, in the choices by priority and in the requests that can yield. Neither keeps a 0."""
    if count := choices.pop(demand.priority, 0) + change * demand.choices:
        choices[demand.priority] = count
    if demand.can_yield and (count := yielding.pop(demand, 0) + change):
        yielding[demand] = count


@dataclass(frozen=True, slots=True)
class TokenScore:
    token_id: int
    logprob: float | None  # None for a prompt's first token
    top: Sequence[tuple[int, float]] = ()


@dataclass(slots=True)  # there is one for every token, and a frozen one takes seven times as long to make
class TokenEvent:
    """What one step did for one choice."""

    key: int
    choice: int
    token_ids: Sequence[int] = ()
    logprobs: Sequence[TokenScore] = ()
    finish_reason: FinishReason | None = None
    cached_tokens: int | None = None  # comes with a request's first token
    prompt_logprobs: Sequence[TokenScore] = ()  # an engine gives them chunk by chunk, a worker with the first token
    error: str | None = None  # ends the whole request
    refused: bool = False  # the error is the request's fault, or its adapter's
    stale: bool = False  # the error is that this worker lacks that version of the adapter; another may have it
    param: str = ""  # these two are those of the error that refused the request
    code: str = ""
    pooled: bytes = b""  # answers a `PoolRequest`: a vector or a score for each text, as little-endian float32

    @classmethod
    def failure(cls, key: int, choice: int, error: TokenloomError, stale: bool = False) -> Self:
        if isinstance(error, InvalidArgumentError):
            return cls(key, choice, error=str(error), refused=True, param=error.param or "", code=error.code)
        return cls(key, choice, error=str(error), stale=stale)


@dataclass(frozen=True, slots=True)
class Load:
    running: int = 0  # choices
    waiting: int = 0
    kv_cache_usage: float = 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelCard:
    """All that a router knows of a model, so that it needs none of the model's files."""

    name: str
    fingerprint: str
    dtype: str
    quantization: str = ""
    kv_cache_dtype: str = ""
    max_model_len: int
    vocab_size: int
    eos_token_ids: Sequence[int]
    sampling_defaults: Mapping[str, float]
    tokenizer: str  # in the form of tokenizer.json; or else
    sentencepiece: SentencePieceRules | None  # or neither
    chat_template: str  # Jinja; or else
    chat_format: ChatFormat | None  # or neither
    infilling: Infilling | None
    special_tokens: Mapping[str, str]
    device: str
    kernels: str
    reproducible: bool
    max_batch_size: int
    tool_format: ChatFormat | None = None  # for requests with tools, in place of a template that has no way for them
    response_template: str = ""  # the tokenizer's, as JSON: how the model marks the parts of its answer
    image_rule: ImageRule | None = None
    max_images: int = 0  # in a request; these two may differ among workers with one fingerprint
    max_image_pixels: int = 0
    pooling: PoolingRules | None = None  # if it embeds or reranks

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else Task.GENERATE

    def allows(self, images: Sequence[PlacedImage]) -> bool:
        return len(images) <= self.max_images and all(image.pixels <= self.max_image_pixels for image in images)


@dataclass(frozen=True, slots=True)
class AdapterCard:
    version: AdapterVersion
    kind: str  # lora, prompt or prefix
    # The model as this adapter's requests see it. Its context, vocabulary, tokenizer, chat format, end-of-sequence
    # ids and sampling defaults may differ from the base's; its name and fingerprint do not.
    model: ModelCard
    text_digest: str  # equal for adapters with the same tokenizer and chat format; empty if those are the base's


@dataclass(frozen=True, slots=True)
class AdapterUse:
    """A worker's adapters at one moment. The names are bounded by its slots and its queue."""

    slots: int = 0
    loaded: frozenset[str] = frozenset()  # on the device
    running: frozenset[str] = frozenset()
    waiting: frozenset[str] = frozenset()  # for their weights, or for a slot
    device_bytes: int = 0
    host_bytes: int = 0
    # Since the start:
    reads: int = 0  # from disk
    loads: int = 0  # onto the device
    evictions: int = 0
    failures: int = 0
