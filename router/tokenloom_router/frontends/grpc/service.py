"""`tokenloom.v1.Inference`."""

from collections.abc import Sequence
from typing import Any

from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol import wire
from tokenloom.protocol.pooling import Task
from tokenloom.protocol.request import ChoiceDelta, ChoiceSoFar, Delta, Message, Request, Resume, Tool, ToolCall
from tokenloom.protocol.tokens import FinishReason
from tokenloom.v1 import inference_pb2 as pb
from tokenloom.v1.inference_pb2_grpc import InferenceServicer
from tokenloom_router.fleet.session import Session
from tokenloom_router.frontends.grpc import retrieval
from tokenloom_router.frontends.grpc.calls import caller_of, statuses, write
from tokenloom_router.pipeline.generation import Generation
from tokenloom_router.pipeline.pipeline import Pipeline


class InferenceService(InferenceServicer):
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> pb.GenerateResponse:
        async with statuses(context), self._pipeline.generate(_request(request), caller_of(context)) as answer:
            return _labelled(_response(await answer.whole()), answer)

    # A coroutine that writes, not a generator: a cancelled generator's clean-up may run late.
    async def StreamGenerate(self, request: pb.GenerateRequest, context: Any) -> None:  # type: ignore[override]
        async with statuses(context), self._pipeline.generate(_request(request), caller_of(context)) as answer:
            first, last = True, False
            while not last:
                delta = await answer.next_delta()
                response, last = _response(delta), delta.usage is not None
                await write(context, _labelled(response, answer) if first or last else response)
                first = False

    async def Embed(self, request: pb.EmbedRequest, context: Any) -> pb.EmbedResponse:
        async with statuses(context):
            answer = await self._pipeline.pool(retrieval.embed_request(request), caller_of(context))
            return await retrieval.embed_response(answer)

    async def Rerank(self, request: pb.RerankRequest, context: Any) -> pb.RerankResponse:
        async with statuses(context):
            answer = await self._pipeline.pool(retrieval.rerank_request(request), caller_of(context))
            return retrieval.rerank_response(answer, request.top_n or None)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        async with statuses(context):
            special = request.add_special_tokens or not request.HasField("add_special_tokens")
            ids = await self._pipeline.tokenize(_request(request), caller_of(context), special)
            return pb.TokenizeResponse(token_ids=ids)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Any) -> pb.DetokenizeResponse:
        async with statuses(context):
            skip = request.skip_special_tokens
            text = await self._pipeline.detokenize(
                caller_of(context), request.model, request.adapter, request.token_ids, skip
            )
            return pb.DetokenizeResponse(text=text)

    async def ListModels(self, request: pb.ListModelsRequest, context: Any) -> pb.ListModelsResponse:
        async with statuses(context):
            versions = await self._pipeline.list_models(caller_of(context))
            queued = self._pipeline.queued
            return pb.ListModelsResponse(
                models=[_model(workers, adapters, queued(workers[0].card.name)) for workers, adapters in versions]
            )


def _model(workers: Sequence[Session], adapters: Sequence[str], queued: int) -> pb.Model:
    cards, text = [worker.card for worker in workers], workers[0].text
    card, rule, max_images = cards[0], cards[0].image_rule, max(each.max_images for each in cards)
    return pb.Model(
        name=card.name,
        fingerprint=card.fingerprint,
        dtype=card.dtype,
        quantization=card.quantization,
        kv_cache_dtype=card.kv_cache_dtype,
        max_model_len=max(each.max_model_len for each in cards),
        vocab_size=card.vocab_size,
        has_tokenizer=text.tokenizer is not None,
        has_chat_template=text.can_chat,
        reproducible=all(each.reproducible and each.kernels == card.kernels for each in cards),
        max_images=max_images,
        max_image_pixels=max(each.max_image_pixels for each in cards),
        max_image_tokens=rule.most_tiles * rule.tile_tokens if rule and max_images else 0,
        adapters=adapters,
        queued=queued,
        task=card.task,
        dimensions=card.pooling.dimensions if card.pooling and card.task is Task.EMBED else 0,
        prompts=card.pooling.prompts if card.pooling else {},
        workers=map(_worker, workers),
    )


def _worker(worker: Session) -> pb.WorkerStatus:
    return pb.WorkerStatus(
        address=worker.address,
        device=worker.card.device,
        kernels=worker.card.kernels,
        running=worker.load.running,
        waiting=worker.load.waiting,
        kv_cache_usage=worker.load.kv_cache_usage,
        loaded_adapters=sorted(worker.adapters.loaded),
        generated_tokens=worker.generated_tokens,
    )


def _message(message: pb.Message) -> Message:
    calls = wire.Lazy(message.tool_calls, lambda call: ToolCall(call.id, call.name, call.arguments, raw=call.raw))
    parts = wire.Lazy(message.parts, _part)
    return Message(
        message.role,
        message.content,
        message.images,
        calls,
        message.tool_call_id,
        message.name,
        parts,
        message.reasoning,
    )


def _part(part: pb.ContentPart) -> str | bytes:
    return part.image if part.HasField("image") else part.text


def _tool(tool: pb.Tool) -> Tool:
    return Tool(tool.name, tool.description, tool.parameters, tool.strict, tool.raw, tool.grammar, tool.regex)


def _request(request: pb.GenerateRequest | pb.TokenizeRequest) -> Request:
    given = {field.name: value for field, value in request.ListFields() if field.name != "add_special_tokens"}
    if "messages" in given:
        given["messages"] = wire.Lazy(request.messages, _message)
    if "tools" in given:
        given["tools"] = wire.Lazy(request.tools, _tool)
    if resume := given.get("resume"):
        given["resume"] = Resume(resume.fingerprint, wire.Lazy(resume.choices, _choice_so_far))
    return Request(**given)


def _choice_so_far(choice: pb.ChoiceSoFar) -> ChoiceSoFar:
    if (reason := choice.finish_reason) not in pb.FinishReason.values():
        raise InvalidArgumentError(f"resume.choices has the unknown finish_reason {reason}", param="resume.choices")
    return ChoiceSoFar(choice.index, choice.token_ids, FinishReason(reason) if reason else None)


def _choice(delta: ChoiceDelta) -> pb.Choice:
    choice = pb.Choice(
        index=delta.index,
        text=delta.text,
        reasoning=delta.reasoning,
        stop_string=delta.stop_string,
        token_ids=delta.token_ids,
        logprobs=wire.encode_scores(delta.logprobs),
        finish_reason=wire.encode_finish_reason(delta.finish_reason),
    )
    for call in delta.tool_calls:
        choice.tool_calls.add(id=call.id, name=call.name, arguments=call.arguments, index=call.index, raw=call.raw)
    return choice


def _response(delta: Delta) -> pb.GenerateResponse:
    response = pb.GenerateResponse(choices=map(_choice, delta.choices))
    if delta.prompt_logprobs:
        response.prompt_logprobs.extend(wire.encode_scores(delta.prompt_logprobs))
    if usage := delta.usage:
        response.usage.prompt_tokens = usage.prompt_tokens
        response.usage.cached_tokens = usage.cached_tokens
        response.usage.completion_tokens = usage.completion_tokens
        response.usage.reasoning_tokens = usage.reasoning_tokens
    return response


def _labelled(response: pb.GenerateResponse, answer: Generation) -> pb.GenerateResponse:
    response.seed, response.request_id, response.fingerprint = answer.seed, answer.request_id, answer.fingerprint
    return response
