"""A tokenizer that is a SentencePiece model and a few rules around it."""

import re
from collections.abc import Iterable, Sequence

from sentencepiece import SentencePieceProcessor

from tokenloom.text_rules import AddedToken, SentencePieceRules
from tokenloom_router.text.tokenizer import Tokenizer

_SPACE = "▁"
# normalizer_spec { add_dummy_prefix: false }. Protobuf merges what is appended to a message. The library's own
# message classes would do this too, but they refuse protobuf 6.
_NO_SPACE = b"\x1a\x02\x18\x00"


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, rules: SentencePieceRules) -> None:
        super().__init__()
        self._rules = rules
        model = rules.model if rules.space_at_start else rules.model + _NO_SPACE
        self._at_start = self._after_added = SentencePieceProcessor(model_proto=model)
        self._adds_space = self._at_start.encode("a", out_type=str)[0].startswith(_SPACE)
        if self._adds_space and not rules.space_after_added:
            self._after_added = SentencePieceProcessor(model_proto=model + _NO_SPACE)
        self._by_id = {token.id: token for token in rules.added}
        self._by_text = {token.text: token for token in rules.added}
        self._all_added = _finder(rules.added)
        self._plain_added = _finder(token for token in rules.added if not token.special)
        self._stand_ins = sorted(rules.stand_ins.items(), key=lambda pair: len(pair[0]), reverse=True)
        self._stood_for = {piece: text for text, piece in self._stand_ins}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids = self._encode(text, self._all_added)
        return [*self._rules.before, *ids, *self._rules.after] if add_special_tokens else ids

    def encode_literal(self, text: str) -> list[int]:
        return self._encode(text, self._plain_added)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        spelled = [
            self.token_bytes(token) or (b"" if skip_special_tokens else self._name(token).encode())
            for token in token_ids
        ]
        text = b"".join(spelled).decode(errors="replace")
        first = next((self._name(token) for token, added in zip(token_ids, spelled, strict=True) if added), "")
        return text.removeprefix(" ") if self._adds_space and first.startswith(_SPACE) else text

    def _encode(self, text: str, finder: re.Pattern[str]) -> list[int]:
        ids: list[int] = []
        start, previous = 0, None
        for match in finder.finditer(text):
            token = self._by_text[match[0]]
            ids += self._encode_between(previous, text[start : match.start()], token)
            ids.append(token.id)
            start, previous = match.end(), token
        return ids + self._encode_between(previous, text[start:], None)

    def _encode_between(self, left: AddedToken | None, text: str, right: AddedToken | None) -> list[int]:
        text = text.lstrip() if left and left.rstrip else text
        text = text.rstrip() if right and right.lstrip else text
        if not text:
            return []
        for written, piece in self._stand_ins:
            text = text.replace(written, piece)
        return [piece + self._rules.id_offset for piece in (self._after_added if left else self._at_start).encode(text)]

    def _name(self, token_id: int) -> str:
        if token_id in self._by_id:
            return self._by_id[token_id].text
        piece = token_id - self._rules.id_offset
        return self._at_start.id_to_piece(piece) if 0 <= piece < self._at_start.vocab_size() else ""

    def _spell(self, token_id: int) -> bytes:
        name, piece, model = self._name(token_id), token_id - self._rules.id_offset, self._at_start
        if added := self._by_id.get(token_id):
            return b"" if added.special else name.replace(_SPACE, " ").encode()
        if not name or model.is_control(piece) or model.is_unknown(piece):
            return b""
        if model.is_byte(piece):
            return bytes.fromhex(name[3:5])
        return self._stood_for.get(name, name.replace(_SPACE, " ")).encode()


def _finder(tokens: Iterable[AddedToken]) -> re.Pattern[str]:
    """Finds the longest of the tokens that start first."""
    patterns = []
    for token in sorted((token for token in tokens if token.matched), key=lambda token: -len(token.text)):
        pattern = (f"(?<={re.escape(token.only_after)})" if token.only_after else "") + re.escape(token.text)
        patterns.append(rf"(?<!\w){pattern}(?!\w)" if token.single_word else pattern)
    return re.compile("|".join(patterns) or "(?!)")
