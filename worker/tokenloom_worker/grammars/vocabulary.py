"""A model's tokens as llguidance sees them: each with the bytes that the router will send for it."""

from collections.abc import Sequence
from typing import Protocol

from llguidance import LLTokenizer, TokenizerWrapper

from tokenloom.cli.entry_points import provided
from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.tokens import ModelCard

_LOOK_AHEAD = 1024  # bytes of forced text; it is spelled again for every token, and only its start is used


class _Tokenizer(Protocol):
    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str: ...

    def token_bytes(self, token_id: int) -> bytes: ...


class _Vocabulary:
    """The attributes are those that `TokenizerWrapper` reads."""

    def __init__(self, tokenizer: _Tokenizer, size: int, ends: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._texts = [b"" if token in ends else tokenizer.token_bytes(token) for token in range(size)]
        self._ids = {text: token for token, text in enumerate(self._texts) if text}
        self._longest = max(map(len, self._ids), default=1)
        self.tokens = [text or tokenizer.decode([token], False).encode() for token, text in enumerate(self._texts)]
        self.special_token_ids = [token for token, text in enumerate(self._texts) if self.tokens[token] and not text]
        self.eos_token_id, self.bos_token_id = ends[0], None

    def __call__(self, text: bytes) -> list[int]:
        """Text that a grammar forces is spelled as the model saw it in training, unless that would change it."""
        text = text[:_LOOK_AHEAD].decode(errors="ignore").encode() if len(text) > _LOOK_AHEAD else text
        for lead in ("", "\n"):  # a tokenizer may add a space at the start
            tokens = self._tokenizer.encode(lead + text.decode(errors="replace"), False)
            pieces = [self._texts[token] if token < len(self._texts) else b"" for token in tokens]
            for start in range(3):
                if all(pieces[start:]) and b"".join(pieces[start:]) == text:
                    return tokens[start:]
        return self._longest_first(text)

    def _longest_first(self, text: bytes) -> list[int]:
        tokens, start = [], 0
        while start < len(text):
            ends = range(min(start + self._longest, len(text)), start, -1)
            if (end := next((end for end in ends if text[start:end] in self._ids), None)) is None:
                break
            tokens.append(self._ids[text[start:end]])
            start = end
        return tokens


def open_vocabulary(card: ModelCard) -> LLTokenizer:
    """It borrows the router's tokenizer, so that what conforms here is what the client reads."""
    tokenizer = provided("tokenloom.text", "encoder")(card).tokenizer
    if tokenizer is None or not card.eos_token_ids:
        raise InvalidArgumentError(f"a grammar needs a tokenizer and an end-of-sequence token; {card.name} lacks one")
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, card.vocab_size, card.eos_token_ids)))
