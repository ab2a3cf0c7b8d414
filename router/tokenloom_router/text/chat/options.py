"""What a request tells the chat template, beside its messages and tools."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenloom.errors import InvalidArgumentError, quote
from tokenloom.protocol.request import Request
from tokenloom_router.text.tools.checks import read_object

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_MAX_VARIABLE_CHARACTERS = 1 << 16
_MAX_DOCUMENTS = 1024
_MAX_DOCUMENT_CHARACTERS = 1 << 20  # of all together
_OF_MESSAGES = ("chat_template_kwargs", "documents", "continue_final_message")


@dataclass(frozen=True, kw_only=True)
class TemplateOptions:
    variables: Mapping[str, Any] = field(default_factory=dict)
    effort: str | None = None
    documents: Sequence[Mapping[str, Any]] = ()
    opens_answer: bool = True
    continues: bool = False  # the prompt ends inside the last message
    cache_salt: str | None = None  # under which the ids of its messages are cached; None: they are not

    @staticmethod
    def of(request: Request, cache_salt: str | None = None) -> "TemplateOptions":
        """Of a request that passed `check_options`."""
        return TemplateOptions(
            variables=read_object(request.chat_template_kwargs or "{}", "chat_template_kwargs"),
            effort=request.reasoning_effort or None,
            documents=[read_object(text, f"documents[{index}]") for index, text in enumerate(request.documents)],
            opens_answer=request.add_generation_prompt is not False and not request.continue_final_message,
            continues=request.continue_final_message,
            cache_salt=cache_salt,
        )


NO_OPTIONS = TemplateOptions()


def check_options(request: Request) -> None:
    def refuse(name: str, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{name} {problem}", param=name)

    if request.reasoning_effort and request.reasoning_effort not in EFFORTS:
        raise refuse(
            "reasoning_effort", f"is {quote(request.reasoning_effort)}; it must be one of {', '.join(EFFORTS)}"
        )
    if (size := len(request.chat_template_kwargs or "")) > _MAX_VARIABLE_CHARACTERS:
        raise refuse("chat_template_kwargs", f"has {size} characters; at most {_MAX_VARIABLE_CHARACTERS} are allowed")
    if len(request.documents) > _MAX_DOCUMENTS or sum(map(len, request.documents)) > _MAX_DOCUMENT_CHARACTERS:
        raise refuse(
            "documents", f"may have at most {_MAX_DOCUMENTS} entries and {_MAX_DOCUMENT_CHARACTERS} characters"
        )
    for name in _OF_MESSAGES:
        if not request.messages and getattr(request, name) and getattr(request, name) != "{}":
            raise refuse(name, "is set, which needs messages and not a prompt")
    if request.continue_final_message and request.add_generation_prompt:
        raise refuse("continue_final_message", "and add_generation_prompt are both set; set only one")
    if request.continue_final_message and request.messages[-1].tool_calls:
        raise refuse("continue_final_message", "is set, and the last message ends in tool calls")
