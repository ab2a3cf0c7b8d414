"""An answer as a message, or as the events that build one."""

import hashlib
import random
from collections.abc import Iterator

from tokenloom.errors import InvalidArgumentError, TokenloomError
from tokenloom.protocol.request import Request
from tokenloom.protocol.tokens import FinishReason
from tokenloom_router.frontends.anthropic.errors import anthropic_error, reworded
from tokenloom_router.frontends.http.blocks import Block, BlockReply
from tokenloom_router.frontends.http.exchange import Exchange, http_status
from tokenloom_router.frontends.http.json_body import Json
from tokenloom_router.pipeline.pipeline import Pipeline
from tokenloom_router.text.tools.checks import read_object

_STOP_REASONS = {FinishReason.LENGTH: "max_tokens", FinishReason.TOOL_CALLS: "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(BlockReply):
    def __init__(self, pipeline: Pipeline, exchange: Exchange, request: Request, stream: bool) -> None:
        super().__init__(pipeline, exchange, request, stream)
        self._id = f"msg_{random.randbytes(16).hex()}"

    def whole(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [_content(block) for block in self.blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def on_start(self) -> Iterator[Json]:
        usage = self._usage() | {"output_tokens": 0, "output_tokens_details": None}
        yield {"type": "message_start", "message": self.whole() | {"usage": usage}}

    def on_silence(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def on_open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def on_piece(self, block: Block, piece: str) -> Iterator[Json]:
        kind, field = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: piece}}

    def on_close(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _signature(block)}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def on_end(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def on_error(self, error: TokenloomError) -> Iterator[Json]:
        yield anthropic_error(error, http_status(error))

    async def reword(self, error: TokenloomError) -> TokenloomError:
        return await reworded(error, self.request, self.pipeline, self.exchange.caller)

    def _ending(self) -> Json:
        if not (self.last and self.last.finish_reason):
            return {"stop_reason": None, "stop_sequence": None}
        reason = _STOP_REASONS.get(self.last.finish_reason, "end_turn")
        if reason == "end_turn" and self.last.stop_string in self.request.stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.last.stop_string}
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _signature(block) if block.pieces else ""}
    try:
        arguments = read_object(block.text, "input")
    except InvalidArgumentError:  # the call has only begun, or was cut off
        arguments = {}
    return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}


def _signature(block: Block) -> str:
    """Clients send back only thinking that has one. Nothing checks it."""
    return hashlib.sha256(block.text.encode()).hexdigest()
