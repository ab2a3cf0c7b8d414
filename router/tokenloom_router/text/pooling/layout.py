"""What every way of laying out texts takes and gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tokenloom.errors import InvalidArgumentError
from tokenloom_router.text.tokenizers.prompt_size import PIECE_LENGTH
from tokenloom_router.text.tokenizers.tokenizer import Tokenizer

_TOKENS_PER_CUT = 128  # more than cutting a text can change at its end: WordPiece splits a word of 100 characters
_MOST_READ = 1 << 20  # characters
_MOST_READ_PER_TOKEN = 32  # of a context that holds more


@dataclass(frozen=True, slots=True)
class Framing:
    """What all the texts of a request share."""

    limit: int  # the most tokens of a text or pair, markers included
    prompt: str = ""
    own_prompt: bool = False  # it is one of the model's, so it may spell control tokens
    query: str | None = None  # if there is one, each text is paired with it
    text_limit: int | None = None  # the most tokens of a text, before it is paired


class Encoded(NamedTuple):
    token_ids: list[int]
    token_types: bytes  # empty if all are 0
    lost: int  # tokens that were cut off to meet `Framing.limit`. Of a very long text, not all are counted.


class Layout(Protocol):
    """Threads can share one. Using it may block."""

    def encode(self, texts: Sequence[str], framing: Framing) -> list[Encoded]: ...

    def prompt_tokens(self, framing: Framing) -> int:
        """How many tokens at the start of each text are not its own."""


def clipped(tokenizer: Tokenizer, text: str, tokens: int) -> str:
    """A start of the text with the same first `tokens`, and more. Encoding all of a long text would take its memory."""
    length, most = PIECE_LENGTH, max(_MOST_READ, _MOST_READ_PER_TOKEN * tokens)
    while length < len(text) and len(tokenizer.encode(text[:length], False)) <= tokens + _TOKENS_PER_CUT:
        if length >= most:
            raise InvalidArgumentError(f"a text has next to no tokens in its first {length} characters; shorten it")
        length *= 2
    return text[:length]
