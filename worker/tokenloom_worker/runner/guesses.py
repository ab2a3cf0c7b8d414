"""Checks guesses in an ordinary step: each is a slice of one token with a draw of its own, so graphs serve too."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from tokenloom_worker.scheduling.plan import Draw, Slice, SliceResult


def spread_guesses(slices: Sequence[Slice]) -> list[Slice]:
    spread = []
    for piece in slices:
        spread.append(piece)
        if not (draw := piece.draw) or not piece.guesses:
            continue
        seen, traits = draw.seen, (piece.anchor, piece.open_tokens, (), piece.adaptation)
        for count, token in enumerate(piece.guesses, 1):
            if seen:
                (seen := seen.copy()).add(token)
            after = (draw.position + count, draw.prompt_length, seen, draw.guide, piece.guesses[:count])
            own = Draw(draw.sampling, draw.choice, *after)
            spread.append(Slice(piece.start + count, (token,), piece.blocks, own, None, *traits, continues=True))
    return spread


def first_places(slices: Sequence[Slice]) -> list[int]:
    """Where each slice is once they are spread."""
    return list(itertools.accumulate((1 + len(piece.guesses) for piece in slices[:-1]), initial=0))


def gather_guesses(slices: Sequence[Slice], results: Sequence[SliceResult]) -> list[SliceResult]:
    """A draw counts if every guess before it was drawn too. One that failed is left for a step where it is certain."""
    gathered = []
    for piece, place in zip(slices, first_places(slices), strict=True):
        result = results[place]
        if piece.guesses and result.error is None:
            tokens, scores = list(result.token_ids), list(result.logprobs)
            for guess, after in zip(piece.guesses, results[place + 1 :], strict=False):
                if guess != tokens[-1] or after.error is not None:
                    break
                tokens += after.token_ids
                scores += after.logprobs
            result = replace(result, token_ids=tokens, logprobs=scores)
        gathered.append(result)
    return gathered
