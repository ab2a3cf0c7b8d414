from dataclasses import replace

import pytest

from tokenloom.protocol import wire
from tokenloom.protocol.images import PlacedImage
from tokenloom.protocol.tokens import AdapterVersion, FinishReason, Sampling, TokenEvent, TokenRequest, TokenScore


def across(message):
    return type(message).FromString(message.SerializeToString())


@pytest.mark.parametrize("logprobs", [None, 0, 3])
def test_a_request_crosses_to_the_worker_with_zero_and_unset_kept_apart(logprobs):
    sampling = Sampling(
        max_tokens=5,
        seed=-(2**63),
        temperature=0,
        logit_bias={7: -1.5},
        stop_token_ids=frozenset({1, 2}),
        logprobs=logprobs,
    )
    images = (PlacedImage(b"file", b"digest", 12, [0, 1]), PlacedImage(b"file", b"digest", 12, [2], (3, 4)))
    request = TokenRequest(
        [3, 4], sampling, {1: [9], 4: []}, priority=-2, cache_salt="s", images=images, adapter=AdapterVersion("a", "1")
    )
    request = replace(request, tenant="search", tenant_weight=3)
    assert wire.decode_request(across(wire.encode_request(0, request))) == request


@pytest.mark.parametrize(
    "event",
    [
        TokenEvent(7, 1, [5]),
        TokenEvent(7, 0, [5], [TokenScore(5, 0.0, [(5, 0.0)])], FinishReason.LENGTH, 0, (TokenScore(3, None, []),)),
        TokenEvent(7, 0, [], error=""),
        TokenEvent(7, 0, [], error="gone", stale=True),
        TokenEvent(7, 0, [], error="too long", refused=True, param="max_tokens", code="context_length_exceeded"),
    ],
)
def test_an_event_crosses_to_the_router_unchanged(event):
    message = wire.encode_event(7, event)
    decoded = wire.decode_event(across(message))
    assert replace(decoded, prompt_logprobs=tuple(decoded.prompt_logprobs)) == event
    assert wire.encode_event(7, decoded) == message
