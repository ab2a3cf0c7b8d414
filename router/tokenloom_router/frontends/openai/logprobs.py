"""Scores in OpenAI's two shapes, which name tokens by their text.

Each token's alternatives become JSON at once, which takes less memory and leaves little for the event loop.
"""

import codecs
from collections.abc import Sequence
from typing import Any

import msgspec

from tokenloom.protocol.tokens import TokenScore
from tokenloom_router.text.tokenizers.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0  # JSON has no infinity


def for_chat(scores: Sequence[TokenScore], tokenizer: Tokenizer | None) -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        data = list(tokenizer.token_bytes(token)) if tokenizer else None
        return {"token": _name(token, tokenizer), "logprob": _finite(logprob), "bytes": data or None}

    return {
        "content": [
            _encoded(entry(score.token_id, score.logprob) | {"top_logprobs": [entry(*other) for other in score.top]})
            for score in scores
        ]
    }


def for_prompt(scores: Sequence[TokenScore], tokenizer: Tokenizer | None) -> msgspec.Raw:
    """vLLM's `prompt_logprobs`. A token that is not among its alternatives has no rank."""

    def entries(score: TokenScore) -> dict[int, Any]:
        ranked = {token: (logprob, rank) for rank, (token, logprob) in enumerate(score.top, 1)}
        return {
            token: {"logprob": _finite(logprob), "rank": rank, "decoded_token": _name(token, tokenizer)}
            for token, (logprob, rank) in ({score.token_id: (score.logprob, None)} | ranked).items()
        }

    return _encoded([None if score.logprob is None else _encoded(entries(score)) for score in scores])


class CompletionScores:
    """Of one choice. It keeps count of where in the choice's text each token starts."""

    def __init__(self, tokenizer: Tokenizer | None, offset: int = 0) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = offset

    def of_prompt(self, scores: Sequence[TokenScore], text: str) -> dict[str, Any]:
        """The text lacks what the tokenizer has added to it, such as BOS or a first space."""
        scores, offsets, offset = list(scores), [], 0
        for score in scores:
            offsets.append(offset)
            special = self._tokenizer and not self._tokenizer.token_bytes(score.token_id)
            piece = _name(score.token_id, self._tokenizer) if special else self._piece(score.token_id)
            found = next((each for each in (piece, piece.removeprefix(" ")) if text.startswith(each, offset)), None)
            offset = min(len(text), offset + len(found if found is not None else "" if special else piece))
        return self._shaped(scores, offsets)

    def of_answer(self, scores: Sequence[TokenScore]) -> dict[str, Any]:
        offsets = []
        for score in scores:
            offsets.append(self._offset)
            self._offset += len(self._piece(score.token_id))
        return self._shaped(scores, offsets)

    def _piece(self, token: int) -> str:
        return self._utf8.decode(self._tokenizer.token_bytes(token)) if self._tokenizer else ""

    def _shaped(self, scores: Sequence[TokenScore], offsets: list[int]) -> dict[str, Any]:
        return {
            "tokens": [_name(score.token_id, self._tokenizer) for score in scores],
            "token_logprobs": [_finite(score.logprob) for score in scores],
            "top_logprobs": [self._top(score) for score in scores],
            "text_offset": offsets,
        }

    def _top(self, score: TokenScore) -> msgspec.Raw | None:
        """The alternatives and the token itself. Of two with one text, the likelier stays."""
        if score.logprob is None:
            return None
        top: dict[str, float | None] = {}
        for token, logprob in (*score.top, (score.token_id, score.logprob)):
            top.setdefault(_name(token, self._tokenizer), _finite(logprob))
        return _encoded(top)


def _encoded(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def _finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > _IMPOSSIBLE else _IMPOSSIBLE


def _name(token: int, tokenizer: Tokenizer | None) -> str:
    data = tokenizer.token_bytes(token) if tokenizer else b""
    try:
        return data.decode() or (tokenizer.decode([token], False) if tokenizer else "") or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
