"""Verifies draft tokens in an ordinary step: each is a one-token slice with its own draw, so graphs serve too."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from tokenloom_worker.scheduling.plan import SamplingMetadata, Slice, SliceResult


def spread_drafts(slices: Sequence[Slice]) -> list[Slice]:
    spread = []
    for piece in slices:
        spread.append(piece)
        if not (draw := piece.draw) or not piece.draft_tokens:
            continue
        seen, traits = draw.seen, (piece.rope_length, piece.bidirectional_prefix, (), piece.adaptation)
        for count, token in enumerate(piece.draft_tokens, 1):
            if seen:
                (seen := seen.copy()).add(token)
            after = (draw.position + count, draw.prompt_length, seen, draw.guide, piece.draft_tokens[:count])
            own = SamplingMetadata(draw.sampling, draw.choice, *after, (*draw.recent, *piece.draft_tokens[:count]))
            row = (piece.start + count, (token,), piece.block_tables, own, None, *traits)
            spread.append(Slice(*row, continues=True, grids=piece.grids, prompt_length=piece.prompt_length))
    return spread


def first_places(slices: Sequence[Slice]) -> list[int]:
    """Where each slice is once they are spread."""
    return list(itertools.accumulate((1 + len(piece.draft_tokens) for piece in slices[:-1]), initial=0))


def verify_drafts(slices: Sequence[Slice], results: Sequence[SliceResult]) -> list[SliceResult]:
    """A draw counts if every draft token before it was drawn too. One that failed or was postponed is made again."""
    verified = []
    for piece, place in zip(slices, first_places(slices), strict=True):
        result = results[place]
        if piece.draft_tokens and result.token_ids:
            tokens, scores = list(result.token_ids), list(result.logprobs)
            for draft, after in zip(piece.draft_tokens, results[place + 1 :], strict=False):
                if draft != tokens[-1] or not after.token_ids:
                    break
                tokens += after.token_ids
                scores += after.logprobs
            result = replace(result, token_ids=tokens, logprobs=scores)
        verified.append(result)
    return verified
