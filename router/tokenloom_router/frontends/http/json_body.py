"""Reads a JSON body into typed fields, for every API on the HTTP port. A null is a field that was left out."""

import base64
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from tokenloom.errors import InvalidArgumentError, quote
from tokenloom.protocol import dialects

Int32 = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Json = dict[str, Any]
Body = TypeVar("Body", bound=Struct)

_MAX_MARKS = 1 << 20  # brackets and quotes. A short list or string is 20 times as large in memory as in a body.
_PLACE = re.compile(r"(.*) - at `(?:key` in `)?\$\.?(.*)`", re.DOTALL)
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)

# What Responses and Messages must not ignore: the fields of chat completions that neither has.
CHAT_ONLY: Mapping[str, tuple[object, ...]] = {
    **dialects.UNSUPPORTED,
    **dict.fromkeys(("max_completion_tokens", "response_format", "reasoning_effort", "think", "prompt_logprobs"), ()),
    **dict.fromkeys(("json_schema", "regex", "grammar", "structured_outputs"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_grammar", "guided_choice"), ()),
    **dict.fromkeys(("logprobs", "top_logprobs", "echo"), (False,)),
    **dict.fromkeys(("n", "best_of"), (1,)),
}


class Settings(Struct, kw_only=True):
    """The fields that every API passes to `Request` as they are."""

    model: str = ""
    adapter: str = ""
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    min_p: float | None = None
    seed: Int64 | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Int32, float] = {}
    allowed_token_ids: list[Int32] = []
    bad_words: list[str] = []
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    min_tokens: Int32 | None = None
    stop_token_ids: list[Int32] = []
    ignore_eos: bool = False
    priority: Int32 = 0
    cache_salt: str = ""
    request_id: str = ""

    def settings(self) -> Json:
        given = {name: getattr(self, name) for name in Settings.__struct_fields__}
        return given | {"top_k": 0 if self.top_k == -1 else self.top_k}  # vLLM's older way to turn it off


def parse(
    data: bytes, kind: type[Body], unsupported: Mapping[str, tuple[object, ...]]
) -> tuple[Body, Mapping[str, str]]:
    """The body, and the name under which the client sent each of its fields.

    `unsupported` has the fields that must not be ignored, each with the values that change nothing.
    """
    if len(data) > _MAX_MARKS and sum(map(data.count, b'[{"')) - data.count(b'\\"') > _MAX_MARKS:
        raise InvalidArgumentError(f"the body has more than {_MAX_MARKS} opening brackets and quotes; split it")
    try:
        fields = msgspec.json.decode(data.decode("utf-8-sig"), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidArgumentError(f"the body is not a JSON object: {error}") from None
    given = {name: value for name, value in fields.items() if value is not None}
    given, spellings = dialects.translate(given, frozenset(kind.__struct_fields__), unsupported)
    try:
        return msgspec.convert(given, kind, strict=False), spellings
    except RecursionError:
        raise InvalidArgumentError("the body is nested too deeply") from None
    except msgspec.ValidationError as error:
        problem, field = place.groups() if (place := _PLACE.fullmatch(str(error))) else (str(error), None)
        field = spellings.get(field or "", field)
        raise InvalidArgumentError(f"{field or 'the body'} is not valid: {problem[:200]}", param=field) from None


def json_text(value: object) -> str:
    """A string is taken to be JSON already."""
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return msgspec.json.encode(value).decode()
    except RecursionError:
        raise InvalidArgumentError("the body is nested too deeply") from None


def data_url_bytes(url: str, field: str) -> bytes:
    if not (start := _DATA_URL.match(url)):
        raise InvalidArgumentError(
            f"{field} is {quote(url, 40)}; this server fetches nothing, so it must be data:image/...;base64,...",
            param=field,
        )
    return base64_bytes(url[start.end() :], field)


def base64_bytes(text: str, field: str) -> bytes:
    try:
        return base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError as error:
        raise InvalidArgumentError(f"{field} is not valid base64: {error}", param=field) from None
