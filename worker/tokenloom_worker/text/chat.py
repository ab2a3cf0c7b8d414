"""Picks a model's built-in chat format, and puts the ids of its vocabulary into it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from tokenloom.protocol.text_rules import ChatFormat
from tokenloom_worker.models.config import Config
from tokenloom_worker.text.formats import FORMATS
from tokenloom_worker.text.sentencepiece_files import chatglm_generation
from tokenloom_worker.text.vocabulary import TokenizerFiles, Vocabulary

_PARTS = ("opening", "system", "user", "lone_user", "tool", "assistant", "closing", "before_call")
_FIELD = re.compile(r"\{([^{}]+)\}")
_ROUTER_FIELDS = ("text", "stripped", "round", "|")
_BAICHUAN_ROLES = {"user_token_id": 195, "assistant_token_id": 196}


def implied_format(
    files: TokenizerFiles, vocabulary: Vocabulary, generation: Config, eos_token_ids: Collection[int]
) -> str:
    """The format that the files settle, or nothing. Most tuned models look just like their base."""
    ids, kind = vocabulary.ids, files.kind
    if kind == "chatglm" and "<sop>" in ids:
        return "chatglm"
    if kind == "chatglm":
        return {2: "chatglm2", 3: "chatglm3", None: ""}[chatglm_generation(files)]
    if kind == "qwen" and generation.values.get("chat_format") == "chatml":
        return "qwen"
    if kind == "baichuan" and all(role in generation for role in _BAICHUAN_ROLES):
        return "baichuan"
    if kind.startswith("internlm"):
        return "internlm2" if "<|im_start|>" in ids else "internlm" if "<eoa>" in ids else ""
    if kind == "moss" and ids.get("<eom>") in eos_token_ids:
        return "moss"
    if files.config.values.get("model_type") == "gpt_bigcode" and {"<|assistant|>", "<|end|>"} <= ids.keys():
        return "starchat"
    return ""


class Binding:
    """A built-in format on one model's vocabulary."""

    def __init__(self, name: str, vocabulary: Vocabulary, generation: Config, vocab_size: int) -> None:
        self._format = FORMATS[name]
        self._vocabulary = vocabulary
        roles = {role: generation.count(role, token) for role, token in _BAICHUAN_ROLES.items() if name == "baichuan"}
        self._ids: Mapping[str, int] = {
            text: token for text, token in {**vocabulary.ids, **roles}.items() if token < vocab_size
        }
        self._special = sorted((text for text in vocabulary.special if text in self._ids), key=len, reverse=True)

    def stop_token_ids(self) -> list[int]:
        """Those that the model has. A special token adds no text, so it could never match as a string."""
        names = (stop[1:-1] if _FIELD.fullmatch(stop) else stop for stop in self._format.stops if self._is_token(stop))
        return [self._ids[name] for name in names if name in self._ids]

    def missing_tokens(self) -> list[str]:
        texts = (*(getattr(self._format, part) for part in _PARTS), *self._format.stops)
        named = {name for text in texts for name in _FIELD.findall(text)} - {"bos", *_ROUTER_FIELDS}
        return sorted(name for name in named if name not in self._ids)

    def chat_format(self) -> ChatFormat:
        markers = re.compile("|".join([_FIELD.pattern, *map(re.escape, self._special)]))
        parts: dict[str, Any] = {part: markers.sub(self._number, getattr(self._format, part)) for part in _PARTS}
        stops = tuple(stop for stop in self._format.stops if not self._is_token(stop))
        return replace(self._format, **parts, stops=stops)

    def _is_token(self, stop: str) -> bool:
        return bool(_FIELD.fullmatch(stop)) or stop in self._special

    def _number(self, match: re.Match[str]) -> str:
        if match[1] in _ROUTER_FIELDS:
            return match[0]
        tokens = self._vocabulary.before if match[1] == "bos" else [self._ids[match[1] or match[0]]]
        return "".join(f"{{{token}}}" for token in tokens)
