"""Adapters saved by peft with weights that matter, and peft as their oracle."""

import copy
import json
import warnings
from dataclasses import dataclass, replace
from types import SimpleNamespace

import peft
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from tests.support.checkpoints import load_oracle

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def lora(targets=ATTENTION, **options):
    return peft.LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": targets, "lora_alpha": 16} | options)


def prompt_tuning(tokens, **options):
    return peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=tokens, **options)


def prefix_tuning(tokens, **options):
    return peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=tokens, **options)


def disturbed(model, config, seed=0, spread=0.05):
    """A fresh LoRA changes nothing, so all that peft would train is moved."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        tuned = peft.get_peft_model(model, copy.deepcopy(config)).eval()
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * spread
    return tuned


def save_adapter(folder, base, config, seed=0, tokens=None, spread=0.05, load=load_oracle, **saving):
    """Returns the oracle: the base with the saved files loaded onto it. `tokens` resizes both first."""

    def resized():
        model = load(base)
        if tokens:
            model.resize_token_embeddings(tokens, mean_resizing=False)
        return model

    with warnings.catch_warnings(action="ignore"):
        disturbed(resized(), config, seed, spread).save_pretrained(folder, **saving)
        return without_virtual(peft.PeftModel.from_pretrained(resized(), folder).eval())


def without_virtual(model):
    return lambda ids: SimpleNamespace(
        logits=model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[:, -ids.shape[1] :]
    )


def save_by_names(folder, merged, base, config):
    """For families that transformers lacks: peft adapts bare modules with the checkpoint's names, and merges them."""
    tensors, model = load_file(base / "model.safetensors"), nn.Module()
    settings = json.loads((base / "config.json").read_text())
    for name, weight in tensors.items():
        path = name.removesuffix(".weight").split(".")
        if weight.ndim == 2 and any(part.isdecimal() for part in path):
            parent = model
            for part in path[:-1]:
                parent = getattr(parent, part, None) or parent.add_module(part, nn.Module()) or getattr(parent, part)
            conv = settings["model_type"] == "gpt2"
            parent.add_module(path[-1], Conv1D(*weight.shape[::-1]) if conv else nn.Linear(*weight.shape[::-1], False))
            getattr(parent, path[-1]).weight.data = weight.clone()
    targets = [name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)]
    tuned = disturbed(model, replace(config, target_modules=targets, task_type=None))
    tuned.save_pretrained(folder)
    changed = {name: each for name, each in tuned.merge_and_unload().state_dict().items() if name.endswith("weight")}
    merged.mkdir()
    (merged / "config.json").write_text(json.dumps(settings))
    save_file({name: each.contiguous() for name, each in (tensors | changed).items()}, merged / "model.safetensors")


def using(engine, name, request):
    return replace(request, adapter=engine.adapters.describe(name).version) if name else request


@dataclass
class With:
    """An engine whose every request has one adapter."""

    engine: object
    name: str

    def add(self, key, request):
        self.engine.add(key, using(self.engine, self.name, request))

    def step(self):
        return self.engine.step()
