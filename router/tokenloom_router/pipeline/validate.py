"""Checks every field of a request, sizes before contents. Errors name the field, the value and the range."""

import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenloom.errors import InvalidArgumentError, context_exceeded, quote
from tokenloom.protocol.request import Message, Request
from tokenloom.protocol.tokens import ModelCard, Sampling
from tokenloom_router.text.chat.options import check_options
from tokenloom_router.text.grammars.constraint import Constraint
from tokenloom_router.text.model_text import ModelText
from tokenloom_router.text.tools import checks

MAX_CHOICES = 128
MAX_ALTERNATIVES = 20
MAX_STOP_STRINGS = 32
MAX_LABEL_CHARACTERS = 256  # a stop string, a bad word, a request id or a cache salt
MAX_LISTED_TOKENS = 1024  # in stop_token_ids and logit_bias
MAX_ALLOWED_TOKENS = 1 << 16
MAX_BAD_WORDS = 256
MAX_MESSAGES = 4096
MAX_PARTS = 1 << 14  # in all messages together
MAX_IMAGES = 1024  # whatever the model
MAX_TEXT_CHARACTERS = 1 << 20  # this and the next grow for a model whose context holds more
MAX_CONVERTED_TOKENS = 1 << 16  # in Tokenize and Detokenize
MAX_GRAMMAR_CHARACTERS = 1 << 18
_CONSTRAINTS = ("json_schema", "regex", "grammar")
_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class _Range:
    low: float
    high: float = math.inf

    def check(self, field: str, value: float | None, subject: str = "") -> None:
        """`subject` is what the message calls the value, if not the field."""
        if value is None:
            return
        if self.low <= value <= self.high:  # NaN fails every comparison
            return
        upper = "" if self.high == math.inf else f" and at most {self.high}"
        raise InvalidArgumentError(f"{subject or field} is {value}; it must be at least {self.low}{upper}", param=field)


_RANGES = {
    "max_tokens": _Range(1),
    "min_tokens": _Range(0),
    "reasoning_budget": _Range(0),
    "n": _Range(1, MAX_CHOICES),
    "temperature": _Range(0, 1_000_000),
    "top_p": _Range(0, 1),
    "top_k": _Range(0),
    "min_p": _Range(0, 1),
    "repetition_penalty": _Range(0.01, 100),
    "presence_penalty": _Range(-2, 2),
    "frequency_penalty": _Range(-2, 2),
    "logprobs": _Range(0, MAX_ALTERNATIVES),
    "prompt_logprobs": _Range(0, MAX_ALTERNATIVES),
}
_BIAS = _Range(-100, 100)
_DEFAULTED = (
    "min_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


def check_request(request: Request) -> None:
    """All that can be checked without knowing the model."""
    _check_one_input(
        prompt=request.prompt is not None, prompt_token_ids=request.prompt_token_ids, messages=request.messages
    )
    for field, allowed in _RANGES.items():
        if (value := getattr(request, field)) is not None:
            allowed.check(field, value)
    if request.truncate_prompt_tokens != -1:
        _Range(1).check("truncate_prompt_tokens", request.truncate_prompt_tokens)
    for field, most in (("stop", MAX_STOP_STRINGS), ("bad_words", MAX_BAD_WORDS)):
        _check_length(field, texts := getattr(request, field), most, "strings")
        for index, text in enumerate(texts):
            _Range(1, MAX_LABEL_CHARACTERS).check(f"{field}[{index}]", len(text), f"the length of {field}[{index}]")
    _check_length("allowed_token_ids", request.allowed_token_ids, MAX_ALLOWED_TOKENS, "entries")
    for field in ("request_id", "cache_salt"):
        _check_length(field, getattr(request, field), MAX_LABEL_CHARACTERS, "characters")
    for field in ("stop_token_ids", "logit_bias"):
        _check_length(field, getattr(request, field), MAX_LISTED_TOKENS, "entries")
    for token, bias in request.logit_bias.items():
        _BIAS.check(f"logit_bias[{token}]", bias)
    _check_constraints(request)
    checks.check_offer(request.tools, request.messages)
    checks.check_choice(request)
    if request.messages:
        _check_messages(request.messages)
    check_options(request)


def constraint_of(request: Request) -> Constraint | None:
    """What constrains a checked request's answer, apart from its tools."""
    return next((Constraint.of(field, text) for field in _CONSTRAINTS if (text := getattr(request, field))), None)


def constrain_sampling(
    field: str, request: Request, sampling: Sampling, card: ModelCard, text: ModelText, free_text: bool = False
) -> Sampling:
    """Under a grammar, an answer can only end where the grammar does. With `free_text`, that is nearly anywhere."""
    tokenizer = text.need_tokenizer(field)
    if not card.eos_token_ids:
        raise InvalidArgumentError(f"{field} needs an end-of-sequence token, and {card.name} has none", param=field)
    if request.stop and field in ("regex", "grammar"):  # beside JSON, they end only the text outside it
        raise InvalidArgumentError(
            f"stop could cut short the text that {field} asks for; leave one of them out", param="stop"
        )
    for token in () if free_text else request.stop_token_ids:
        if token not in card.eos_token_ids and tokenizer.token_bytes(token):
            raise InvalidArgumentError(
                f"stop_token_ids holds {token}, which is text that {field} may need", param="stop_token_ids"
            )
    least = sampling.max_tokens if request.ignore_eos else sampling.min_tokens
    return replace(sampling, stop_token_ids=sampling.stop_token_ids.union(card.eos_token_ids), min_tokens=least)


def check_against_model(request: Request, card: ModelCard, text: ModelText) -> None:
    """What must hold before it is worth tokenizing."""
    if not request.prompt_token_ids:
        check_input(request.prompt, request.messages, card)
    elif request.truncate_prompt_tokens is None:
        _check_prompt_length("prompt_token_ids", len(request.prompt_token_ids), card)
    for field in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
        _check_token_ids(field, getattr(request, field), card)
    if request.stop:
        text.need_tokenizer("stop")


def encoding_limit(request: Request, card: ModelCard) -> int:
    """A text of far more tokens than this is not worth encoding."""
    return card.max_model_len + (0 if request.truncate_prompt_tokens is None else conversion_limit(card))


def truncated(request: Request, prompt: Sequence[int], card: ModelCard) -> list[int]:
    """The end of the prompt that `truncate_prompt_tokens` leaves."""
    most = request.truncate_prompt_tokens or len(prompt)
    if most == -1:
        most = max(card.max_model_len - (request.max_tokens or request.default_max_tokens or 1), 1)
    if most < len(prompt) and any(message.all_images for message in request.messages):
        raise InvalidArgumentError(
            f"truncate_prompt_tokens leaves {most} of {len(prompt)} tokens, and a prompt with images cannot be cut; "
            "send fewer messages",
            param="truncate_prompt_tokens",
        )
    return list(prompt[-most:])


def resolve_sampling(request: Request, prompt: Sequence[int], card: ModelCard) -> Sampling:
    """Checks the tokenized prompt, and fills in what the client left out."""
    field = "prompt_token_ids" if request.prompt_token_ids else "messages" if request.messages else "prompt"
    _check_prompt_length(field, len(prompt), card)
    _check_token_ids(field, prompt, card)  # a text too, since a tokenizer can know more tokens than its model
    room = card.max_model_len - len(prompt)
    max_tokens = request.max_tokens or min(room, request.default_max_tokens or room)
    if max_tokens > room:
        problem = f"max_tokens is {max_tokens}, but a prompt of {len(prompt)} tokens leaves room for 1 to {room}"
        raise context_exceeded(problem, card.max_model_len, "max_tokens")
    _Range(0, max_tokens).check("min_tokens", request.min_tokens)
    stop_ids = frozenset((*request.stop_token_ids, *(() if request.ignore_eos else card.eos_token_ids)))
    if request.min_tokens and len(stop_ids) == card.vocab_size:
        raise InvalidArgumentError(
            "stop_token_ids holds every token, so none is left to reach min_tokens with", param="stop_token_ids"
        )

    settings: dict[str, Any] = {}
    for name in _DEFAULTED:
        value = getattr(request, name)
        if value is None and (value := card.sampling_defaults.get(name)) is not None:
            _RANGES[name].check(name, value, f"{name} is unset, and the model's default for it")
        if value is not None:
            settings[name] = min(int(value), card.vocab_size) if name == "top_k" else value
    if settings.get("top_p") == 0:  # the smallest set of tokens that there is
        settings |= {"top_p": 1.0, "top_k": 1}
    return Sampling(
        max_tokens=max_tokens,
        seed=random.getrandbits(53) if request.seed is None else request.seed,  # a JavaScript number holds 53 bits
        logit_bias=dict(request.logit_bias),
        stop_token_ids=stop_ids,
        logprobs=request.logprobs,
        prompt_logprobs=request.prompt_logprobs,
        **settings,
    )


def check_tokenize(request: Request) -> None:
    _check_one_input(prompt=request.prompt is not None, messages=request.messages)
    _check_messages(request.messages)
    checks.check_offer(request.tools, request.messages)
    check_options(request)


def check_input(prompt: str | None, messages: Sequence[Message], card: ModelCard) -> None:
    _check_text_size(prompt, messages, card)
    if messages:
        _check_images(messages, card)


def check_detokenize(token_ids: Sequence[int], card: ModelCard) -> None:
    _check_length("token_ids", token_ids, conversion_limit(card), "tokens")
    _check_token_ids("token_ids", token_ids, card)


def conversion_limit(card: ModelCard) -> int:
    return max(MAX_CONVERTED_TOKENS, card.max_model_len)


def text_size(prompt: str | None, messages: Sequence[Message]) -> int:
    if prompt is not None:
        return len(prompt)
    return sum(
        len(message.as_text())
        + len(message.reasoning)
        + sum(len(call.id) + len(call.arguments) for call in message.tool_calls)
        for message in messages
    )


def image_bytes(messages: Sequence[Message]) -> int:
    return sum(len(data) for message in messages for data in message.all_images)


def _check_one_input(**inputs: object) -> None:
    given = [field for field, value in inputs.items() if value]
    if len(given) != 1:
        raise InvalidArgumentError(
            f"exactly one of {', '.join(inputs)} must be set, not {' and '.join(given) or 'none'}"
        )


def _check_constraints(request: Request) -> None:
    given = [field for field in _CONSTRAINTS if getattr(request, field) is not None]
    if len(given) > 1:
        raise InvalidArgumentError(
            f"{given[0]} and {given[1]} are both set; an answer takes one constraint", param=given[1]
        )
    for field in given:
        _Range(1, MAX_GRAMMAR_CHARACTERS).check(field, len(getattr(request, field)), f"the length of {field}")


def _check_length(field: str, values: Collection[object], limit: int, unit: str) -> None:
    if len(values) > limit:
        raise InvalidArgumentError(f"{field} has {len(values)} {unit}; at most {limit} are allowed", param=field)


def _check_messages(messages: Sequence[Message]) -> None:
    _check_length("messages", messages, MAX_MESSAGES, "entries")
    _check_length("messages", range(sum(len(message.parts) for message in messages)), MAX_PARTS, "parts")
    _check_length("messages", range(sum(len(message.all_images) for message in messages)), MAX_IMAGES, "images")
    for index, message in enumerate(messages):
        field = f"messages[{index}]"
        if message.role not in _ROLES:
            raise InvalidArgumentError(
                f"{field}.role is {quote(message.role)}; it must be one of {', '.join(_ROLES)}", param=f"{field}.role"
            )
        if message.parts and (message.content or message.images):
            raise InvalidArgumentError(
                f"{field}.parts is set beside content or images; put all of them in parts", param=f"{field}.parts"
            )
        for part in ("name", "tool_call_id"):
            _check_length(f"{field}.{part}", getattr(message, part), MAX_LABEL_CHARACTERS, "characters")
    checks.check_history(messages)


def _check_images(messages: Sequence[Message], card: ModelCard) -> None:
    """What needs no look into the files."""
    counts, rule = [len(message.all_images) for message in messages], card.image_rule
    if not any(counts):
        return
    if rule is None or not card.max_images:
        first = next(index for index, count in enumerate(counts) if count)
        field = f"messages[{first}].{'content' if messages[first].parts else 'images'}"
        raise InvalidArgumentError(f"{field} holds an image, and {card.name} takes text only", param=field)
    if sum(counts) > card.max_images:
        raise InvalidArgumentError(
            f"messages has {sum(counts)} images; at most {card.max_images} are allowed (--limit-images-per-request)",
            param="messages",
        )


def _check_text_size(prompt: str | None, messages: Sequence[Message], card: ModelCard) -> None:
    field, limit = "messages" if prompt is None else "prompt", max(MAX_TEXT_CHARACTERS, 16 * card.max_model_len)
    if (size := text_size(prompt, messages)) > limit:
        raise context_exceeded(f"{field} has {size} characters; at most {limit} are allowed", card.max_model_len, field)


def _check_prompt_length(field: str, length: int, card: ModelCard) -> None:
    context = card.max_model_len
    if not 0 < length < context:
        problem = f"{field} has {length} tokens; a prompt may have 1 to {context - 1}"
        raise context_exceeded(problem, context, field) if length else InvalidArgumentError(problem, param=field)


def _check_token_ids(field: str, token_ids: Collection[int], card: ModelCard) -> None:
    for token in (min(token_ids), max(token_ids)) if token_ids else ():
        if not 0 <= token < card.vocab_size:
            raise InvalidArgumentError(
                f"{field} holds token id {token}; ids go from 0 to {card.vocab_size - 1}", param=field
            )
