"""What the families whose tower is one of transformers' vision transformers have in common."""

import copy
from typing import Any

from tokenloom_worker.models.config import Config

CLIP_COLOURS = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))  # mean and deviation
_PARTS = {
    "vision_tower.vision_model.": "vision_tower.",  # before transformers 5
    "vision_tower.": "vision_tower.",
    "multi_modal_projector.": "projector.",
}
LLAVA_PREFIXES = {start + stored: own for start in ("model.", "") for stored, own in _PARTS.items()}
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # in Pillow's numbering


def read_resampling(settings: Config, default: str) -> int:
    number = settings.values.get("resample", _FILTERS.index(default))
    if number not in range(len(_FILTERS)):
        raise settings.error("resample", f"one of Pillow's filters, 0 to {len(_FILTERS) - 1}")
    return int(number)


def require_resizing(settings: Config) -> None:
    if not settings.flag("do_resize", True):
        raise settings.error("do_resize", "true")


def require_agreement(settings: Config, key: str, towers: int) -> None:
    if settings.count(key, towers) != towers:
        raise settings.error(key, f"{towers}, which is what the vision tower takes")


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
