"""What the families whose tower is one of transformers' vision transformers have in common."""

import copy
from typing import Any

from tokenloom_worker.models.config import Config

_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # in Pillow's numbering


def read_resampling(settings: Config, default: str) -> int:
    number = settings.values.get("resample", _FILTERS.index(default))
    if number not in range(len(_FILTERS)):
        raise settings.error("resample", f"one of Pillow's filters, 0 to {len(_FILTERS) - 1}")
    return int(number)


def transformers_config(config: Config) -> Any:
    from transformers import AutoConfig, logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()  # it warns of the language model's settings, which it will never use
    try:
        return AutoConfig.for_model(**copy.deepcopy(config.values))
    finally:
        logging.set_verbosity(level)


def live_values(vision: Any, positions: int) -> int:
    """Within one layer. Fused attention never holds a matrix of scores."""
    return int(positions * (8 * vision.hidden_size + 3 * vision.intermediate_size))
