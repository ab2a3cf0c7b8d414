"""Writes a GGUF file's vocabulary, chat template and stop tokens as the files that a checkpoint has for them."""

import json
import logging
import re
import struct
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tokenloom_worker.weights.gguf.metadata import Metadata
from tokenloom_worker.weights.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer

log = logging.getLogger(__name__)

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # SentencePiece numbers them alike
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING |= {"repetition_penalty": "penalty_repeat"}
# A file has room for three stop tokens, and often names one. These end a turn in every model that has them.
_STOPS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>"),
    *("<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "<|observation|>", "<end_of_utterance>"),
    "<\uff5cend▁of▁sentence\uff5c>",
)
# So do these, unless the vocabulary has them as ordinary text.
_CONTROL_STOPS = ("</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>")
_MARKER = re.compile(r"<.+>|\[.+\]")
_GEMMA_MARKER = re.compile(r'<\|\w+>|<\w+\|>|<\|"\|>')  # special tokens that the converter makes ordinary
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


class GgufText:
    """Only the vocabulary's own file needs a tokenizer of a known kind, so --tokenizer can stand in for another."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata, self._keys = metadata, metadata.under("tokenizer.ggml")

    def make(self, file: str) -> bytes | None:
        kind = self._keys.text("model", "none")
        if file == "generation_config.json":
            values = {name: self._metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
            return json.dumps(values | {"eos_token_id": self._vocabulary and self._vocabulary.stop_ids()}).encode()
        if file == "tokenizer_config.json":
            return json.dumps(self._settings()).encode()
        if file != ("tokenizer.model" if kind == "llama" else "tokenizer.json") or not self._vocabulary:
            return None
        return self._vocabulary.sentencepiece() if kind == "llama" else json.dumps(self._vocabulary.bpe()).encode()

    def _settings(self) -> dict[str, Any]:
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        templates = [{"name": name, "template": self._metadata.text(key, "")} for name, key in keys.items()]
        settings = self._vocabulary.settings() if self._vocabulary else {}
        if self._metadata.get("general.architecture") == "chatglm":  # the file has the tokens that its class would add
            settings["tokenizer_class"] = "PreTrainedTokenizer"
        return settings | {"chat_template": templates}

    @cached_property
    def _vocabulary(self) -> "_Vocabulary | None":
        return _Vocabulary(self._keys, self._metadata.text("general.name", "")) if "tokens" in self._keys else None


def _pre_tokenizer(keys: Metadata) -> PreTokenizer:
    if keys.get("model") == "gemma4":
        return PRE_TOKENIZERS["gemma4"]
    if keys.get("model") != "gpt2":
        raise keys.error("model", "llama, gpt2 or gemma4; give the original model's name as --tokenizer")
    if (name := keys.text("pre", "") or "default") not in PRE_TOKENIZERS:
        raise keys.error("pre", "a known way to split text; give the original model's name as --tokenizer")
    if not keys.get("pre"):
        log.warning("%s does not say how its text is split, so ids may not be the model's; see --tokenizer", keys.file)
    return PRE_TOKENIZERS[name]


class _Vocabulary:
    def __init__(self, keys: Metadata, model_name: str) -> None:
        self.keys, self.kind = keys, keys.text("model")
        tokens = keys.items("tokens", str)
        self.types = keys.items("token_type", int, len(tokens), [_NORMAL] * len(tokens))
        self.ids = {text: token for token, text in enumerate(tokens) if text}
        # A token without a text of its own can only be padding.
        self.tokens = [text if self.ids.get(text) == token else f"[EMPTY_{token}]" for token, text in enumerate(tokens)]
        self.ids = {text: token for token, text in enumerate(self.tokens)}
        if not tokens or len(self.ids) < len(tokens):
            raise keys.error("tokens", "a list of distinct texts")
        for token, text in enumerate(self.tokens):
            hidden = self.kind == "gemma4" and self.types[token] == _USER_DEFINED and _GEMMA_MARKER.fullmatch(text)
            if hidden or text in _STOPS:
                self.types[token] = _CONTROL
        self._defaults = {"unknown": 0, "bos": 1, "eos": 2} if self.kind == "llama" else {}
        self._strips = re.search("phi-?3", model_name, re.IGNORECASE)  # no key says that its markers take spaces along

    def named(self, name: str) -> int | None:
        token = self.keys.get(f"{name}_token_id", self._defaults.get(name))
        return token if type(token) is int and 0 <= token < len(self.tokens) else None

    def marker(self, name: str, usual: bool = False) -> list[int]:
        """The id of bos or eos, if prompts get it. Gemma 4's need bos, though early files say otherwise."""
        if not self.keys.flag(f"add_{name}_token", usual) and (self.kind, name) != ("gemma4", "bos"):
            return []
        if (token := self.named(name)) is None:
            raise self.keys.error(f"{name}_token_id", "a token's id, since prompts get that token")
        return [token]

    def stop_ids(self) -> list[int]:
        texts = {*_STOPS, *_CONTROL_STOPS} - ({"<|end|>"} if "<|return|>" in self.ids else set())  # gpt-oss goes on
        found = {self.ids[text] for text in texts if text in self.ids and self.types[self.ids[text]] == _CONTROL}
        return sorted(found | {token for name in ("eos", "eot", "eom") if (token := self.named(name)) is not None})

    def settings(self) -> dict[str, Any]:
        """A named token becomes special. Some files name an ordinary one, such as a comma, where a model has none."""
        named = {key: self.tokens[token] for key, name in _NAMED.items() if (token := self.named(name)) is not None}
        settings: dict[str, Any] = {
            key: text for key, text in named.items() if self.types[self.ids[text]] != _NORMAL or _MARKER.fullmatch(text)
        }
        if self.kind != "llama":
            return settings
        settings |= {"add_bos_token": bool(self.marker("bos", True)), "add_eos_token": bool(self.marker("eos"))}
        settings["added_tokens_decoder"] = {str(entry["id"]): entry for entry in self._added()}
        return settings | {"add_prefix_space": self.keys.flag("add_space_prefix", True)}

    def bpe(self) -> dict[str, Any]:
        rule, ids = _pre_tokenizer(self.keys), self.ids
        pairs = (merge.partition(" ")[::2] for merge in self.keys.items("merges", str))
        merges = [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]
        model = {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": rule.whole_words}
        steps: list[dict[str, Any]] = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in rule.patterns
        ]
        normalizer: dict[str, Any] | None = None
        if rule.byte_level:
            decoder = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
            steps.append(decoder)
        else:
            normalizer = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
            spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
            decoder = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]}
        return {
            "model": model | {"byte_fallback": not rule.byte_level},
            "added_tokens": self._added(),
            "normalizer": normalizer,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "post_processor": template_processing(self.marker("bos", rule.adds_bos), self.marker("eos")),
            "decoder": decoder,
        }

    def sentencepiece(self) -> bytes:
        """A model that merges by score and normalizes nothing. The numbers are fields of sentencepiece_model.proto."""
        scores = self.keys.items("scores", float, len(self.tokens), [0.0] * len(self.tokens))
        if not all(abs(score) < 3e38 for score in scores):
            raise self.keys.error("scores", "finite")
        kinds = [_NORMAL if kind in (_NORMAL, _USER_DEFINED) else _CONTROL for kind in self.types]
        kinds[self.named("unknown") or 0] = _UNKNOWN  # it must have exactly one
        has_bytes = all(text in self.ids for text in _BYTE_TOKENS)
        for text in _BYTE_TOKENS * has_bytes:
            kinds[self.ids[text]] = _BYTE
        pieces = (
            _field(1, _field(1, text.encode()) + struct.pack("<Bf", 2 << 3 | 5, score) + _field(3, kind))
            for text, score, kind in zip(self.tokens, scores, kinds, strict=True)
        )
        trainer = _field(3, 2) + _field(35, has_bytes)  # model_type BPE, byte_fallback
        normalizer = _field(1, b"identity") + _field(4, False)  # remove_extra_whitespaces
        return b"".join(pieces) + _field(2, trainer) + _field(3, normalizer)

    def _added(self) -> list[dict[str, Any]]:
        """The tokens that are cut out of a text before the rest is encoded."""
        flags = {"normalized": False, "lstrip": False, "single_word": False}
        return [
            {
                "id": token,
                "content": text,
                "special": kind != _USER_DEFINED,
                "rstrip": self._takes_spaces(text),
                **flags,
            }
            for token, (text, kind) in enumerate(zip(self.tokens, self.types, strict=True))
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]

    def _takes_spaces(self, text: str) -> bool:
        return bool(self._strips) and text not in ("<unk>", "<s>", "<|endoftext|>")


def template_processing(before: Sequence[int], after: Sequence[int]) -> dict[str, Any]:
    """The `post_processor` of a tokenizer.json that puts these ids around a text."""
    opening, closing = ([{"SpecialToken": {"id": str(id), "type_id": 0}} for id in ids] for ids in (before, after))
    single = [*opening, {"Sequence": {"id": "A", "type_id": 0}}, *closing]
    markers = {str(id): {"id": str(id), "ids": [id], "tokens": [str(id)]} for id in (*before, *after)}
    return {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": markers}


def _field(number: int, value: int | bytes) -> bytes:
    """Of a protobuf message. By hand, since a worker starts without that library."""
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    return _varint(number << 3) + _varint(value)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
