"""`tokenloom.v1.Inference`."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenloom.errors import InvalidArgumentError, TokenloomError
from tokenloom.protocol import wire
from tokenloom.protocol.pooling import Task
from tokenloom.protocol.request import ChoiceDelta, ChoiceSoFar, Delta, Message, Request, Resume, Tool, ToolCall
from tokenloom.protocol.tokens import FinishReason
from tokenloom.v1 import inference_pb2 as pb
from tokenloom.v1.inference_pb2_grpc import InferenceServicer
from tokenloom_router.fleet.session import Session
from tokenloom_router.frontends.grpc import retrieval
from tokenloom_router.frontends.grpc.calls import caller_of, statuses
from tokenloom_router.frontends.grpc.stream_writer import StreamWriter
from tokenloom_router.pipeline.generation import Generation, Outlet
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
            writer, outlet, last = StreamWriter(context), None, False
            try:
                while not last:
                    delta = await answer.next_delta(outlet)
                    response, last = _response(delta), delta.usage is not None
                    await writer.write(_labelled(response, answer) if last or not outlet else response)
                    outlet = outlet or Outlet(writer.has_room, lambda news: writer.start(_with_choices(news)))
            except TokenloomError:
                await writer.flush()  # the status must not overtake the last tokens
                raise
            finally:
                writer.close()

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
            activity = await self._pipeline.activity()
            return pb.ListModelsResponse(models=[_model(*version, *activity) for version in versions])


def _model(
    workers: Sequence[Session], adapters: Sequence[str], queued: Mapping[str, int], generated: Mapping[str, int]
) -> pb.Model:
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
        queued=queued[card.name],
        task=card.task,
        dimensions=card.pooling.dimensions if card.pooling and card.task is Task.EMBED else 0,
        prompts=card.pooling.prompts if card.pooling else {},
        workers=[_worker(each, generated[each.address]) for each in workers],
    )


def _worker(worker: Session, generated_tokens: int) -> pb.WorkerStatus:
    return pb.WorkerStatus(
        address=worker.address,
        device=worker.card.device,
        kernels=worker.card.kernels,
        running=worker.load.running,
        waiting=worker.load.waiting,
        kv_cache_usage=worker.load.kv_cache_usage,
        loaded_adapters=sorted(worker.adapters.loaded),
        generated_tokens=generated_tokens,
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


def _add_choice(response: pb.GenerateResponse, delta: ChoiceDelta) -> None:
    """Setting a field takes time even if it is empty, and most are."""
    choice = response.choices.add(text=delta.text, token_ids=delta.token_ids)
    if delta.index:
        choice.index = delta.index
    if delta.reasoning:
        choice.reasoning = delta.reasoning
    if delta.logprobs:
        choice.logprobs.extend(wire.encode_scores(delta.logprobs))
    if delta.finish_reason:
        choice.finish_reason, choice.stop_string = wire.encode_finish_reason(delta.finish_reason), delta.stop_string
    for call in delta.tool_calls:
        choice.tool_calls.add(id=call.id, name=call.name, arguments=call.arguments, index=call.index, raw=call.raw)


def _with_choices(deltas: Sequence[ChoiceDelta]) -> pb.GenerateResponse:
    response = pb.GenerateResponse()
    for delta in deltas:
        _add_choice(response, delta)
    return response


def _response(delta: Delta) -> pb.GenerateResponse:
    response = _with_choices(delta.choices)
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
