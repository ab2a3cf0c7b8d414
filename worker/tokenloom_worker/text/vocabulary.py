"""What every kind of tokenizer is read from, and what it is read into."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenloom.errors import StartupError
from tokenloom.protocol.text_rules import AddedToken, SentencePieceRules
from tokenloom_worker.models.config import Config
from tokenloom_worker.weights.source import Source, read_json

LLAMA_NAMES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    ids: Mapping[str, int]  # of every token, added ones too
    special: Sequence[str]
    names: Mapping[str, str]  # such as bos_token
    before: Sequence[int]  # the markers that open a prompt
    definition: str = ""  # in the form of tokenizer.json; or else
    sentencepiece: SentencePieceRules | None = None


@dataclass(frozen=True)
class TokenizerFiles:
    source: Source
    settings: Config  # tokenizer_config.json and special_tokens_map.json
    config: Config
    chat_format: str = ""  # the built-in one that was asked for
    llama_names: bool = False  # early Llama conversions name the wrong special tokens, or none

    @property
    def kind(self) -> str:
        """The tokenizer's class, else the model's type, in lower case and without the word tokenizer."""
        name = self.settings.values.get("tokenizer_class") or self.config.values.get("model_type", "")
        return re.sub(r"tokenizer(fast)?$", "", str(name).lower())

    def damaged(self, file: str, reason: object) -> StartupError:
        return StartupError(
            f"{file} of {self.source.name} cannot be used: {reason}; fetch it again, or name another with --tokenizer"
        )

    def names(self, ids: Mapping[str, int], defaults: Mapping[str, str]) -> dict[str, str]:
        given = {key: _content(value) for key, value in self.settings.values.items() if key.endswith("_token")}
        names = {key: text for key, text in defaults.items() if text in ids}
        names |= {key: text for key, text in given.items() if text and isinstance(text, str)}
        is_llama = all(token in ids for token in ("▁", *LLAMA_NAMES.values()))
        return names | LLAMA_NAMES if self.llama_names and is_llama else names

    def added_tokens(self, ids: Mapping[str, int], names: Mapping[str, str]) -> list[AddedToken]:
        """Those that the files add to `ids`, and those of `ids` that they name as special."""
        values = self.settings.values
        lists = (values.get(key) for key in ("additional_special_tokens", "extra_special_tokens"))
        extra = [entry for entries in lists if isinstance(entries, list) for entry in entries]
        flags = {str(entry.get("content")): entry for entry in (*values.values(), *extra) if isinstance(entry, dict)}
        special = {*names.values(), *(str(_content(entry)) for entry in extra)}
        numbered = {text: ids[text] for text in special if text in ids}
        for text, token in (read_json(self.source, "added_tokens.json") or {}).items():
            if not is_id(token):
                raise self.damaged("added_tokens.json", f"the id of {text!r} is {token!r}")
            numbered[text] = token
        for key, entry in self.settings.section("added_tokens_decoder").items():
            has_text = isinstance(entry, dict) and isinstance(entry.get("content"), str)
            if not (has_text and key.isdecimal() and is_id(int(key))):
                raise self.damaged("tokenizer_config.json", f"entry {key!r} of added_tokens_decoder is no token")
            numbered[entry["content"]], flags[entry["content"]] = int(key), entry
        tokens = (
            _added_token(token, text, text in special, flags.get(text, {})) for text, token in numbered.items() if text
        )
        return sorted(tokens, key=lambda token: (token.id, token.text))

    def marker(self, name: str, default: bool, ids: Mapping[str, int], names: Mapping[str, str]) -> tuple[int, ...]:
        """The id of `bos_token` or `eos_token`, if prompts get it."""
        if not self.settings.flag(f"add_{name}", default):
            return ()
        if names.get(name) not in ids:
            raise self.damaged("tokenizer_config.json", f"prompts get {name}, but {names.get(name)!r} is no token")
        return (ids[names[name]],)


def is_id(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**30  # leaves room for an offset within the wire's 32 bits


def _added_token(token: int, text: str, special: bool, flags: Mapping[str, Any]) -> AddedToken:
    return AddedToken(
        id=token,
        text=text,
        special=special or bool(flags.get("special")),
        single_word=bool(flags.get("single_word")),
        lstrip=bool(flags.get("lstrip")),
        rstrip=bool(flags.get("rstrip")),
    )


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
