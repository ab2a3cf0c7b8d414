"""Joins the pieces in which a stream sends tool calls."""

from collections.abc import Iterable

from tokenloom.v1 import inference_pb2 as pb


def join_tool_calls(responses: Iterable[pb.GenerateResponse], choice: int = 0) -> list[pb.ToolCall]:
    """The whole calls of one choice, from the pieces in a stream."""
    calls: dict[int, list[pb.ToolCall]] = {}
    own = (each for response in responses for each in response.choices if each.index == choice)
    for piece in (piece for each in own for piece in each.tool_calls):
        calls.setdefault(piece.index, []).append(piece)
    # Joined once, since a message keeps the memory of every value that a field has had.
    return [
        pb.ToolCall(
            id=first.id,
            name=first.name,
            raw=first.raw,
            index=index,
            arguments="".join(p.arguments for p in (first, *rest)),
        )
        for index, (first, *rest) in calls.items()
    ]
