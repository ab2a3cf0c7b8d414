"""From an adapter's folder to its `Tuning`: what peft saves, and ChatGLM's P-tuning v2."""

import hashlib
import importlib.util
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.errors import StartupError
from tokenloom_worker.adapters.files import (
    CONFIG,
    MODEL_WEIGHTS,
    PEFT_WEIGHTS,
    PREFIX_ENCODER,
    TEXT,
    AdapterFolder,
    State,
)
from tokenloom_worker.adapters.modules import Modules
from tokenloom_worker.adapters.peft_tensors import as_prefix, read_tuning, require_shape
from tokenloom_worker.adapters.tensor_files import parse_tensors, pick_tensors
from tokenloom_worker.adapters.tuning import Tuning
from tokenloom_worker.models.config import Config
from tokenloom_worker.weights.files import find_weight_files
from tokenloom_worker.weights.source import read_json

_READ_WHOLE = 256 << 20  # a larger P-tuning file holds a model or a projection too, so its tensors are picked out


def import_peft() -> None:
    """That takes seconds, which a worker must not spend while it serves."""
    if not importlib.util.find_spec("peft"):
        raise StartupError("adapters need peft; install tokenloom with its [worker] extra")
    importlib.import_module("tokenloom_worker.adapters.peft_config")


def weight_bytes(state: State) -> int:
    """Of the file that `read_adapter` reads whole."""
    file = _weight_file(state)
    return state[file][0] if file else 0


def read_adapter(folder: AdapterFolder, state: State, modules: Modules) -> tuple[Tuning, str]:
    """Also gives the digest of its content."""
    file, text = _weight_file(state), state.keys() & TEXT
    if CONFIG in state:
        from tokenloom_worker.adapters.peft_config import read_config

        config = read_config(Config(read_json(folder.source, CONFIG) or {}, CONFIG))
        if not file:
            raise StartupError(f"it has no weights: neither {' nor '.join(PEFT_WEIGHTS)}")
        content = folder.read(file)
        digest = folder.digest([CONFIG, *text], {file: content})
        tuning = read_tuning(config, _sound(parse_tensors(file, content)), modules)
        tuning = replace(tuning, trained_on=str(config.base_model_name_or_path or ""))
    elif "pre_seq_len" in (settings := Config(read_json(folder.source, "config.json") or {})):
        prefix = _read_prefix(folder, file, settings, modules)
        tuning = Tuning(prefix=prefix, prefix_has_positions=False)
        digest = hashlib.sha256(folder.digest(text).encode() + prefix.numpy().tobytes()).hexdigest()[:32]
    else:
        raise StartupError(f"it has no {CONFIG}")
    if folder.state() != state:
        raise StartupError("its files changed while they were read; try again when they are whole")
    return tuning, digest


def _weight_file(state: State) -> str | None:
    if CONFIG in state:
        return next((file for file in PEFT_WEIGHTS if file in state), None)
    return next((file for file in MODEL_WEIGHTS if file in state and state[file][0] <= _READ_WHOLE), None)


def _sound(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    for name, tensor in tensors.items():
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
            raise StartupError(f"the tensor {name} is not floats")
        if not tensor.sum(dtype=torch.float32).isfinite():
            raise StartupError(f"the tensor {name} holds NaN or infinity")
    return tensors


def _read_prefix(folder: AdapterFolder, file: str | None, settings: Config, modules: Modules) -> Tensor:
    if file:
        stored = parse_tensors(file, folder.read(file))
    else:
        picked = (pick_tensors(each.path, PREFIX_ENCODER) for each in find_weight_files(folder.source, None))
        stored = {name: tensor for tensors in picked for name, tensor in tensors.items()}
    own = _sound({name: tensor for name, tensor in stored.items() if name.startswith(PREFIX_ENCODER)})

    def tensor(name: str, dimensions: int) -> Tensor:
        if (found := own.get(PREFIX_ENCODER + name)) is None or found.ndim != dimensions:
            raise StartupError(f"the tensor {PREFIX_ENCODER}{name} is missing, or has not {dimensions} dimensions")
        return found

    def project(x: Tensor, module: str) -> Tensor:
        weight, bias = tensor(f"{module}.weight", 2), tensor(f"{module}.bias", 1)
        require_shape(f"{PREFIX_ENCODER}{module}.weight", weight, len(bias), x.shape[1])
        # In float64, so that the digest does not depend on the order of the sums.
        return torch.cat([functional.linear(x, rows.double()) for rows in weight.split(256)], 1) + bias

    x, projects = tensor("embedding.weight", 2).double(), settings.flag("prefix_projection", False)
    if projects:
        x = project(project(x, "trans.0").tanh(), "trans.2")
    if len(own) != (5 if projects else 1):
        raise StartupError(f"{PREFIX_ENCODER[:-1]} has {len(own)} tensors, which does not fit prefix_projection")
    return as_prefix(f"{PREFIX_ENCODER}embedding.weight", x.float(), settings.count("pre_seq_len"), modules)
