"""Refuses a text that is far too long for the context, before encoding it takes the router's memory."""

import itertools
from collections.abc import Callable

from tokenloom.errors import ContextLengthExceededError

PIECE_LENGTH = 8192  # characters
_TOKENS_PER_CUT = 64  # more than cutting a text in two can add
# Indenting can make tools a hundred times as long, in few tokens, and encoding takes memory for each character.
_MAX_LAID_OUT = 2 << 20  # characters
_MAX_LAID_OUT_PER_TOKEN = 32  # of a context that holds more


def check_size(field: str, text: str, limit: int, encode: Callable[[str], list[int]]) -> None:
    """Counts a long text piece by piece, since encoding takes about 500 bytes of memory for each token."""
    if len(text) <= PIECE_LENGTH:
        return
    if len(text) > (most := max(_MAX_LAID_OUT, _MAX_LAID_OUT_PER_TOKEN * limit)):
        problem = f"{field} has {len(text)} characters when laid out; at most {most} may be"
        raise ContextLengthExceededError(problem, param=field)
    encoded = (encode(text[start : start + PIECE_LENGTH]) for start in range(0, len(text), PIECE_LENGTH))
    if any(total > limit for total in itertools.accumulate(len(ids) - _TOKENS_PER_CUT for ids in encoded)):
        problem = f"{field} has {len(text)} characters, which make more than {limit} tokens"
        raise ContextLengthExceededError(problem, param=field)
