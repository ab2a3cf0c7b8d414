"""Resumes streams by hand, as the docs tell a client in another language to."""

from tokenloom.v1 import inference_pb2 as pb


def resume_of(responses):
    choices = {}
    for delta in (delta for response in responses for delta in response.choices):
        choice = choices.setdefault(delta.index, pb.ChoiceSoFar(index=delta.index))
        choice.token_ids.extend(delta.token_ids)
        choice.finish_reason = delta.finish_reason
    return pb.Resume(fingerprint=responses[0].fingerprint, choices=choices.values())


def assert_same_from_every_message(client, **request):
    """Returns the whole stream."""
    whole = list(client.stream(**request))
    assert len(whole) > 2
    for count in range(1, len(whole), 1 + len(whole) // 8):
        rest = list(client.stream(**request | {"seed": whole[0].seed}, resume=resume_of(whole[:count])))
        assert said(whole[:count] + rest) == said(whole), count
    return whole


def said(responses):
    """All that a stream holds, however it was cut into messages."""
    choices = {}
    for delta in (delta for response in responses for delta in response.choices):
        choice = choices.setdefault(delta.index, {})
        for name in ("text", "reasoning", "stop_string", "finish_reason"):
            choice[name] = choice.get(name, type(getattr(delta, name))()) + getattr(delta, name)
        for name in ("token_ids", "logprobs"):
            choice.setdefault(name, []).extend(getattr(delta, name))
        for piece in delta.tool_calls:
            earlier = choice.get(piece.index, ("", "", ""))
            choice[piece.index] = tuple(map(str.__add__, earlier, (piece.id, piece.name, piece.arguments)))
    usage = responses[-1].usage
    scores = [score for response in responses for score in response.prompt_logprobs]
    return choices, scores, (usage.prompt_tokens, usage.completion_tokens, usage.reasoning_tokens)
