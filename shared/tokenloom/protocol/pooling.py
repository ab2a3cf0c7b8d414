"""What passes between a router and a worker whose model embeds or reranks."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


class Task(enum.StrEnum):
    """What a model does."""

    GENERATE = "generate"
    EMBED = "embed"
    RERANK = "rerank"


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingRules:
    """The part of a `ModelCard` that only a model that embeds or reranks has."""

    task: Task
    dimensions: int  # of a whole vector; 1 for a reranker
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name
    default_prompt_name: str = ""
    lowercase: bool = False  # before the tokenizer's own normalizer
    # Jinja. If there is one, a text is a message of the role "user", a pair is a "query" and a "document", and a prompt
    # is a "system" message before them. If not, the prompt goes before the first text, and the tokenizer adds markers.
    template: str = ""
    template_kwargs: str = ""  # a JSON object of its further variables, such as add_generation_prompt


@dataclass(frozen=True, slots=True)
class PoolRequest:
    """Some texts or pairs, packed one after another. None is empty, or longer than the model's `max_model_len`."""

    token_ids: bytes  # little-endian int32
    lengths: Sequence[int]
    token_types: bytes = b""  # a byte for each token; if empty, all are 0
    prompt_tokens: int = 0  # at the start of each text, markers included. The model's pooling may leave them out.
    dimensions: int = 0  # keep only so many, then normalize again if the model normalizes; 0 keeps all
    priority: int = 0
    tenant: str = ""
    tenant_weight: int = 1
    bulk: bool = False  # one of several parts of a request. Among equal priorities, the others go first.
