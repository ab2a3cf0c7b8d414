"""A tokenizer that is defined in the form of tokenizer.json."""

import contextlib
import json
import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import tokenizers
from tokenizers import normalizers

from tokenloom.byte_alphabet import BYTE_OF
from tokenloom.errors import InvalidArgumentError, quote
from tokenloom.protocol.text_rules import AddedToken
from tokenloom_router.text.tokenizers.tokenizer import Piece, PieceEncoder, Slot, Tokenizer

_FLAGS = ("special", "single_word", "lstrip", "rstrip")


class JsonTokenizer(Tokenizer):
    def __init__(self, definition: str, lowercase: bool = False) -> None:
        super().__init__()
        self._inner, parsed = _load(definition), json.loads(definition)
        if lowercase:
            own = self._inner.normalizer
            self._inner.normalizer = normalizers.Sequence([normalizers.Lowercase(), *([] if own is None else [own])])
        self._decoders = _decoder_types(parsed.get("decoder"))
        self._added = self._inner.get_added_tokens_decoder()
        plain = (token for token in range(self._inner.get_vocab_size()) if token not in self._added)
        self._anchor = self._inner.token_to_id("a") or next(plain, 0)
        self.added = [
            AddedToken(id=token, text=each.content, **{flag: getattr(each, flag) for flag in _FLAGS})
            for token, each in self._added.items()
        ]
        unknown = parsed["model"].get("unk_token")
        self.unknown_id = self._inner.token_to_id(unknown) if unknown else parsed["model"].get("unk_id")

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids: list[int] = _encode(self._inner, text, add_special_tokens).ids
        return ids

    def encode_each(self, texts: Sequence[str]) -> list[list[int]]:
        with _refusing("these texts"):
            return [each.ids for each in self._inner.encode_batch_fast(list(texts), add_special_tokens=False)]

    def slots(self, pair: bool) -> list[Slot]:
        probe, slots = self._inner.encode("a", "a" if pair else None), list[Slot]()
        for text, token, token_type in zip(probe.sequence_ids, probe.ids, probe.type_ids, strict=True):
            if text is None or not slots or slots[-1].text != text:
                slots.append(Slot(text, token, token_type))
        return slots

    def reserving(self, tokens: Collection[AddedToken]) -> PieceEncoder:
        """A second tokenizer, which shares the vocabulary's memory, knows the tokens only by secret names."""
        inner, second, secret = self._inner, tokenizers.Tokenizer(self._inner.model), secrets.token_hex(16)
        for stage in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(second, stage, getattr(inner, stage))
        aliases = {token.id: f"\ufdd0{secret}{token.id}\ufdd1" for token in tokens}
        added = self._added | {
            token.id: tokenizers.AddedToken(
                aliases[token.id], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
            for token in tokens
        }
        second.add_tokens(list(added.values()))
        true_ids = {second.token_to_id(each.content): token for token, each in added.items()}

        def restored(token: int) -> list[int]:
            if token in true_ids:
                return [true_ids[token]]
            if token not in aliases or token == self.unknown_id:
                return [token]
            # The vocabulary has it as an ordinary entry too, which the text has reached.
            return [part.id for character in self.token_name(token) for part in inner.model.tokenize(character)]

        def encode(pieces: Sequence[Piece], add_special_tokens: bool) -> list[int]:
            text = "".join(piece if isinstance(piece, str) else aliases[piece.id] for piece in pieces)
            encoding = _encode(second, text, add_special_tokens)
            pairs = zip(encoding.ids, encoding.special_tokens_mask, strict=True)  # the mask shows BOS and its like
            with _refusing("this text"):
                return [each for token, around in pairs for each in ([token] if around else restored(token))]

        return encode

    def token_name(self, token_id: int) -> str:
        return self._inner.id_to_token(token_id) or ""

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        with _refusing("these token ids"):
            text: str = self._inner.decode_batch([list(token_ids)], skip_special_tokens=skip_special_tokens)[0]
        return text

    def _is_boundary(self, token_id: int) -> bool:
        """A token that is looked for in normalized text is found only after the normalizer has seen its neighbours."""
        return super()._is_boundary(token_id) and not (self._inner.normalizer and self._added[token_id].normalized)

    def _spell(self, token_id: int) -> bytes:
        token, added = self._inner.id_to_token(token_id), self._added.get(token_id)
        if token is None or (added and added.special):
            return b""
        if "ByteFallback" in self._decoders and re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", token):
            return bytes.fromhex(token[3:5])
        if "ByteLevel" in self._decoders:
            literal = added or not BYTE_OF.keys() >= set(token)
            return str(token).encode() if literal else bytes(BYTE_OF[character] for character in token)
        # Other decoders treat a text's start specially (SentencePiece drops its space), so put a token first.
        with _refusing(f"token {token_id}"):
            lead = self._inner.decode([self._anchor])
            return str(self._inner.decode([self._anchor, token_id])).removeprefix(lead).encode()


def _load(definition: str) -> tokenizers.Tokenizer:
    try:
        loaded: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(definition)
    except BaseException as error:
        raise ValueError(error) if _is_failure(error) else error from None
    # Settings saved from training would silently cut or pad prompts.
    loaded.no_truncation()
    loaded.no_padding()
    return loaded


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> Any:
    with _refusing("this text"):
        # Unlike `encode`, the batch form lets go of the GIL.
        return tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]


@contextlib.contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if _is_failure(error):
            raise InvalidArgumentError(f"the model's tokenizer fails on {what}: {quote(str(error), 200)}") from None
        raise


def _is_failure(error: BaseException) -> bool:
    """The library raises a bare Exception, or panics. That is no Exception, and its class cannot be imported."""
    return type(error).__name__ in ("Exception", "PanicException")


def _decoder_types(decoder: dict[str, Any] | None) -> set[str]:
    if decoder is None:
        return set()
    return {decoder["type"]}.union(*map(_decoder_types, decoder.get("decoders", ())))
