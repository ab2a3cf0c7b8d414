"""What the router asks of a model's tokenizer, of whichever kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.text_rules import AddedToken

Piece = str | AddedToken
PieceEncoder = Callable[[Sequence[Piece], bool], list[int]]  # the second argument is `add_special_tokens`


class Slot(NamedTuple):
    """A place in what `add_special_tokens` makes of a text or a pair."""

    text: int | None  # which text goes here; None for a marker
    token_id: int = 0  # of the marker
    token_type: int = 0


class Tokenizer(ABC):
    """Never reconfigured after it is built, so threads can share it."""

    added: Sequence[AddedToken]
    unknown_id: int | None  # of the token that stands for a character which the vocabulary lacks

    def __init__(self) -> None:
        self._bytes: dict[int, bytes] = {}
        self._boundaries: dict[int, bool] = {}

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def encode_each(self, texts: Sequence[str]) -> list[list[int]]:
        """Without special tokens."""
        return [self.encode(text, False) for text in texts]

    def slots(self, pair: bool) -> list[Slot]:
        if pair:
            raise InvalidArgumentError(
                "this model's tokenizer has no form for a pair of texts; it needs tokenizer.json"
            )
        marked, own = self.encode("a", True), self.encode("a", False)
        start = marked.index(own[0])
        before, after = ([Slot(None, token) for token in side] for side in (marked[:start], marked[start + len(own) :]))
        return [*before, Slot(0), *after]

    @abstractmethod
    def reserving(self, tokens: Collection[AddedToken]) -> PieceEncoder:
        """An encoder that gives these tokens only where they are pieces. In a text, their spelling is plain text."""

    @abstractmethod
    def token_name(self, token_id: int) -> str:
        """As the vocabulary lists it. Empty for an id that it lacks."""

    @abstractmethod
    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str: ...

    @abstractmethod
    def _spell(self, token_id: int) -> bytes: ...

    def is_boundary(self, token_id: int) -> bool:
        """Whether it is an added token that any text is split at, whatever stands beside it."""
        if token_id not in self._boundaries:
            self._boundaries[token_id] = self._is_boundary(token_id)
        return self._boundaries[token_id]

    def _is_boundary(self, token_id: int) -> bool:
        if any(each.single_word or each.only_after for each in self.added):  # those look at their neighbours
            return False
        own = next((each.text for each in self.added if each.id == token_id), "")
        return bool(own) and sum(own in each.text for each in self.added) == 1

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. Special tokens and padding ids add nothing."""
        if (spelled := self._bytes.get(token_id)) is None:
            spelled = self._bytes[token_id] = self._spell(token_id)
        return spelled
