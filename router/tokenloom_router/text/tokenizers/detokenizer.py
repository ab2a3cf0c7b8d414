"""Turns one choice's tokens into text as they arrive, at a constant cost for each."""

import codecs
from collections.abc import Sequence

from tokenloom_router.text.tokenizers.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of an unfinished character. Only bytes that never complete become U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], shows_special: bool = False) -> None:
        self._tokenizer, self._shows_special = tokenizer, shows_special
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        # A prompt of token ids may end inside a character, which has at most three bytes before its last.
        self._utf8.decode(b"".join(map(tokenizer.token_bytes, prompt[-3:])))
        self._inside_prompt = bool(self._utf8.getstate()[0])

    def push(self, token_id: int) -> str:
        added = self._tokenizer.token_bytes(token_id)
        if self._shows_special and not added:
            added = self._tokenizer.decode([token_id], skip_special_tokens=False).encode()
        return self._own(self._utf8.decode(added))

    def finish(self) -> str:
        return self._own(self._utf8.decode(b"", final=True))

    def _own(self, text: str) -> str:
        """If the prompt's last character never completes, its remains are no part of the answer."""
        if not (self._inside_prompt and text):
            return text
        self._inside_prompt = False
        return text.removeprefix("\ufffd")
