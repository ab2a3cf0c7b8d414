"""What the router asks of a model's tokenizer, of whichever kind."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence

PIECE_LENGTH = 8192  # characters
_TOKENS_PER_CUT = 64  # more than cutting a text in two can add


class Tokenizer(ABC):
    """Never reconfigured after it is built, so threads can share it."""

    def __init__(self) -> None:
        self._bytes: dict[int, bytes] = {}

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    @abstractmethod
    def encode_literal(self, text: str) -> list[int]:
        """With no markers around it, and with the spelling of a special token taken as ordinary text."""

    @abstractmethod
    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str: ...

    @abstractmethod
    def _spell(self, token_id: int) -> bytes: ...

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. Special tokens and padding ids add nothing."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._spell(token_id)
        return self._bytes[token_id]

    def surely_exceeds(self, text: str, tokens: int, literal: bool = False) -> bool:
        """Counts a long text piece by piece, since encoding takes about 500 bytes of memory for each token."""
        if len(text) <= PIECE_LENGTH:
            return False
        pieces = (text[start : start + PIECE_LENGTH] for start in range(0, len(text), PIECE_LENGTH))
        encoded = (self.encode_literal(piece) if literal else self.encode(piece, False) for piece in pieces)
        return any(total > tokens for total in itertools.accumulate(len(ids) - _TOKENS_PER_CUT for ids in encoded))
