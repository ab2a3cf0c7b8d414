"""What one request leaves behind: its metrics, its log line and its span."""

import logging
import random
import time
from dataclasses import asdict
from typing import Any

from tokenloom.protocol.request import Caller, Request, RetrievalRequest, Usage
from tokenloom.serving.logs import request_log
from tokenloom.serving.tracing import Tracer
from tokenloom_router.keys import ANYONE
from tokenloom_router.metrics import RouterMetrics
from tokenloom_router.pipeline.generation import Generation
from tokenloom_router.pipeline.pooling import Pooling
from tokenloom_router.pipeline.validate import MAX_LABEL_CHARACTERS

_LOGGED_CHARACTERS = 4096  # of a prompt


class Record:
    def __init__(self, request: Request | RetrievalRequest, caller: Caller, tracer: Tracer) -> None:
        self.arrived = time.monotonic()
        self.request_id = (request.request_id or caller.request_id)[:MAX_LABEL_CHARACTERS] or random.randbytes(16).hex()
        self.tenant = ANYONE
        self.model = ""  # a served model's name or empty, so made-up names add no series
        self.generation: Generation | None = None
        self.pooling: Pooling | None = None
        self._request = request
        if isinstance(request, RetrievalRequest):
            self._operation = "embeddings" if request.query is None else "rerank"
        else:
            self._operation = "chat" if request.messages else "text_completion"
        self.span = tracer.serve(self._operation, caller.trace)

    @property
    def started(self) -> bool:
        work = self.generation or self.pooling
        return work is not None and work.started

    def close(self, outcome: str, metrics: RouterMetrics, log_prompt: bool) -> None:
        """Only `log_prompt` lets out any of the client's text. An error's message may quote it, so that stays out."""
        seconds, generation, pooling = time.monotonic() - self.arrived, self.generation, self.pooling
        self.generation = None  # it refers back to this, and a cycle would keep prompt and images until a collection
        usage = generation.usage if generation and generation.started else None
        if pooling and pooling.started:
            usage = Usage(pooling.tokens, 0, 0)
        # A name that is not found is counted under no model, whichever queue it was admitted to.
        model = self.model if generation or outcome != "not_found" else ""
        metrics.finished(model, self.tenant.name, outcome, seconds, usage)
        adapter = generation.prepared.model.adapter if generation else None
        facts: dict[str, Any] = {
            "request_id": self.request_id,
            "key": self.tenant.name,
            "adapter": adapter.name if adapter else "",
            "outcome": outcome,
            "failovers": generation.placement.failovers if generation else pooling.failovers if pooling else 0,
        }
        if self.span.recording:
            attributes = {f"tokenloom.{name}": value for name, value in facts.items() if value != ""}
            name = f"{self._operation} {model}".strip()
            self.span.end(
                None if outcome == "ok" else outcome, attributes | self._conventions(model, generation, usage), name
            )
        if request_log.isEnabledFor(logging.INFO):
            first_token = generation and generation.first_token_seconds
            facts |= {
                "trace_id": self.span.trace_id,
                "model": model,
                "seconds": round(seconds, 6),
                "first_token_seconds": first_token and round(first_token, 6),
                **(asdict(usage) if usage else {}),
                "prompt": self._prompt() if log_prompt and (generation or pooling) else None,
            }
            request_log.info("request ended", extra=facts)

    def _conventions(self, model: str, generation: Generation | None, usage: Usage | None) -> dict[str, Any]:
        """OpenTelemetry's names for generative AI."""
        attributes: dict[str, Any] = {"gen_ai.operation.name": self._operation, "gen_ai.provider.name": "tokenloom"}
        if model:
            attributes |= {
                "gen_ai.request.model": self._request.model[:MAX_LABEL_CHARACTERS] or model,
                "gen_ai.response.model": model,
            }
        if usage:
            attributes["gen_ai.usage.input_tokens"] = usage.prompt_tokens
        if usage and generation:
            reasons = [choice.finish_reason for choice in generation.choices]
            attributes |= {
                "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
                "gen_ai.usage.output_tokens": usage.completion_tokens,
                "gen_ai.response.finish_reasons": [reason.name.lower() for reason in reasons if reason],
            }
        return attributes

    def _prompt(self) -> str:
        request = self._request
        if isinstance(request, RetrievalRequest):
            return "\n".join(filter(None, (request.query, *request.texts)))[:_LOGGED_CHARACTERS]
        talk = "\n".join(f"{message.role}: {message.as_text('[image]')}" for message in request.messages)
        return (request.prompt or talk or str(list(request.prompt_token_ids[:_LOGGED_CHARACTERS])))[:_LOGGED_CHARACTERS]
