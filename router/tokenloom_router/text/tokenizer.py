"""A model's tokenizer, and the bytes that each of its tokens stands for."""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

import tokenizers

PIECE_LENGTH = 8192  # characters
_TOKENS_PER_CUT = 64  # more than cutting a text in two can add


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others as U+0100 and up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}


_BYTE_ALPHABET = _byte_alphabet()


class Tokenizer:
    """Never reconfigured after it is built, so threads can share it."""

    def __init__(self, definition: str) -> None:
        self._inner = tokenizers.Tokenizer.from_str(definition)
        # Settings saved from training would silently cut or pad prompts.
        self._inner.no_truncation()
        self._inner.no_padding()
        self._decoders = _decoder_types(json.loads(definition).get("decoder"))
        self._added = self._inner.get_added_tokens_decoder()
        plain = (token for token in range(self._inner.get_vocab_size()) if token not in self._added)
        self._anchor = self._inner.token_to_id("a") or next(plain, 0)
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch form lets go of the GIL.
        ids: list[int] = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Counts a long text piece by piece, since encoding takes about 500 bytes of memory for each token."""
        if len(text) <= PIECE_LENGTH:
            return False
        pieces = (text[start : start + PIECE_LENGTH] for start in range(0, len(text), PIECE_LENGTH))
        counts = (len(self.encode(piece, False)) - _TOKENS_PER_CUT for piece in pieces)
        return any(total > tokens for total in itertools.accumulate(counts))

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        text: str = self._inner.decode_batch([list(token_ids)], skip_special_tokens=skip_special_tokens)[0]
        return text

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. Special tokens and padding ids add nothing."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._spell(token_id)
        return self._bytes[token_id]

    def _spell(self, token_id: int) -> bytes:
        token, added = self._inner.id_to_token(token_id), self._added.get(token_id)
        if token is None or (added and added.special):
            return b""
        if "ByteFallback" in self._decoders and re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", token):
            return bytes.fromhex(token[3:5])
        if "ByteLevel" in self._decoders:
            literal = added or not _BYTE_ALPHABET.keys() >= set(token)
            return str(token).encode() if literal else bytes(_BYTE_ALPHABET[character] for character in token)
        # Other decoders treat a text's start specially (SentencePiece drops its space), so put a token first.
        lead = self._inner.decode([self._anchor])
        return str(self._inner.decode([self._anchor, token_id])).removeprefix(lead).encode()


def _decoder_types(decoder: dict[str, Any] | None) -> set[str]:
    if decoder is None:
        return set()
    return {decoder["type"]}.union(*map(_decoder_types, decoder.get("decoders", ())))
