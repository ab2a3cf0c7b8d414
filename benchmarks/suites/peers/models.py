"""The models of the table: three dense ones, a mixture of experts, and random weights in a recurrent model's shape."""

from pathlib import Path

from benchmarks.harness.files import made, model_folder
from benchmarks.suites.kinds.models import MODELS as SHAPES

RANDOM = "delta-net"
REAL = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
REAL["granite-moe"] = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODELS = (*REAL, RANDOM)


def folder_of(model: str, cache: Path) -> Path:
    """`model` is one of `MODELS`, a hub name or a folder."""
    if model == RANDOM:
        return made(cache / SHAPES[model].name, SHAPES[model].write)
    return model_folder(REAL.get(model, model))
