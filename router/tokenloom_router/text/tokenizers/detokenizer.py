"""Turns one choice's tokens into text as they arrive, at a constant cost for each."""

from codecs import utf_8_decode
from collections.abc import Sequence

from tokenloom_router.text.tokenizers.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of an unfinished character. Only bytes that never complete become U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], shows_special: bool = False) -> None:
        self._tokenizer, self._shows_special = tokenizer, shows_special
        # A prompt of token ids may end inside a character, which has at most three bytes before its last.
        tail = b"".join(map(tokenizer.token_bytes, prompt[-3:]))
        self._held = tail[utf_8_decode(tail, "replace")[1] :]
        self._inside_prompt = bool(self._held)

    def push(self, token_id: int) -> str:
        added = self._tokenizer.token_bytes(token_id)
        if self._shows_special and not added:
            added = self._tokenizer.decode([token_id], skip_special_tokens=False).encode()
        undecoded = self._held + added
        text, used = utf_8_decode(undecoded, "replace")
        self._held = undecoded[used:]
        return self._own(text) if self._inside_prompt else text

    def finish(self) -> str:
        text, self._held = self._held.decode(errors="replace"), b""
        return self._own(text)

    def _own(self, text: str) -> str:
        """If the prompt's last character never completes, its remains are no part of the answer."""
        if not (self._inside_prompt and text):
            return text
        self._inside_prompt = False
        return text.removeprefix("\ufffd")
