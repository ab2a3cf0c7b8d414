"""Reads what a router needs to know of a model: tokenizer, chat template, stop ids and sampling defaults."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenloom_worker.models.config import Config
from tokenloom_worker.weights.source import Source, read_json, read_text

log = logging.getLogger(__name__)

_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class TextFiles:
    tokenizer: str
    chat_template: str
    special_tokens: Mapping[str, str]
    eos_token_ids: Sequence[int]
    sampling_defaults: Mapping[str, float]


def read_text_files(source: Source, config: Config, vocab_size: int) -> TextFiles:
    tokenizer = read_text(source, "tokenizer.json") or ""
    if not tokenizer:
        log.warning("%s has no tokenizer.json, so it takes and gives token ids only", source.name)
    settings = Config(read_json(source, "tokenizer_config.json") or {}, "tokenizer_config.json")
    named = (read_json(source, "special_tokens_map.json") or {}) | settings.values
    special = {key: _content(value) for key, value in named.items() if key.endswith("_token")}

    generation = Config(read_json(source, "generation_config.json") or {}, "generation_config.json")
    defaults = {key: generation.number(key) for key in _SAMPLING_DEFAULTS if key in generation}
    if not generation.flag("do_sample", True):
        defaults["temperature"] = 0.0
    return TextFiles(
        tokenizer=tokenizer,
        chat_template=read_text(source, "chat_template.jinja") or _chat_template(settings),
        special_tokens={key: value for key, value in special.items() if isinstance(value, str)},
        eos_token_ids=sorted(
            {token for file in (config, generation) for token in _eos(file) if 0 <= token < vocab_size}
        ),
        sampling_defaults=defaults,
    )


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _chat_template(settings: Config) -> str:
    template = settings.values.get("chat_template", "")
    if isinstance(template, list) and all(isinstance(entry, dict) for entry in template):
        template = next((entry.get("template") for entry in template if entry.get("name") == "default"), "")
    if not isinstance(template, str):
        raise settings.error("chat_template", "a string or a list of named templates")
    return template


def _eos(config: Config) -> list[int]:
    value = config.values.get("eos_token_id", [])
    tokens = value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in tokens):
        raise config.error("eos_token_id", "a token id or a list of them")
    return tokens
