"""Turns `allowed_token_ids` and `bad_words` into what a worker can apply without a tokenizer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tokenloom.errors import InvalidArgumentError, quote
from tokenloom.protocol.request import Request
from tokenloom.protocol.tokens import Sampling
from tokenloom_router.text.model_text import ModelText
from tokenloom_router.text.tokenizers.tokenizer import Tokenizer


def with_token_filters(sampling: Sampling, request: Request, text: ModelText, vocab_size: int) -> Sampling:
    """For a checked request. It may block."""
    spellings = (each for word in request.bad_words for each in _spellings(word, text.need_tokenizer("bad_words")))
    # A tokenizer can know more tokens than its model, which never writes those.
    banned = tuple(dict.fromkeys(tokens for tokens in spellings if max(tokens) < vocab_size))
    return replace(sampling, allowed_tokens=_bits(request.allowed_token_ids), banned_sequences=banned)


def _spellings(word: str, tokenizer: Tokenizer) -> Iterator[tuple[int, ...]]:
    """Its tokens at the start of a text, and after a space."""
    bare = word.lstrip() or word
    if not (tokens := tuple(tokenizer.encode(bare, False))):
        raise InvalidArgumentError(f"bad_words holds {quote(word)}, which makes no token", param="bad_words")
    yield tokens
    if spaced := tuple(tokenizer.encode(f" {bare}", False)):
        yield spaced


def _bits(token_ids: Sequence[int]) -> bytes:
    bits = bytearray(max(token_ids, default=-1) // 8 + 1)
    for token in token_ids:
        bits[token >> 3] |= 1 << (token & 7)
    return bytes(bits)
