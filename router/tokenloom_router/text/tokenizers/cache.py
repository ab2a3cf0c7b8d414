"""Remembers the token ids of a chat's earlier messages, since each turn sends them all again.

A tokenizer splits a text at its added tokens before it does anything else. So the stretch from one such token to
another has the same ids in every prompt.
"""

import hashlib
import secrets
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

from tokenloom.protocol.text_rules import AddedToken
from tokenloom_router.text.tokenizers.tokenizer import Piece, Tokenizer

_MOST_BYTES = 32 << 20
_ENTRY_BYTES = 256  # beside its ids
_SHORTEST = 256  # characters; a stretch takes in further ones until it is this long


class TokenStore:
    """Token ids by a hash of their text, least recently used out first. Threads can share it."""

    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self._entries: OrderedDict[bytes, array[int]] = OrderedDict()
        self._room = most_bytes
        self._lock = threading.Lock()

    def get(self, key: bytes, encode: Callable[[], list[int]]) -> list[int]:
        with self._lock:
            if (found := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
                return found.tolist()
        entry = array("i", ids := encode())
        with self._lock:
            if self._entries.setdefault(key, entry) is entry:
                self._room -= _size(entry)
            while self._room < 0:
                self._room += _size(self._entries.popitem(last=False)[1])
        return ids


_STORE = TokenStore()  # one for all models and adapters, so that the bound is the router's


class CachedEncoder:
    """Gives what `encode` gives. A hit is quicker and so shows what others sent: only equal salts share entries."""

    def __init__(
        self, tokenizer: Tokenizer, encode: Callable[[Sequence[Piece]], list[int]], store: TokenStore = _STORE
    ) -> None:
        self._tokenizer, self._encode, self._store = tokenizer, encode, store
        self._name = secrets.token_bytes(16)

    def encode(self, pieces: Sequence[Piece], salt: str | None) -> list[int]:
        """Without a salt, nothing is looked up or remembered."""
        if salt is None:
            return self._encode(pieces)
        ids: list[int] = []
        for stretch, opening, closing in self._stretches(pieces):
            own = self._look_up(stretch, salt)
            if (opening and own[:1] != [opening.id]) or (closing and own[-1:] != [closing.id]):
                return self._encode(pieces)  # another added token overlaps that one
            ids += own[:-1] if closing else own
        return ids

    def _stretches(
        self, pieces: Sequence[Piece]
    ) -> Iterator[tuple[Sequence[Piece], AddedToken | None, AddedToken | None]]:
        """Each with the tokens at its two ends, which it shares with its neighbours."""
        start, length, opening = 0, 0, None
        for index, piece in enumerate(pieces):
            if isinstance(piece, str):
                length += len(piece)
            elif length >= _SHORTEST and self._tokenizer.is_boundary(piece.id):
                yield pieces[start : index + 1], opening, piece
                start, length, opening = index, 0, piece
        yield pieces[start:], opening, None

    def _look_up(self, pieces: Sequence[Piece], salt: str) -> list[int]:
        key = hashlib.sha256(self._name)
        for piece in (salt, *pieces):
            spelled = f"{len(piece)}:{piece}" if isinstance(piece, str) else f"{piece.id};"
            key.update(spelled.encode(errors="surrogatepass"))
        return self._store.get(key.digest(), lambda: self._encode(pieces))


def _size(entry: "array[int]") -> int:
    return _ENTRY_BYTES + entry.itemsize * len(entry)
