"""One ModelInferRequest: the `Request` that it stands for, and its responses."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tokenloom.errors import DeadlineExceededError, InvalidArgumentError
from tokenloom.kserve.v2 import kserve_pb2 as pb
from tokenloom.protocol.request import Caller, ChoiceDelta, Request
from tokenloom.protocol.tokens import FinishReason, TokenScore
from tokenloom_router.frontends.kserve import tensors
from tokenloom_router.frontends.kserve.parameters import read_parameters, read_timeout
from tokenloom_router.pipeline.generation import Generation
from tokenloom_router.pipeline.pipeline import Pipeline

FINAL = "triton_final_response"
_MAX_PARAMETERS = 256
_TRITON_PARAMETERS = ("triton_", "sequence_", "binary_data_output")  # how the names begin that say nothing to us


@dataclass(frozen=True)
class _Asked:
    request: Request
    stream: bool
    echo: bool
    extras: Sequence[str]  # outputs
    wants_logprobs: bool
    timeout: float | None


@dataclass
class _Sequence:
    """One choice. Text, tokens and scores are those since the last response."""

    text: list[str]
    tokens: int = 0
    scores: list[TokenScore] = field(default_factory=list)
    cumulative_logprob: float = 0.0
    finish_reason: FinishReason | None = None

    def add(self, delta: ChoiceDelta) -> None:
        self.text.append(delta.text)
        self.tokens += len(delta.token_ids)
        self.scores += delta.logprobs
        self.cumulative_logprob += sum(score.logprob or 0 for score in delta.logprobs)
        self.finish_reason = delta.finish_reason


async def infer(
    pipeline: Pipeline,
    message: pb.ModelInferRequest,
    caller: Caller,
    send: Callable[[pb.ModelInferResponse], Awaitable[None]],
    can_stream: bool,
) -> None:
    with pipeline.reading(caller):
        asked = _read(message, can_stream)
    if asked.timeout:
        caller = replace(caller, timeout=min(asked.timeout, caller.timeout or asked.timeout))
    try:
        async with asyncio.timeout(asked.timeout) as limit, pipeline.generate(asked.request, caller) as answer:
            opening = (asked.request.prompt or "") if asked.echo else ""
            sequences, last = [_Sequence([opening]) for _ in range(asked.request.n)], False
            while not last:
                delta = await (answer.next_delta() if asked.stream else answer.whole())
                for choice in delta.choices:
                    sequences[choice.index].add(choice)
                response = reply_to(message, final=(last := delta.usage is not None))
                _add_outputs(response, asked, answer, sequences)
                if last:
                    limit.reschedule(None)  # or an error could follow as a second final response
                    response.parameters["seed"].int64_param = answer.seed
                await send(response)
    except TimeoutError:
        raise DeadlineExceededError(f"the request did not finish within its timeout of {asked.timeout:g} s") from None


def reply_to(message: pb.ModelInferRequest, final: bool) -> pb.ModelInferResponse:
    response = pb.ModelInferResponse(model_name=message.model_name, model_version=tensors.VERSION, id=message.id)
    response.parameters[FINAL].bool_param = final
    return response


def _read(message: pb.ModelInferRequest, can_stream: bool) -> _Asked:
    tensors.check_version(message.model_version)
    inputs = tensors.read_inputs(message)
    stream = inputs.get("stream", False)
    echo = not inputs.get("exclude_input_in_output", stream)
    if stream and not can_stream:
        raise InvalidArgumentError(
            "stream is true, and ModelInfer has only one response; call ModelStreamInfer", param="stream"
        )
    if stream and echo:
        raise InvalidArgumentError(
            "exclude_input_in_output is false; it must be true when stream is", param="exclude_input_in_output"
        )

    parameters = _parameters(message)
    timeout = read_timeout(parameters.pop("timeout", 0))
    fields = read_parameters(inputs.get("sampling_parameters") or parameters, parameters)
    if "priority" in parameters:
        fields["priority"] = read_parameters({"priority": parameters["priority"]}).get("priority", 0)
    extras = [name for name in tensors.EXTRA_OUTPUTS if inputs.get(f"return_{name}")]
    wants_logprobs = "logprobs" in fields
    if "cumulative_logprob" in extras:
        fields.setdefault("logprobs", 0)
    request = Request(model=message.model_name, prompt=inputs["text_input"], request_id=message.id, **fields)
    return _Asked(request, stream, echo, extras, wants_logprobs, timeout)


def _parameters(message: pb.ModelInferRequest) -> dict[str, Any]:
    if (count := len(message.parameters)) > _MAX_PARAMETERS:
        raise InvalidArgumentError(
            f"parameters has {count} entries; at most {_MAX_PARAMETERS} are allowed", param="parameters"
        )
    return {
        name: value
        for name, parameter in message.parameters.items()
        for _, value in parameter.ListFields()
        if not name.startswith(_TRITON_PARAMETERS)
    }


def _add_outputs(
    response: pb.ModelInferResponse, asked: _Asked, answer: Generation, sequences: Sequence[_Sequence]
) -> None:
    """Takes what the sequences have gathered."""
    tensors.add_output(response, "text_output", ["".join(each.text) for each in sequences])
    for name in asked.extras:
        values: Sequence[Any]
        if name == "finish_reason":
            values = [each.finish_reason.name.lower() if each.finish_reason else "None" for each in sequences]
        elif name == "cumulative_logprob":
            values = [each.cumulative_logprob for each in sequences]
        elif name == "logprobs":
            values = [_logprobs(each.scores, answer) if asked.wants_logprobs else "null" for each in sequences]
        elif name == "num_input_tokens":
            values = [answer.usage.prompt_tokens]
        else:
            values = [each.tokens for each in sequences]
        tensors.add_output(response, name, values)
    for each in sequences:
        each.text, each.tokens, each.scores = [], 0, []


def _logprobs(scores: Sequence[TokenScore], answer: Generation) -> str:
    """The drawn token comes first. Its rank is known only if it is among the alternatives."""
    tokenizer = answer.prepared.model.text.need_tokenizer("text_input")

    def entry(token: int, logprob: float | None, rank: int | None) -> dict[str, Any]:
        text = tokenizer.token_bytes(token).decode(errors="replace") or tokenizer.decode([token], False)
        return {"logprob": logprob, "rank": rank, "decoded_token": text}

    return json.dumps(
        [
            {score.token_id: entry(score.token_id, score.logprob, None)}
            | {token: entry(token, logprob, rank) for rank, (token, logprob) in enumerate(score.top, 1)}
            for score in scores
        ]
    )
