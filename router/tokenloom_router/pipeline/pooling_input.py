"""Checks a request to embed or rerank, and packs its texts into parts for workers."""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tokenloom.errors import InvalidArgumentError, context_exceeded, quote, some_of
from tokenloom.protocol.pooling import PoolingRules, PoolRequest, Task
from tokenloom.protocol.request import RetrievalRequest
from tokenloom.protocol.tokens import ModelCard
from tokenloom_router.fleet.adapters import ServedModel
from tokenloom_router.keys import Tenant
from tokenloom_router.pipeline.validate import MAX_LABEL_CHARACTERS
from tokenloom_router.text.pooling.layout import Encoded, Framing
from tokenloom_router.text.tokenizers.prompt_size import PIECE_LENGTH

MAX_TEXTS = {Task.EMBED: 2048, Task.RERANK: 10_000}  # as OpenAI's and Cohere's
MAX_REQUEST_TOKENS = 1 << 22
MAX_REPEATED_CHARACTERS = 1 << 25  # of the query and the prompt, which are read again with the texts
_TEXTS_PER_CHOICE = 64
_CHARACTERS_PER_TEXT = 32  # a text costs this much time beside its own characters
# A part is short enough that other requests get their turn, and long enough to fill a device.
_PART_TOKENS_ON_A_CPU, _PART_TOKENS = 1024, 4096
_MOST_LISTED = 20


def check_retrieval(request: RetrievalRequest) -> None:
    """All that can be checked without knowing the model."""
    count, most = len(request.texts), MAX_TEXTS[request.task]
    if not 1 <= count <= most:
        raise _refusal(request.field, f"has {count} texts; it must have 1 to {most}")
    if request.query == "":
        raise _refusal("query", "is empty")
    for field in ("dimensions", "top_n", "max_tokens_per_doc", "truncate_prompt_tokens"):
        if (value := getattr(request, field)) is not None and value < 1:
            raise _refusal(field, f"is {value}; it must be at least 1")
    if request.prompt is not None and request.prompt_name is not None:
        raise _refusal("prompt", "and prompt_name are both set; set only one")
    for field, most in (("request_id", MAX_LABEL_CHARACTERS), ("prompt", PIECE_LENGTH)):
        if (length := len(getattr(request, field) or "")) > most:
            raise _refusal(field, f"has {length} characters; at most {most} are allowed")
    if (repeated := len(request.query or "") + len(request.prompt or "")) * count > MAX_REPEATED_CHARACTERS:
        most = MAX_REPEATED_CHARACTERS // repeated
        raise _refusal(request.field, f"has {count} texts; beside a query of this length, at most {most} are allowed")


def queue_places(request: RetrievalRequest) -> int:
    """What it counts as in the queue, in choices."""
    return math.ceil(len(request.texts) / _TEXTS_PER_CHOICE)


class Packer:
    """Give each of `slices` to `add` in turn, on any thread. Then `parts` has all the texts, in their order."""

    def __init__(self, request: RetrievalRequest, model: ServedModel, tenant: Tenant) -> None:
        card, rules = model.card, model.card.pooling
        assert rules
        if (request.dimensions or 0) > rules.dimensions:
            raise _refusal("dimensions", f"is {request.dimensions}, but {card.name} has only {rules.dimensions}")
        self.dimensions = request.dimensions or rules.dimensions
        self.tokens = 0
        self._request, self._model = request, model
        self._framing = _framing(request, card, rules)
        self._part_tokens = _PART_TOKENS_ON_A_CPU if card.device == "cpu" else _PART_TOKENS
        self._blank = PoolRequest(
            b"",
            (),
            dimensions=self.dimensions if self.dimensions < rules.dimensions else 0,
            priority=tenant.grant(request.priority),
            tenant=tenant.name,
            tenant_weight=tenant.weight,
        )
        self._parts: list[tuple[array[int], list[int], bytearray]] = []

    def slices(self) -> Iterator[tuple[range, int]]:
        """Of the texts, each with its size in characters. None takes long to encode, unless it is one text."""
        beside = _CHARACTERS_PER_TEXT + len(self._framing.prompt) + len(self._framing.query or "")
        start = size = 0
        for index, text in enumerate(self._request.texts):
            if size and size + len(text) + beside > PIECE_LENGTH:
                yield range(start, index), size
                start, size = index, 0
            size += len(text) + beside
        yield range(start, len(self._request.texts)), size

    def add(self, indices: range) -> None:
        layout, texts = self._model.text.pooling_layout, self._request.texts[indices.start : indices.stop]
        if not self._parts and self._framing.prompt:
            self._blank = replace(self._blank, prompt_tokens=layout.prompt_tokens(self._framing))
        for index, encoded in zip(indices, layout.encode(texts, self._framing), strict=True):
            self._check(index, encoded)
            length = len(encoded.token_ids)
            if not self._parts or len(self._parts[-1][0]) + length > self._part_tokens:
                self._parts.append((array("i"), [], bytearray()))
            token_ids, lengths, token_types = self._parts[-1]
            token_ids.fromlist(encoded.token_ids)
            lengths.append(length)
            token_types += encoded.token_types
            self.tokens += length
        if self.tokens > MAX_REQUEST_TOKENS:
            raise _refusal(self._request.field, f"has more than {MAX_REQUEST_TOKENS} tokens; send several requests")

    def __len__(self) -> int:
        return len(self._parts)

    def parts(self) -> Iterator[PoolRequest]:
        for ids, lengths, types in self._parts:
            yield replace(
                self._blank, token_ids=ids.tobytes(), lengths=lengths, token_types=bytes(types), bulk=len(self) > 1
            )

    def _check(self, index: int, encoded: Encoded) -> None:
        request, card, ids = self._request, self._model.card, encoded.token_ids
        field = f"{request.field}[{index}]"
        if not ids:
            raise _refusal(field, "has no tokens, and this model needs at least one")
        if (highest := max(ids)) >= card.vocab_size:  # a tokenizer can know more tokens than its model
            raise _refusal(field, f"has the token {highest}, but the model's vocabulary ends at {card.vocab_size - 1}")
        if encoded.lost and not request.truncate:
            long = max(len(request.texts[index]), len(request.query or "")) + len(self._framing.prompt) > PIECE_LENGTH
            count = f"{'at least ' * long}{len(ids) + encoded.lost} tokens"
            advice = "shorten it, or set truncate to true"
            if request.query is not None:
                count, advice = (
                    f"{count} with the query",
                    "shorten it, limit max_tokens_per_doc, or set truncate to true",
                )
            raise context_exceeded(f"{field} has {count}; {advice}", card.max_model_len, field)


def _framing(request: RetrievalRequest, card: ModelCard, rules: PoolingRules) -> Framing:
    name, names = request.prompt_name, sorted(rules.prompts)
    if name is not None and name not in names:
        raise _refusal("prompt_name", f"is {quote(name)}, but {card.name} has {_listed(names)}")
    own = rules.prompts.get(rules.default_prompt_name if name is None else name, "")
    return Framing(
        min(card.max_model_len, request.truncate_prompt_tokens or card.max_model_len),
        own if request.prompt is None else request.prompt,
        request.prompt is None,
        request.query,
        request.max_tokens_per_doc,
    )


def _listed(names: Sequence[str]) -> str:
    return f"only {some_of(names[:_MOST_LISTED], len(names))}" if names else "no prompts; put the text itself in prompt"


def _refusal(field: str, problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{field} {problem}", param=field)
