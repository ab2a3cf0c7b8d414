"""An answer as a response object, or as the events that build one."""

import itertools
import random
import re
import time
from collections.abc import Iterator

from tokenloom.errors import ContextLengthExceededError, InvalidArgumentError, ResourceExhaustedError, TokenloomError
from tokenloom.protocol.request import Request
from tokenloom_router.frontends.http.blocks import Block, BlockReply
from tokenloom_router.frontends.http.exchange import Exchange, http_status, openai_error
from tokenloom_router.frontends.http.json_body import Json
from tokenloom_router.frontends.responses import bodies
from tokenloom_router.frontends.responses.tools import Toolbox
from tokenloom_router.pipeline.pipeline import Pipeline

# The body's names for the pipeline's fields. Places inside messages and tools differ, so those are left out.
_PARAMS = {
    "messages": "input",
    "tools": "tools",
    "max_tokens": "max_output_tokens",
    "json_schema": "text.format",
    "reasoning_effort": "reasoning.effort",
    "allowed_tools": "tool_choice",
}


def with_own_param(error: TokenloomError) -> TokenloomError:
    error.param = _PARAMS.get(re.split(r"[.\[]", error.param or "")[0], error.param)
    return error


class ResponseReply(BlockReply):
    def __init__(
        self, pipeline: Pipeline, exchange: Exchange, request: Request, body: bodies.Create, toolbox: Toolbox
    ) -> None:
        super().__init__(pipeline, exchange, request, body.stream)
        self._toolbox = toolbox
        self._id = random.randbytes(16).hex()
        self._numbers = itertools.count()
        self._head: Json = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "previous_response_id": None,
            "store": False,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "text": {"format": body.text.format or {"type": "text"}},
            "tool_choice": body.tool_choice,
            "tools": toolbox.offers,
            "truncation": "disabled",
            "error": None,
            "incomplete_details": None,
        }

    def whole(self) -> Json:
        usage, cut = self.usage, self.blocks[-1].cut
        return self._response("incomplete" if cut else "completed") | {
            "output": [self._item(block) for block in self.blocks],
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def on_start(self) -> Iterator[Json]:
        yield self._event("created", response=self._response("in_progress"))
        yield from self.on_silence()

    def on_silence(self) -> Iterator[Json]:
        """A comment would not reset Codex's idle timer."""
        yield self._event("in_progress", response=self._response("in_progress"))

    def on_open(self, block: Block) -> Iterator[Json]:
        item: Json = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._event("content_part.added", **self._place(block), part=_part(block))

    def on_piece(self, block: Block, piece: str) -> Iterator[Json]:
        yield self._text_event(block, "delta", delta=piece)

    def on_close(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            yield self._text_event(block, "done", **_arguments(block))
        else:
            yield self._text_event(block, "done", text=block.text)
            yield self._event("content_part.done", **self._place(block), part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def on_end(self) -> Iterator[Json]:
        response = self.whole()
        yield self._event(response["status"], response=response)

    def on_error(self, error: TokenloomError) -> Iterator[Json]:
        """The SDKs raise for the first event, and Codex acts on the second."""
        details = openai_error(error, http_status(error))["error"]
        yield {**details, "type": "error", "sequence_number": next(self._numbers), "error": details}
        failure = {"code": _failure_code(error), "message": details["message"]}
        yield self._event("failed", response=self._response("failed") | {"error": failure})

    async def reword(self, error: TokenloomError) -> TokenloomError:
        return with_own_param(error)

    def is_event(self, error: TokenloomError) -> bool:
        """Codex compacts its history on the event, and gives up on a status."""
        return isinstance(error, ContextLengthExceededError)

    def _response(self, status: str) -> Json:
        return {**self._head, "model": self.model, "status": status, "output": [], "usage": None}

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "incomplete" if block.cut else "completed"}
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}
        kind = "custom_tool_call" if block.call.raw else "function_call"
        names = self._toolbox.names_of(block.call.name)
        return {"type": kind, **item, "call_id": block.call.id, **names, **_arguments(block)}

    def _item_id(self, block: Block) -> str:
        prefix = {"reasoning": "rs", "text": "msg", "call": "ctc" if block.call.raw else "fc"}[block.kind]
        return f"{prefix}_{self._id}{block.index:04x}"

    def _place(self, block: Block) -> Json:
        inside = {} if block.kind == "call" else {"content_index": 0}
        return {"item_id": self._item_id(block), "output_index": block.index, **inside}

    def _text_event(self, block: Block, stage: str, **fields: object) -> Json:
        if block.kind == "text":
            return self._event(f"output_text.{stage}", **self._place(block), **fields, logprobs=[])
        of_call = "custom_tool_call_input" if block.call.raw else "function_call_arguments"
        subject = of_call if block.kind == "call" else "reasoning_text"
        return self._event(f"{subject}.{stage}", **self._place(block), **fields)

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _arguments(block: Block) -> Json:
    return {"input" if block.call.raw else "arguments": block.text}


def _failure_code(error: TokenloomError) -> str:
    if isinstance(error, ContextLengthExceededError):
        return error.code
    if isinstance(error, ResourceExhaustedError):
        return "rate_limit_exceeded"
    return "invalid_prompt" if isinstance(error, InvalidArgumentError) else "server_error"
