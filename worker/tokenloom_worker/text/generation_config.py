"""Reads generation_config.json: the sampling defaults, and the ids that end an answer."""

import re

from tokenloom_worker.models.config import Config
from tokenloom_worker.weights.source import Source, parse_json, read_text

_FILE = "generation_config.json"
_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_STRING_OR_TRAILING_COMMA = re.compile(r'("(?:\\.|[^"\\])*+")|,(?=\s*[}\]])')


def read_generation_config(source: Source) -> Config:
    """People edit this file by hand, and published ones have a comma after the last entry."""
    text = _STRING_OR_TRAILING_COMMA.sub(r"\1", read_text(source, _FILE) or "{}")
    values = parse_json(text, f"{_FILE} of {source.name}")
    return Config(values | {"top_k": 0} if values.get("top_k") == -1 else values, _FILE)  # both mean no limit


def sampling_defaults(generation: Config) -> dict[str, float]:
    defaults = {key: generation.number(key) for key in _SAMPLING_DEFAULTS if key in generation}
    return defaults if generation.flag("do_sample", True) else defaults | {"temperature": 0.0}


def eos_token_ids(*configs: Config) -> list[int]:
    """Those of the first that has any."""
    for config in configs:
        value = config.values.get("eos_token_id", [])
        tokens = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in tokens):
            raise config.error("eos_token_id", "a token id or a list of them")
        if tokens:
            return tokens
    return []
