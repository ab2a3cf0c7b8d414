"""How a client takes an answer to another router when its own is lost."""

import random
import time
from typing import Any

import grpc

from tokenloom.errors import RouterShutDownError, UnavailableError
from tokenloom.protocol.transport import CODE_KEY, RETRY_HINT_KEY
from tokenloom.v1 import inference_pb2 as pb

# A proxy that loses its upstream resets the stream, which gRPC reports as one of the last two.
_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0  # seconds
_RETRIES_BEFORE_ANSWER = 2  # few, so that an address where nothing listens fails quickly


class Retries:
    """Of a call that may be sent again as it is."""

    def __init__(self, timeout: float | None, patience: float) -> None:
        """`patience` is for how many seconds to look for another router."""
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._patience = patience
        self._failures = 0  # since the last message
        self._lost_at = 0.0

    @property
    def timeout(self) -> float | None:
        """What is left of it."""
        return None if self._deadline is None else max(0, self._deadline - time.monotonic())

    def pause_after(self, error: grpc.RpcError) -> float:
        """The seconds to wait before sending the request again. Raises `error` if that would not help."""
        if not self._failures:
            self._lost_at = time.monotonic()
        pause = min(_FIRST_PAUSE * 2**self._failures, _LONGEST_PAUSE) * random.uniform(0.5, 1)
        self._failures += 1
        if not self._may_retry(error) or time.monotonic() + pause > self._lost_at + self._patience:
            raise error
        return pause

    def _may_retry(self, call: Any) -> bool:
        return _is_lost(call) and self._failures <= _RETRIES_BEFORE_ANSWER


class Resumption(Retries):
    """Keeps `request` such that sending it again goes on behind what has been received."""

    def __init__(self, request: pb.GenerateRequest, timeout: float | None, patience: float) -> None:
        super().__init__(timeout, patience)
        self.request = request
        self._choices = {choice.index: choice for choice in request.resume.choices}
        self._has_message = False  # from the present call
        self.is_complete = False

    def record(self, response: pb.GenerateResponse) -> pb.GenerateResponse:
        resume = self.request.resume
        if not self._has_message:
            if resume.fingerprint and response.fingerprint != resume.fingerprint:
                raise UnavailableError("the router was lost, and the next one is too old to resume an answer")
            self._has_message, self._failures = True, 0
            resume.fingerprint = response.fingerprint
            self.request.seed, self.request.request_id = response.seed, response.request_id
        for delta in response.choices:
            if delta.index not in self._choices:
                self._choices[delta.index] = resume.choices.add(index=delta.index)
            self._choices[delta.index].token_ids.extend(delta.token_ids)
            self._choices[delta.index].finish_reason = delta.finish_reason
        self.is_complete = response.HasField("usage")
        return response

    def pause_after(self, error: grpc.RpcError) -> float:
        if self.is_complete:  # only the status was lost
            return 0
        self._has_message = False
        return super().pause_after(error)

    def _may_retry(self, call: Any) -> bool:
        """A begun answer also waits for a router that is full."""
        if not self._choices:
            return super()._may_retry(call)
        return bool(self.request.resume.fingerprint) and (_is_lost(call) or RETRY_HINT_KEY in _trailers(call))


def _is_lost(call: Any) -> bool:
    """A router's own refusal is final, unless it says that it is leaving."""
    trailers = _trailers(call)
    return trailers[CODE_KEY] == RouterShutDownError.code if CODE_KEY in trailers else call.code() in _LOST


def _trailers(call: Any) -> dict[str, str]:
    return {key: value for key, value in call.trailing_metadata() or ()}  # noqa: C416 (asyncio's is no mapping)
