"""Gives each tensor that peft saved its place in the base. One without a place fails the adapter."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom_worker.adapters.files import CONFIG
from tokenloom_worker.adapters.modules import Modules, Shape
from tokenloom_worker.adapters.stacks import unstack
from tokenloom_worker.adapters.tower import is_beside_the_language_model
from tokenloom_worker.adapters.tuning import Edit, Tuning
from tokenloom_worker.inputs.contracts import Tower
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.layers.latent_attention import LatentAttentionSpec
from tokenloom_worker.models.spec import AttentionSpec

_NAME = re.compile(
    r"(?:base_model\.model\.|base_model\.)?(.+?)\."
    r"(lora_A\.weight|lora_B\.(?:weight|bias)|lora_embedding_[AB]|lora_magnitude_vector(?:\.weight)?"
    r"|(?:base_layer\.|modules_to_save\.|original_module\.)?(?:weight|bias))"
)
_IN_TOWER = re.compile(r"(.+)\.(lora_[AB]\.weight|lora_magnitude_vector(?:\.weight)?)")
_ONLY_FOR_TRAINING = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
_WRAPPERS = re.compile(r"^base_model\.(model\.)?|\.(base_layer|modules_to_save)(?=\.)")
_LISTED = 5
_MATCH_SECONDS = 1


def read_tuning(config: Any, tensors: Mapping[str, Tensor], modules: Modules) -> Tuning:
    """`config` is peft's."""
    rest, spec = {name: each for name, each in tensors.items() if not _ONLY_FOR_TRAINING.search(name)}, modules.spec
    if config.peft_type == "LORA":
        return _read_edits(config, rest, modules)
    if (learned := rest.pop("prompt_embeddings", None)) is None:
        raise StartupError("the tensor prompt_embeddings is missing")
    count = Config({"num_virtual_tokens": config.num_virtual_tokens}, CONFIG).count("num_virtual_tokens")
    tuning = _read_edits(config, rest, modules) if rest else Tuning()
    if config.peft_type == "PREFIX_TUNING":
        return replace(tuning, prefix=as_prefix("prompt_embeddings", learned, count, modules))
    require_shape("prompt_embeddings", learned, count, spec.embedding_size or spec.hidden_size)
    return replace(tuning, prompt=learned)


def as_prefix(name: str, tensor: Tensor, count: int, modules: Modules) -> Tensor:
    layers, attention = modules.spec.layers, modules.spec.attention
    if isinstance(attention, LatentAttentionSpec):
        raise StartupError("a prefix has keys and values for each head, which latent attention does not cache")
    if not all(isinstance(modules.spec.layer(index).mixer, AttentionSpec) for index in range(layers)):
        raise StartupError("a learned prefix needs keys and values in every layer, which this model does not have")
    if any(each != attention for each in modules.spec.other_attentions):
        raise StartupError("a learned prefix needs a base whose layers all have the same heads and their own KV cache")
    require_shape(name, tensor, count, layers * 2 * attention.kv_heads * attention.head_size)
    return tensor.reshape(count, layers, 2, attention.kv_heads, attention.head_size)


def require_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise StartupError(f"the tensor {name} is {list(tensor.shape)}, not {list(shape)}; is it for another base?")


def _read_edits(config: Any, tensors: Mapping[str, Tensor], modules: Modules) -> Tuning:
    grouped: defaultdict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
    strays, in_tower, (tensors, targets) = [], {}, unstack(tensors, modules)
    for name, tensor in tensors.items():
        path = _WRAPPERS.sub("", name)
        if modules.tower and path.startswith(tuple(modules.tower.prefixes)):
            in_tower[path] = tensor
        elif modules.names.within and is_beside_the_language_model(path):
            continue  # of a tower that is not loaded, and so of no answer
        elif (match := _NAME.fullmatch(name)) and (module := modules.find(match[1])):
            grouped[module, match[1]][match[2]] = tensor
        else:
            strays.append(name)
    if strays or not tensors:
        more = f", and {len(strays) - _LISTED} more" if len(strays) > _LISTED else ""
        listed = f"this model has no place for {', '.join(sorted(strays)[:_LISTED])}{more}"
        raise StartupError(listed if strays else "its weight file holds no tensors")

    edits, vocab_size = {}, None
    for (module, path), own in grouped.items():
        shape = modules.shapes[module]
        if module in modules.by_token:
            vocab_size = vocab_size or _count_tokens(own)
            shape = replace(shape, rows=vocab_size or shape.rows)
        edits[module] = _read_edit(config, path, targets.get(path, path), own, shape)
    if modules.names.head.tied:
        _follow_ties(config, edits, dict(grouped.keys()), modules)
    return Tuning(edits, vocab_size, tower=_read_tower(config, in_tower, modules.tower) if modules.tower else {})


def _read_tower(config: Any, tensors: Mapping[str, Tensor], tower: Tower) -> dict[str, Edit]:
    """The tensors are copied, since they outlive the file that they came in."""
    shapes = {key: weight.shape for key, weight in tower.module.named_parameters()}
    edits: dict[str, Edit] = {}
    loras: defaultdict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
    for path, tensor in tensors.items():
        prefix = next(filter(path.startswith, tower.prefixes))
        key = tower.prefixes[prefix] + path.removeprefix(prefix)
        if key in shapes:
            require_shape(path, tensor, *shapes[key])
            edits[key] = Edit(tensor.clone())
        elif (found := _IN_TOWER.fullmatch(key)) and len(shapes.get(f"{found[1]}.weight", ())) > 1:
            flat = tensor.flatten(0 if "magnitude" in found[2] else 1) if tensor.ndim > 2 else tensor  # a convolution's
            loras[f"{found[1]}.weight", path.removesuffix(f".{found[2]}")][found[2]] = flat.clone()
        else:
            raise StartupError(f"the vision tower has no place for {path}; merge this adapter into its base with peft")
    for (key, path), own in loras.items():
        edit = _read_edit(config, path, path, own, Shape("matrix", shapes[key][0], shapes[key][1:].numel(), False))
        # Training on text alone leaves these zero, and then the adapter can share its base's features.
        if edit.magnitude is not None or (edit.left is not None and edit.left.any()):
            edits[key] = replace(edit, weight=edits.get(key, edit).weight)
    return edits


def _count_tokens(own: Mapping[str, Tensor]) -> int | None:
    axes = {"weight": 0, "base_layer.weight": 0, "lora_B.weight": 0, "lora_embedding_A": 1}
    return next((own[kind].shape[axis] for kind, axis in axes.items() if kind in own and own[kind].ndim == 2), None)


def _read_edit(config: Any, path: str, target: str, own: dict[str, Tensor], shape: Shape) -> Edit:
    """`target` is the name that the config's patterns are matched with."""

    def take(*kinds: str, size: tuple[int, ...], needed: bool = False) -> Tensor | None:
        """The first kind that is there. The others are copies of it, or of what it replaces."""
        found = [(kind, own.pop(kind)) for kind in kinds if kind in own]
        if needed and not found:
            raise StartupError(f"the tensor {path}.{kinds[0]} is missing")
        for kind, tensor in found:
            require_shape(f"{path}.{kind}", tensor, *size)
        return found[0][1] if found else None

    rows, depth, table = shape.rows, shape.depth, shape.kind == "table"
    wrapped = ("modules_to_save.", "", "base_layer.", "original_module.")
    size = (rows,) if shape.kind == "norm" else (depth, rows) if shape.transposed else (rows, depth)
    weight = take(*(f"{each}weight" for each in wrapped), size=size)
    bias = take(*(f"{each}bias" for each in wrapped), size=(rows,)) if shape.bias else None
    edit = Edit(weight.T if weight is not None and shape.transposed else weight, bias)
    if own and config.peft_type == "LORA" and shape.kind != "norm" and any("lora_" in kind for kind in own):
        rank, scale = _scaling(config, target)
        if table:
            down = take("lora_embedding_A", size=(rank, rows), needed=True)
            up = take("lora_embedding_B", size=(depth, rank), needed=True)
            assert down is not None and up is not None  # noqa: PT018
            edit = replace(edit, left=down.T, right=up.T, scale=scale)
        else:
            right = take("lora_A.weight", size=(rank, depth), needed=True)
            left, extra = take("lora_B.weight", size=(rows, rank), needed=True), take("lora_B.bias", size=(rows,))
            edit = replace(edit, left=left, right=right, scale=scale, extra_bias=extra)
        if config.use_dora:
            kinds = ("lora_magnitude_vector", "lora_magnitude_vector.weight")
            edit = replace(edit, magnitude=take(*kinds, size=(depth if table else rows,), needed=True))
    if own:
        raise StartupError(f"neither this model nor {CONFIG} has a place for {path}.{min(own)}")
    return edit


def _scaling(config: Any, path: str) -> tuple[int, float]:
    def overridden(name: str, default: object) -> Config:
        return Config({name: _matching_value(name, getattr(config, name) or {}, path, default)}, CONFIG)

    usual = Config({"r": config.r, "lora_alpha": config.lora_alpha, "use_rslora": config.use_rslora}, CONFIG)
    rank = overridden("rank_pattern", usual.count("r")).count("rank_pattern")
    alpha = overridden("alpha_pattern", usual.number("lora_alpha")).number("alpha_pattern")
    return rank, alpha / (rank**0.5 if usual.flag("use_rslora", False) else rank)


def _matching_value(name: str, patterns: Any, path: str, default: object) -> object:
    """That of the first pattern that matches whole parts at the path's end, as in peft.

    peft matches with `re`, which has no time limit and holds the GIL, so that a pattern could stop every stream.
    """
    import regex

    try:
        values = {f"_{index}": value for index, value in enumerate(patterns.values())}
        either = "|".join(rf"(?P<{group}>(.*\.)?({key})$)" for group, key in zip(values, patterns, strict=True))
        match = regex.match(either, path, timeout=_MATCH_SECONDS) if patterns else None
        return values[match.lastgroup] if match else default
    except TimeoutError:
        raise StartupError(f"{name} in {CONFIG} takes over {_MATCH_SECONDS} s to match {path}; simplify it") from None
    except (regex.error, AttributeError, LookupError, ValueError) as error:
        raise StartupError(f"{name} in {CONFIG} must map regular expressions to numbers ({error})") from None


def _follow_ties(config: Any, edits: dict[str, Edit], paths: Mapping[str, str], modules: Modules) -> None:
    """In peft the two stay one tensor, unless modules_to_save has made a copy of one."""
    copied = tuple(map(str, config.modules_to_save or ()))
    for saved, other in (modules.by_token, modules.by_token[::-1]):
        weight, edit = edits.get(saved, Edit()).weight, edits.get(other, Edit())
        if weight is not None and edit.weight is None and not paths[saved].endswith(copied):
            edits[other] = replace(edit, weight=weight)
