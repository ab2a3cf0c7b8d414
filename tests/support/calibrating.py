"""Runs `tokenloom quantize` in this process, on tiny models and a short text."""

import random

from tokenloom.config.engine import EngineOptions
from tokenloom_worker.calibration.options import QuantizeOptions
from tokenloom_worker.calibration.quantize import quantize

_WORDS = "the a loom weaves token by token and every THREAD runs through 16 blocks of cache, ENDING here. Why? é"


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(_WORDS.split(), k=words))


def calibrate(model, out, progress=lambda *_: None, loading=None, **options):
    if "text" not in options:
        options["text"] = out.parent / "prose.txt"
        options["text"].write_text(prose(400), encoding="utf-8")
    options = {"calibration_tokens": 768, "held_out_tokens": 192, "window": 96} | options
    given = QuantizeOptions(str(model), str(out), **options | {"text": str(options["text"])})
    return quantize(given, EngineOptions(**loading or {"device": "cpu"}), progress)
