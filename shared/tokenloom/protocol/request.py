"""A request as a client words it, and the answer's pieces. Frontends translate to and from these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from tokenloom.protocol.pooling import Task
from tokenloom.protocol.tokens import FinishReason, TokenScore


@dataclass(frozen=True, slots=True)
class ToolCall:
    """In a stream, a call's first piece has its id and name, and the later ones only more of its arguments."""

    id: str
    name: str
    arguments: str
    index: int = 0  # among the calls of an answer
    raw: bool = False  # `arguments` is the text for a raw tool, and not JSON


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: str
    strict: bool = False
    raw: bool = False  # it takes one text in place of `parameters`, which one of the next two may constrain
    grammar: str = ""
    regex: str = ""


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str = ""
    images: Sequence[bytes] = ()
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""
    name: str = ""
    parts: Sequence[str | bytes] = ()  # texts and image files, in place of `content` and `images`
    reasoning: str = ""

    @property
    def ordered(self) -> Sequence[str | bytes]:
        """Its texts and images as the model sees them, in whichever of the two ways they were given."""
        return self.parts or (*self.images, self.content)

    @property
    def all_images(self) -> Sequence[bytes]:
        return self.images or [part for part in self.parts if isinstance(part, bytes)]

    def as_text(self, image: str = "") -> str:
        """With each part on a line of its own, and `image` in the place of each image."""
        return "\n".join(part if isinstance(part, str) else image for part in self.ordered)


@dataclass(frozen=True, slots=True)
class ChoiceSoFar:
    index: int
    token_ids: Sequence[int]
    finish_reason: FinishReason | None


@dataclass(frozen=True, slots=True)
class Resume:
    """What a client has of an answer that another router began."""

    fingerprint: str
    choices: Sequence[ChoiceSoFar]


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """Unchecked input, with the fields of `GenerateRequest`. None means that the client left a field out."""

    model: str = ""
    adapter: str = ""
    prompt: str | None = None
    prompt_token_ids: Sequence[int] = ()
    messages: Sequence[Message] = ()
    max_tokens: int | None = None
    default_max_tokens: int | None = None  # a protocol's own, which the context may lower
    min_tokens: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] = ()
    bad_words: Sequence[str] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    json_schema: str | None = None
    regex: str | None = None
    grammar: str | None = None
    tools: Sequence[Tool] = ()
    tool_choice: str | None = None
    parallel_tool_calls: bool = True
    allowed_tools: Sequence[str] = ()
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    chat_template_kwargs: str | None = None  # a JSON object
    documents: Sequence[str] = ()  # each a JSON object
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    priority: int = 0
    cache_salt: str = ""
    request_id: str = ""
    resume: Resume | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class RetrievalRequest:
    """Unchecked input, with the fields of `EmbedRequest` or, if it has a query, of `RerankRequest`."""

    model: str = ""
    texts: Sequence[str] = ()
    field: str = "texts"  # the client's name for them
    query: str | None = None
    dimensions: int | None = None
    top_n: int | None = None
    prompt_name: str | None = None
    prompt: str | None = None
    truncate: bool = False
    truncate_prompt_tokens: int | None = None  # with `truncate`: the length to cut at, if below the context
    max_tokens_per_doc: int | None = None
    priority: int = 0
    request_id: str = ""

    @property
    def task(self) -> Task:
        return Task.EMBED if self.query is None else Task.RERANK


@dataclass(frozen=True, slots=True, kw_only=True)
class Caller:
    """What a call says beside its message, unchecked."""

    api_key: str = field(default="", repr=False)
    timeout: float | None = None  # seconds to its deadline
    request_id: str = ""
    trace: Mapping[str, str] = field(default_factory=dict)  # W3C trace context

    @classmethod
    def from_headers(cls, headers: Mapping[str, str], timeout: float | None = None) -> Self:
        """Of HTTP or gRPC, by their names in lower case."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        return cls(
            api_key=(token if scheme.lower() == "bearer" else headers.get("x-api-key", "")).strip(),
            timeout=timeout,
            request_id=headers.get("x-request-id", ""),
            trace={name: headers[name] for name in ("traceparent", "tracestate") if name in headers},
        )


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0  # the part of `completion_tokens` that is reasoning


@dataclass(slots=True)  # this and the next are made for every token, and frozen ones take far longer to make
class ChoiceDelta:
    index: int
    text: str
    token_ids: Sequence[int]
    logprobs: Sequence[TokenScore]
    finish_reason: FinishReason | None
    tool_calls: Sequence[ToolCall] = ()
    reasoning: str = ""  # it comes before the text and the calls
    stop_string: str = ""  # the one that ended the choice, if any did


@dataclass(slots=True)
class Delta:
    """What an answer has gained since the last delta. The last one has the usage."""

    choices: Sequence[ChoiceDelta]
    prompt_logprobs: Sequence[TokenScore]
    usage: Usage | None
