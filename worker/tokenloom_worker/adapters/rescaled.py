"""Refuses an adapter of the original model on a checkpoint whose inner values calibration has rescaled.

SmoothQuant, AWQ and `tokenloom quantize` shrink a matrix's inputs and enlarge its weights to match. The model's answers
stay, but an adapter's matrices would read the shrunken inputs. No checkpoint records the factors.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from tokenloom.errors import StartupError
from tokenloom_worker.adapters.files import CONFIG
from tokenloom_worker.adapters.tuning import Tuning
from tokenloom_worker.weights.formats.awq import Awq
from tokenloom_worker.weights.formats.compressed_tensors import CompressedTensors
from tokenloom_worker.weights.formats.modelopt import ModelOpt
from tokenloom_worker.weights.formats.registry import find_scheme, paddle_type, quantization_section
from tokenloom_worker.weights.formats.storage import Settings
from tokenloom_worker.weights.source import Source, read_json, read_text

_OUR_MARK = r"re:(.*\.)?lm_head$"  # every version of `tokenloom quantize` spells the head so, under `ignore`
_RESCALING_STEP = re.compile(r"(SmoothQuant|AWQ|LogarithmicEqualization)Modifier")  # in llm-compressor's recipe


@dataclass(frozen=True)
class RescaledBase:
    name: str
    method: str

    def check(self, tuning: Tuning) -> None:
        """Nothing outside the layers is rescaled, so a learned prompt and edits of the tables are right on either."""
        within_layers = tuning.prefix is not None or any(re.search(r"\.\d+\.", module) for module in tuning.edits)
        if within_layers and not self._is_named(tuning.trained_on):
            raise StartupError(
                f"{self.method} has rescaled this base, so an adapter of the original model would give wrong answers; "
                "serve the original with --quantize, or if the adapter was trained on this very checkpoint, set "
                f"base_model_name_or_path in {CONFIG} to the worker's MODEL"
            )

    def _is_named(self, name: str) -> bool:
        return bool(name) and Path(name).expanduser().resolve() == Path(self.name).expanduser().resolve()


def find_rescaling(source: Source) -> RescaledBase | None:
    config = Settings(read_json(source, "config.json") or {}, "config.json")
    scheme, section = find_scheme(config, source), quantization_section(config)
    if isinstance(scheme, Awq) or (isinstance(scheme, ModelOpt) and scheme.rescaled):
        return RescaledBase(source.name, "AWQ")
    if paddle_type(config) and any(section.get(key) for key in ("smooth", "shift", "shift_smooth_all_linears")):
        return RescaledBase(source.name, "PaddleNLP's smoothing")
    if not isinstance(scheme, CompressedTensors):
        return None
    if _OUR_MARK in section.names("ignore"):
        return RescaledBase(source.name, "`tokenloom quantize`")
    step = _RESCALING_STEP.search(read_text(source, "recipe.yaml") or "")
    return RescaledBase(source.name, step[1]) if step else None
