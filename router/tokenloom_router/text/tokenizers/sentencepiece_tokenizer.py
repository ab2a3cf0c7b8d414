"""A tokenizer that is a SentencePiece model and a few rules around it."""

import functools
import re
from collections.abc import Collection, Iterable, Sequence

from sentencepiece import SentencePieceProcessor

from tokenloom.protocol.text_rules import AddedToken, SentencePieceRules
from tokenloom_router.text.tokenizers.tokenizer import Piece, PieceEncoder, Tokenizer

_SPACE = "▁"
# normalizer_spec { add_dummy_prefix: false }. Protobuf merges what is appended to a message. The library's own
# message classes would do this too, but they refuse protobuf 6.
_NO_SPACE = b"\x1a\x02\x18\x00"


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, rules: SentencePieceRules) -> None:
        super().__init__()
        self._rules = rules
        model = rules.model if rules.space_at_start else rules.model + _NO_SPACE
        self._at_start = self._no_space = SentencePieceProcessor(model_proto=model)
        self._adds_space = self._at_start.encode("a", out_type=str)[0].startswith(_SPACE)
        if self._adds_space:
            self._no_space = SentencePieceProcessor(model_proto=model + _NO_SPACE)
        self.added = [token for token in rules.added if token.matched]
        self.unknown_id = self._at_start.unk_id() + rules.id_offset
        self._by_id = {token.id: token for token in rules.added}
        self._by_text = {token.text: token for token in rules.added}
        self._finder = _finder(self.added)
        self._stand_ins = sorted(rules.stand_ins.items(), key=lambda pair: len(pair[0]), reverse=True)
        self._stood_for = {piece: text for text, piece in self._stand_ins}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._encode([text], add_special_tokens, self._finder)

    def reserving(self, tokens: Collection[AddedToken]) -> PieceEncoder:
        reserved = {token.id for token in tokens}
        finder = _finder(token for token in self.added if token.id not in reserved)
        return functools.partial(self._encode, finder=finder, reserved=reserved)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        spelled = [
            self.token_bytes(token) or (b"" if skip_special_tokens else self.token_name(token).encode())
            for token in token_ids
        ]
        text = b"".join(spelled).decode(errors="replace")
        first = next((self.token_name(token) for token, added in zip(token_ids, spelled, strict=True) if added), "")
        return text.removeprefix(" ") if self._adds_space and first.startswith(_SPACE) else text

    def _encode(
        self, pieces: Sequence[Piece], add_special_tokens: bool, finder: re.Pattern[str], reserved: Collection[int] = ()
    ) -> list[int]:
        ids: list[int] = []
        text, left = "", None
        for piece in (each for given in pieces for each in self._split(given, finder)):
            if isinstance(piece, str):
                text += piece
            else:
                ids += [*self._encode_between(left, text, piece, reserved), piece.id]
                text, left = "", piece
        ids += self._encode_between(left, text, None, reserved)
        return [*self._rules.before, *ids, *self._rules.after] if add_special_tokens else ids

    def _split(self, piece: Piece, finder: re.Pattern[str]) -> list[Piece]:
        if not isinstance(piece, str):
            return [piece]
        return [self._by_text[each] if index % 2 else each for index, each in enumerate(finder.split(piece))]

    def _encode_between(
        self, left: AddedToken | None, text: str, right: AddedToken | None, reserved: Collection[int]
    ) -> list[int]:
        text = text.lstrip() if left and left.rstrip else text
        text = text.rstrip() if right and right.lstrip else text
        if not text:
            return []
        for written, piece in self._stand_ins:
            text = text.replace(written, piece)
        spaced = left is None or (self._rules.space_after_added and left.id in self._by_id)
        model, offset = self._at_start if spaced else self._no_space, self._rules.id_offset
        return [
            each + offset
            for piece in model.encode(text)
            for each in (self._characters(piece) if piece + offset in reserved else (piece,))
        ]

    def _characters(self, piece: int) -> list[int]:
        """The smallest pieces that spell this one."""
        model, pieces = self._at_start, []
        if model.is_unknown(piece):
            return [piece]
        for character in model.id_to_piece(piece):
            known = not model.is_unknown(model.piece_to_id(character))
            pieces += model.piece_to_id([character] if known else [f"<0x{byte:02X}>" for byte in character.encode()])
        return pieces

    def token_name(self, token_id: int) -> str:
        if token_id in self._by_id:
            return self._by_id[token_id].text
        piece = token_id - self._rules.id_offset
        return self._at_start.id_to_piece(piece) if 0 <= piece < self._at_start.vocab_size() else ""

    def _spell(self, token_id: int) -> bytes:
        name, piece, model = self.token_name(token_id), token_id - self._rules.id_offset, self._at_start
        if added := self._by_id.get(token_id):
            return b"" if added.special else name.replace(_SPACE, " ").encode()
        if not name or model.is_control(piece) or model.is_unknown(piece):
            return b""
        if model.is_byte(piece):
            return bytes.fromhex(name[3:5])
        return self._stood_for.get(name, name.replace(_SPACE, " ")).encode()


def _finder(tokens: Iterable[AddedToken]) -> re.Pattern[str]:
    """Finds the longest of the tokens that start first. Of thousands, it tries only those with the right initial."""
    by_initial: dict[str, list[str]] = {}
    for token in sorted(tokens, key=lambda token: -len(token.text)):
        pattern = (f"(?<={re.escape(token.only_after)})" if token.only_after else "") + re.escape(token.text)
        by_initial.setdefault(token.text[:1], []).append(rf"(?<!\w){pattern}(?!\w)" if token.single_word else pattern)
    groups = (f"(?={re.escape(initial)})(?:{'|'.join(patterns)})" for initial, patterns in by_initial.items())
    return re.compile(f"({'|'.join(groups) or '(?!)'})")
