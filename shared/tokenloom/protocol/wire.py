"""Translates the types of `tokenloom.protocol.tokens` to and from their protobuf messages."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeVar, cast

from tokenloom.protocol.images import ImageRule, PlacedImage
from tokenloom.protocol.pooling import PoolingRules, PoolRequest, Task
from tokenloom.protocol.text_rules import AddedToken, ChatFormat, Infilling, SentencePieceRules
from tokenloom.protocol.tokens import (
    AdapterCard,
    AdapterVersion,
    BlockSource,
    FinishReason,
    Load,
    ModelCard,
    Sampling,
    SlotDemand,
    TokenEvent,
    TokenRequest,
    TokenScore,
)
from tokenloom.v1 import inference_pb2
from tokenloom.worker.v1 import worker_pb2

T = TypeVar("T")

_TOKEN_IDS = worker_pb2.Event.DESCRIPTOR.fields_by_name["token_ids"]


def _fields_of(record: Any, source: object) -> dict[str, Any]:
    """Reads a dataclass's fields from one of its instances, or from the message with the same names."""
    return {name: getattr(source, name) for name in record.__dataclass_fields__}


def encode_finish_reason(reason: FinishReason | None) -> inference_pb2.FinishReason.ValueType:
    return cast("inference_pb2.FinishReason.ValueType", reason or 0)


class Lazy(Sequence[T]):
    """A repeated field, translated when it is first read. Counting or passing on a long one costs nothing."""

    def __init__(self, messages: Sequence[Any], translate: Callable[[Any], T]) -> None:
        self.messages = messages
        self._translate = translate
        self._items: list[T] = []

    def __len__(self) -> int:
        return len(self.messages)

    def __iter__(self) -> Iterator[T]:
        self._items = self._items or [*map(self._translate, self.messages)]
        return iter(self._items)

    def __getitem__(self, index: Any) -> Any:
        item = self.messages[index]
        return Lazy(item, self._translate) if isinstance(index, slice) else self._translate(item)


def encode_scores(scores: Sequence[TokenScore]) -> Sequence[inference_pb2.TokenLogprob]:
    if isinstance(scores, Lazy):
        return scores.messages
    return [
        inference_pb2.TokenLogprob(
            token_id=score.token_id,
            logprob=score.logprob,
            top=[inference_pb2.Alternative(token_id=token, logprob=logprob) for token, logprob in score.top],
        )
        for score in scores
    ]


def _decode_score(message: inference_pb2.TokenLogprob) -> TokenScore:
    logprob = message.logprob if message.HasField("logprob") else None
    return TokenScore(message.token_id, logprob, [(other.token_id, other.logprob) for other in message.top])


def encode_request(key: int, request: TokenRequest) -> worker_pb2.Submit:
    banned = [worker_pb2.TokenSequence(token_ids=tokens) for tokens in request.sampling.banned_sequences]
    sampling: dict[str, Any] = _fields_of(Sampling, request.sampling) | {"banned_sequences": banned}
    return worker_pb2.Submit(
        key=key,
        prompt=request.prompt,
        sampling=worker_pb2.Sampling(**sampling),
        choices=[worker_pb2.Progress(index=index, generated=tokens) for index, tokens in request.choices.items()],
        priority=request.priority,
        cache_salt=request.cache_salt,
        images=[worker_pb2.PlacedImage(**_fields_of(PlacedImage, image)) for image in request.images],
        adapter=worker_pb2.AdapterVersion(**_fields_of(AdapterVersion, request.adapter)) if request.adapter else None,
        grammar=request.grammar,
        tenant=request.tenant,
        tenant_weight=request.tenant_weight,
        turn=request.turn,
        source=worker_pb2.BlockSource(**_fields_of(BlockSource, request.source)) if request.source else None,
    )


def decode_request(message: worker_pb2.Submit) -> TokenRequest:
    sampling = message.sampling
    settings: dict[str, Any] = _fields_of(Sampling, sampling) | {
        "logit_bias": dict(sampling.logit_bias),
        "banned_sequences": tuple(tuple(each.token_ids) for each in sampling.banned_sequences),
        "stop_token_ids": frozenset(sampling.stop_token_ids),
        "logprobs": sampling.logprobs if sampling.HasField("logprobs") else None,
        "prompt_logprobs": sampling.prompt_logprobs if sampling.HasField("prompt_logprobs") else None,
    }
    return TokenRequest(
        message.prompt[:],
        Sampling(**settings),
        {choice.index: choice.generated[:] for choice in message.choices},
        message.priority,
        message.cache_salt,
        tuple(
            PlacedImage(each.data, each.digest, each.pixels, each.tile_starts[:], tuple(each.token_grid))
            for each in message.images
        ),
        AdapterVersion(message.adapter.name, message.adapter.digest) if message.HasField("adapter") else None,
        message.grammar,
        message.tenant,
        max(message.tenant_weight, 1),
        message.turn,
        _decode_source(message.source) if message.HasField("source") else None,
    )


def _decode_source(message: worker_pb2.BlockSource) -> BlockSource:
    return replace(BlockSource(**_fields_of(BlockSource, message)), marks=message.marks[:])


def encode_pool(key: int, request: PoolRequest) -> worker_pb2.Pool:
    return worker_pb2.Pool(key=key, **_fields_of(PoolRequest, request))


def decode_pool(message: worker_pb2.Pool) -> PoolRequest:
    others: dict[str, Any] = {"lengths": message.lengths[:], "tenant_weight": max(message.tenant_weight, 1)}
    return PoolRequest(**_fields_of(PoolRequest, message) | others)


def encode_event(key: int, event: TokenEvent) -> worker_pb2.Event:
    """`key` is the router's name for the request, which differs from the engine's."""
    return worker_pb2.Event(
        key=key,
        choice=event.choice,
        token_ids=event.token_ids,
        logprobs=encode_scores(event.logprobs),
        finish_reason=encode_finish_reason(event.finish_reason),
        cached_tokens=event.cached_tokens,
        prompt_logprobs=encode_scores(event.prompt_logprobs),
        error=event.error,
        refused=event.refused,
        stale=event.stale,
        param=event.param,
        code=event.code,
        pooled=event.pooled,
    )


def decode_event(message: worker_pb2.Event) -> TokenEvent:
    fields = message.ListFields()  # those that are set, by number
    if fields and fields[-1][0] is _TOKEN_IDS:  # as in the middle of an answer; reading the empty ones takes longer
        return TokenEvent(message.key, message.choice, fields[-1][1][:])
    return TokenEvent(
        message.key,
        message.choice,
        message.token_ids[:],
        [_decode_score(score) for score in message.logprobs] if message.logprobs else (),
        FinishReason(message.finish_reason) if message.finish_reason else None,
        message.cached_tokens if message.HasField("cached_tokens") else None,
        Lazy(message.prompt_logprobs, _decode_score) if message.prompt_logprobs else (),
        message.error if message.HasField("error") else None,
        message.refused,
        message.stale,
        message.param,
        message.code,
        message.pooled,
    )


def encode_load(load: Load) -> worker_pb2.Load:
    return worker_pb2.Load(running=load.running, waiting=load.waiting, kv_cache_usage=load.kv_cache_usage)


def decode_load(message: worker_pb2.Load) -> Load:
    return Load(message.running, message.waiting, message.kv_cache_usage)


def encode_demands(demands: Mapping[SlotDemand, int]) -> list[worker_pb2.RequestGroup]:
    return [worker_pb2.RequestGroup(**demand._asdict(), requests=count) for demand, count in demands.items()]


def decode_demands(groups: Iterable[worker_pb2.RequestGroup]) -> dict[SlotDemand, int]:
    return {SlotDemand(each.tenant, each.tenant_weight, each.priority, each.choices): each.requests for each in groups}


def encode_card(card: ModelCard) -> worker_pb2.ModelCard:
    return worker_pb2.ModelCard(**asdict(card))


def _decode_sentencepiece(message: worker_pb2.SentencePieceRules) -> SentencePieceRules:
    containers: dict[str, Any] = {
        "added": tuple(AddedToken(**_fields_of(AddedToken, token)) for token in message.added),
        "before": tuple(message.before),
        "after": tuple(message.after),
        "stand_ins": dict(message.stand_ins),
    }
    return SentencePieceRules(**_fields_of(SentencePieceRules, message) | containers)


def _decode_chat_format(message: worker_pb2.ChatFormat) -> ChatFormat:
    others: dict[str, Any] = {
        "default_system": message.default_system if message.HasField("default_system") else None,
        "stops": tuple(message.stops),
    }
    return ChatFormat(**_fields_of(ChatFormat, message) | others)


def _decode_infilling(message: worker_pb2.Infilling) -> Infilling:
    containers: dict[str, Any] = {"opening": tuple(message.opening)}
    return Infilling(**_fields_of(Infilling, message) | containers)


def _decode_pooling(message: worker_pb2.PoolingRules) -> PoolingRules:
    others: dict[str, Any] = {"task": Task(message.task), "prompts": dict(message.prompts)}
    return PoolingRules(**_fields_of(PoolingRules, message) | others)


def decode_card(message: worker_pb2.ModelCard) -> ModelCard:
    containers: dict[str, Any] = {
        "eos_token_ids": tuple(message.eos_token_ids),
        "sampling_defaults": dict(message.sampling_defaults),
        "special_tokens": dict(message.special_tokens),
        "sentencepiece": _decode_sentencepiece(message.sentencepiece) if message.HasField("sentencepiece") else None,
        "chat_format": _decode_chat_format(message.chat_format) if message.HasField("chat_format") else None,
        "tool_format": _decode_chat_format(message.tool_format) if message.HasField("tool_format") else None,
        "infilling": _decode_infilling(message.infilling) if message.HasField("infilling") else None,
        "pooling": _decode_pooling(message.pooling) if message.HasField("pooling") else None,
        "image_rule": ImageRule(**_fields_of(ImageRule, message.image_rule))
        if message.HasField("image_rule")
        else None,
    }
    return ModelCard(**_fields_of(ModelCard, message) | containers)


def without_text(card: ModelCard) -> ModelCard:
    """Tokenizer and chat format are nearly all of a card's size."""
    return replace(card, tokenizer="", sentencepiece=None, chat_template="", chat_format=None, tool_format=None)


def encode_adapter_card(card: AdapterCard) -> worker_pb2.AdapterCard:
    return worker_pb2.AdapterCard(**asdict(card))


def decode_adapter_card(message: worker_pb2.AdapterCard) -> AdapterCard:
    version = AdapterVersion(message.version.name, message.version.digest)
    return AdapterCard(version, message.kind, decode_card(message.model), message.text_digest)
