"""Texts and pairs between the tokenizer's own markers, as in `[CLS] query [SEP] document [SEP]`."""

from collections.abc import Sequence

from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.tokens import ModelCard
from tokenloom_router.text.chat.control_tokens import ControlTokens
from tokenloom_router.text.pooling.layout import Encoded, Framing, clipped
from tokenloom_router.text.tokenizers.tokenizer import Slot, Tokenizer


class MarkedLayout:
    def __init__(self, card: ModelCard, tokenizer: Tokenizer, pairs: bool) -> None:
        self._tokenizer = tokenizer
        self._slots = tokenizer.slots(pairs)
        self._markers = [slot.token_id for slot in self._slots if slot.text is None]
        self._typed = any(slot.token_type for slot in self._slots)
        written = " ".join(card.special_tokens.values())
        self._controls = ControlTokens(tokenizer, written, [*card.eos_token_ids, *self._markers])

    def encode(self, texts: Sequence[str], framing: Framing) -> list[Encoded]:
        if (room := framing.limit - len(self._markers)) < 1:
            raise InvalidArgumentError(f"a limit of {framing.limit} tokens leaves no room beside the model's markers")
        if framing.query is None:
            singles = self._ids(texts, room, framing.prompt, framing.own_prompt)
            return [self._fill([ids[:room]], max(len(ids) - room, 0)) for ids in singles]
        [query] = self._ids([framing.query], room, framing.prompt, framing.own_prompt)
        return [self._pair(query, ids[: framing.text_limit], room) for ids in self._ids(texts, room)]

    def prompt_tokens(self, framing: Framing) -> int:
        if not framing.prompt or framing.query is not None:
            return 0
        ids = self.encode([""], framing)[0].token_ids
        return len(ids) - (bool(ids) and ids[-1] in self._controls.ids)

    def _ids(self, texts: Sequence[str], needed: int, prompt: str = "", own_prompt: bool = False) -> list[list[int]]:
        """Without markers. Where a request's text spells a control token, that stays text."""
        whole = [clipped(self._tokenizer, prompt + text, needed) for text in texts]
        encoded, controls = self._tokenizer.encode_each(whole), self._controls
        for index, ids in enumerate(encoded):
            if not controls.ids.isdisjoint(ids):
                own = prompt if own_prompt else ""
                encoded[index] = controls.encode([*controls.split(own), whole[index][len(own) :]], False)
        return encoded

    def _pair(self, first: list[int], second: list[int], room: int) -> Encoded:
        """The longer is cut first. Where both are cut, the longer keeps an odd token, or else the second does."""
        swapped = len(first) > len(second)
        shorter = min(len(first), len(second), room // 2)
        kept = (room - shorter, shorter) if swapped else (shorter, room - shorter)
        return self._fill([first[: kept[0]], second[: kept[1]]], max(len(first) + len(second) - room, 0))

    def _fill(self, texts: Sequence[list[int]], lost: int) -> Encoded:
        token_ids, token_types = list[int](), b""
        for slot in self._slots:
            token_ids += (ids := _content(slot, texts))
            if self._typed:
                token_types += bytes([slot.token_type]) * len(ids)
        return Encoded(token_ids, token_types, lost)


def _content(slot: Slot, texts: Sequence[list[int]]) -> list[int]:
    return [slot.token_id] if slot.text is None else texts[slot.text]
