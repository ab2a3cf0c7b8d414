"""The models of the table: three dense ones, a mixture of experts, and random weights in Llama-3.2-1B's layers."""

import shutil
from pathlib import Path

import torch

from benchmarks.harness.files import ROOT, made, model_folder
from tokenloom_worker.calibration.output import TOKENIZER_FILES

RANDOM = "1B"
REAL = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
REAL["granite-moe"] = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODELS = (*REAL, RANDOM)
_SHAPE = ROOT / "benchmarks/llama-1b"


def folder_of(model: str, cache: Path) -> Path:
    """`model` is one of `MODELS`, a hub name or a folder."""
    return made(cache / _SHAPE.name, _write_random) if model == RANDOM else model_folder(REAL.get(model, model))


def _write_random(folder: Path) -> None:
    """As files, since the peers convert those. The tokenizer is SmolLM2's."""
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(_SHAPE)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    lender = model_folder(REAL["135M"])
    for name in TOKENIZER_FILES:
        if (lender / name).exists():
            shutil.copyfile(lender / name, folder / name)
