"""Names the field at fault as the body has it. The pipeline names fields as gRPC has them."""

import contextlib
import re
from collections.abc import Iterator, Mapping

from tokenloom.errors import TokenloomError

# Each of the pipeline's fields, and those of a body that it may come from, the strongest first.
_SOURCES = {
    "max_tokens": ("max_completion_tokens",),
    "prompt_token_ids": ("prompt",),
    "prompt_logprobs": ("prompt_logprobs", "logprobs"),
    "reasoning_budget": ("reasoning_budget", "thinking_token_budget"),
    "allowed_tools": ("tool_choice",),
    "logprobs": ("top_logprobs",),
    "json_schema": ("response_format", "guided_json", "structured_outputs"),
    "regex": ("guided_regex", "guided_choice", "structured_outputs"),
    "grammar": ("guided_grammar", "structured_outputs"),
}
_FUNCTION = re.compile(r"((?:tools|tool_calls)\[\d+\])\.(name|parameters|arguments)$")
_IMAGES = re.compile(r"\.images(\[\d+\])?$")
_FIRST = re.compile(r"[^.\[]*")


@contextlib.contextmanager
def as_sent(spellings: Mapping[str, str]) -> Iterator[None]:
    """`spellings` has the body's fields, each with the name that the client gave it."""
    try:
        yield
    except TokenloomError as error:
        if error.param:
            path = _IMAGES.sub(".content", _FUNCTION.sub(r"\1.function.\2", error.param))
            error.param = _FIRST.sub(lambda first: _source(first[0], spellings), path, count=1)
        raise


def _source(field: str, spellings: Mapping[str, str]) -> str:
    return next((spellings[each] for each in (*_SOURCES.get(field, ()), field) if each in spellings), field)
