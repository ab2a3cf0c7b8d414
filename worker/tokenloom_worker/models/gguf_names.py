"""Finds each of a model's parameters among the tensors of a GGUF file, and undoes what the converter did to it.

GGUF names a tensor by its job, as the layer kinds do, so one table serves all families. The result has the names and
the layout of the family's own checkpoints, which adapters are made for.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom_worker.models.blueprint import Blueprint
from tokenloom_worker.models.layers.delta_net import DeltaNetSpec
from tokenloom_worker.models.layers.latent_attention import LatentAttentionSpec
from tokenloom_worker.models.parameters import NormSource, Parameter, TensorSource
from tokenloom_worker.models.shard import shard_of
from tokenloom_worker.models.spec import AttentionSpec, ModelSpec, Projection, TensorNames
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.weights.gguf.source import GgufSource
from tokenloom_worker.weights.gguf.tensors import Run, View
from tokenloom_worker.weights.linear import LinearSource

# For each parameter, the ways in which files have it, divided by `|`. One may be a stack of several tensors.
_OUTER = {
    "embedding": "token_embd",
    "embedding_norm": "token_embd_norm",
    "learned_positions": "position_embd",
    "layer_input_table": "per_layer_token_embd",
    "layer_input_projection": "per_layer_model_proj",
    "layer_input_norm": "per_layer_proj_norm",
    "final_norm": "output_norm | token_embd_norm",
    "head": "output | token_embd",
}
_IN_LAYERS = {
    "attention_norm": "attn_norm_2 | attn_norm",
    "attention_post_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm | post_attention_norm | attn_norm",
    "mlp_post_norm": "post_ffw_norm",
    "qkv": "attn_q attn_k attn_v | attn_qkv | attn_q attn_k | attn_q",
    "attention_out": "attn_output",
    "head_norm": "attn_q_norm attn_k_norm | attn_q_norm",
    "sinks": "attn_sinks.weight",
    "query": "attn_q_b | attn_q",
    "query_down": "attn_q_a",
    "query_norm": "attn_q_a_norm",
    "latent_down": "attn_kv_a_mqa",
    "latent_norm": "attn_kv_a_norm",
    "key_up": "attn_kv_b",
    "mlp_in": "ffn_gate ffn_up | ffn_up",
    "mlp_out": "ffn_down",
    "router": "ffn_gate_inp",
    "router_bias": "exp_probs_b.bias",
    "router_gain": "ffn_gate_inp.scale",
    "expert_in": "ffn_gate_exps ffn_up_exps | ffn_gate_up_exps",
    "expert_out": "ffn_down_exps",
    "expert_scales": "ffn_down_exps.scale",
    "shared_in": "ffn_gate_shexp ffn_up_shexp",
    "shared_out": "ffn_down_shexp",
    "shared_gate": "ffn_gate_inp_shexp",
    "dense_norm": "ffn_norm",
    "dense_post_norm": "post_ffw_norm_1",
    "experts_norm": "pre_ffw_norm_2",
    "experts_post_norm": "post_ffw_norm_2",
    "delta_in": "attn_qkv attn_gate | attn_qkv_gate | ssm_in",
    "delta_controls": "ssm_beta ssm_alpha | ssm_beta_alpha | ssm_ba",
    "delta_norm": "ssm_norm",
    "delta_out": "ssm_out",
    "mamba_in": "ssm_in",
    "mamba_norm": "ssm_norm",
    "mamba_out": "ssm_out",
    "log_rates": "ssm_a",
    "step_bias": "ssm_dt.bias",
    "skip": "ssm_d",
    "taps": "ssm_conv1d.weight | shortconv.conv.weight",
    "taps_bias": "ssm_conv1d.bias | shortconv.conv.bias",
    "convolution_in": "shortconv.in_proj",
    "convolution_out": "shortconv.out_proj",
    "layer_input_gate": "inp_gate",
    "layer_input_out": "proj",
    "layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
}
_PARTS = {"qkv": 3, "mlp_in": 2, "expert_in": 2, "shared_in": 2, "delta_in": 2}  # that one module may hold
_IN_THE_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_LISTED_PROBLEMS = 10


@dataclass(frozen=True)
class _Place:
    """What a parameter's name says."""

    job: str
    layer: int | None = None
    expert: int | None = None

    @staticmethod
    def of(name: str) -> "_Place":
        if not name[0].isdigit():
            return _Place(name)
        layer, job, *number = name.split(".")
        return _Place(job, int(layer), int(number[0]) if job.startswith("expert_") and number else None)

    def choices(self, suffix: str) -> list[list[str]]:
        table, prefix = (_OUTER, "") if self.layer is None else (_IN_LAYERS, f"blk.{self.layer}.")
        return [[prefix + name + suffix for name in way.split()] for way in table.get(self.job, self.job).split("|")]


class GgufNames:
    """`views` has every tensor of the family's. A file that has more or fewer is refused."""

    def __init__(self, source: GgufSource, spec: ModelSpec, names: TensorNames) -> None:
        self.views: dict[str, View] = {}
        self._spec, self._names, self._architecture = spec, names, source.architecture
        self._tensors, self._used = source.tensors, set(_IN_THE_CONFIG)
        self._problems: dict[str, None] = {}
        self._mixed: set[str] = set()
        blueprint = Blueprint(spec, names, shard_of(spec, Split()), stores_head=not names.head.tied)
        for name, parameter in blueprint.parameters().items():
            self._add_parameter(_Place.of(name), parameter)
        unused = (name for name in self._tensors if name not in self._used and not self._is_spare(name))
        if problems := [*self._problems, *(f"{name[:80]} has no place" for name in unused)]:
            more = f"; and {len(problems) - _LISTED_PROBLEMS} more" if len(problems) > _LISTED_PROBLEMS else ""
            raise StartupError(
                f"the tensors of {source.name} are not those of the {source.metadata.get('general.architecture')} "
                f"model that it describes: {'; '.join(problems[:_LISTED_PROBLEMS])}{more}"
            )

    def with_one_type_a_module(self) -> TensorNames:
        """Takes a fused module apart where the file has its parts in different types, which can then all be kept."""
        layer = self._names.layer
        for job in self._mixed & _PARTS.keys():
            whole = layer.matrices.get(job) or getattr(layer, job)
            apart = Projection([f"{whole.modules[0]}_{index}" for index in range(_PARTS[job])], whole.bias)
            if job == "qkv":
                layer = replace(layer, qkv=apart, qkv_layout="stacked")
            elif job == "mlp_in":
                layer = replace(layer, mlp_in=apart)
            else:
                layer = replace(layer, matrices={**layer.matrices, job: apart})
        return replace(self._names, layer=layer)

    def _add_parameter(self, place: _Place, parameter: Parameter) -> None:
        if isinstance(parameter, LinearSource):
            self._add_matrix(place, parameter)
        elif isinstance(parameter, TensorSource):
            # The file has the rates themselves, negated.
            restore = (lambda values: (-values).log()) if place.job == "log_rates" else None
            self._add_vectors(place, "", {parameter.name: parameter.shape}, restore)
        else:
            self._add_norm(place, parameter)

    def _add_norm(self, place: _Place, norm: NormSource) -> None:
        for suffix in [".weight"] * norm.gain + [".bias"] * norm.bias:
            shapes = {module + suffix: (size,) for module, size, _ in norm.runs()}
            offset = norm.offset if suffix == ".weight" else 0.0  # the file has the gain itself
            self._add_vectors(place, suffix, shapes, partial(Tensor.sub, other=offset))

    def _add_matrix(self, place: _Place, source: LinearSource) -> None:
        widths, depth = {f"{module}.weight": width for module, width in source.modules.items()}, source.depth
        if not widths.keys().isdisjoint(self.views):  # another parameter has other rows of it
            return
        runs = self._latent_runs(place) or self._find(place, ".weight", sum(widths.values()), depth, shaped=True)
        for name, rows in self._divide(place, runs, widths).items():
            shape = (depth, len(rows)) if source.transposed else (len(rows), depth)
            view = self.views[name] = View(shape, runs, rows, True, source.transposed, self._input_order(place))
            if len(widths) == 1 and len(view.types) > 1:
                self._mixed.add(place.job)
        if source.bias:
            self._add_vectors(place, ".bias", {f"{module}.bias": (rows,) for module, rows in source.modules.items()})

    def _add_vectors(
        self,
        place: _Place,
        suffix: str,
        shapes: Mapping[str, tuple[int, ...]],
        restore: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """They are matched by their size, since the converter adds and drops dimensions."""
        if not shapes.keys().isdisjoint(self.views):
            return
        widths, depth = {name: shape[0] for name, shape in shapes.items()}, math.prod(next(iter(shapes.values()))[1:])
        runs = self._find(place, suffix, sum(widths.values()), depth, shaped=False)
        for name, rows in self._divide(place, runs, widths).items():
            self.views[name] = View(shapes[name], runs, rows, restore=restore)

    def _find(self, place: _Place, suffix: str, rows: int, depth: int, shaped: bool) -> list[Run]:
        """The first choice that has these rows. If there is none, it notes the problem and gives nothing."""
        choices, count = place.choices(suffix), 1 if place.expert is None else self._expert_count(place)
        reusable = place.expert is not None or place.job == "head"
        present = [each for each in choices if all(map(self._tensors.__contains__, each))]
        present = [each for each in present if reusable or self._used.isdisjoint(each)]
        for names in present:
            tensors = [self._tensors[name] for name in names]
            sizes = [tensor.count // count for tensor in tensors]
            fits = all(depth % each.block[0] == 0 and each.count % (count * depth) == 0 for each in tensors)
            if (
                fits
                and sum(sizes) == rows * depth
                and not (shaped and any(each.shape[-1] != depth for each in tensors))
            ):
                self._used.update(names)
                first = place.expert or 0
                return [
                    Run(each, first * size, size // depth, depth) for each, size in zip(tensors, sizes, strict=True)
                ]
        nearest = max(choices, key=lambda names: sum(map(self._tensors.__contains__, names)))
        if nearest in present:
            found = " and ".join(f"{name} is {list(self._tensors[name].shape)}" for name in nearest)
            problem = f"{found}, not {[count] * (count > 1) + [rows] + [depth] * (depth > 1)}"
        else:
            problem = f"{next((name for name in nearest if name not in self._tensors), nearest[0])} is missing"
        self._used.update(nearest)
        self._problems[problem] = None
        return []

    def _expert_count(self, place: _Place) -> int:
        block = self._spec.layer(place.layer or 0).feed_forward
        count: int = getattr(block, "experts", block).count  # type: ignore[union-attr]
        return count

    def _latent_runs(self, place: _Place) -> list[Run]:
        """Later files have each head's matrix for keys transposed, and that for values in another tensor."""
        spec = self._spec.layer(place.layer or 0).mixer
        keys, values = (self._tensors.get(f"blk.{place.layer}.attn_{each}_b.weight") for each in "kv")
        if place.job != "key_up" or not isinstance(spec, LatentAttentionSpec) or not keys or not values:
            return []
        latent, key, value = spec.latent, spec.key_size, spec.value_size
        if (keys.shape, values.shape) != ((spec.heads, latent, key), (spec.heads, value, latent)):
            return []
        self._used |= {keys.name, values.name, f"blk.{place.layer}.attn_kv_b.weight"}
        return [
            Run(tensor, head * rows * latent, rows, latent, transposed=tensor is keys)
            for head in range(spec.heads)
            for tensor, rows in ((keys, key), (values, value))
        ]

    def _divide(self, place: _Place, runs: Sequence[Run], widths: Mapping[str, int]) -> dict[str, range | np.ndarray]:
        """The rows of the runs that each of the family's tensors has."""
        if not runs:
            return {}
        total, starts = sum(widths.values()), itertools.accumulate(widths.values(), initial=0)
        mixer, rows = self._spec.layer(place.layer or 0).mixer, None
        if isinstance(mixer, AttentionSpec) and place.job == "qkv":
            rows = _qkv_rows(mixer, total, self._architecture.paired, self._names.layer.qkv_layout == "grouped")
        elif isinstance(mixer, DeltaNetSpec) and self._architecture.tiled:
            rows = _tiled_rows(mixer, place.job)
        elif isinstance(mixer, DeltaNetSpec) and place.job == "delta_in" and len(runs) > len(widths):
            sizes = [mixer.key_heads * mixer.key_size] * 2 + [mixer.heads * mixer.value_size] * 2
            rows = _grouped(np.arange(total), sizes, mixer.key_heads)
        stack = range(total) if rows is None else rows
        return {
            name: stack[start : start + width] for (name, width), start in zip(widths.items(), starts, strict=False)
        }

    def _input_order(self, place: _Place) -> tuple[int, ...]:
        mixer = self._spec.layer(place.layer or 0).mixer
        if place.job == "delta_out" and isinstance(mixer, DeltaNetSpec) and self._architecture.tiled:
            return tuple(_tiled_heads(mixer).tolist()) if 1 < mixer.key_heads < mixer.heads else ()
        return ()

    def _is_spare(self, name: str) -> bool:
        """Layers that draft a further token, scales for an 8-bit cache, and keys of a layer that shares another's."""
        _, index, module, kind = (*name.split(".", 3), "", "", "")[:4]
        if not name.startswith("blk.") or not index.isdecimal() or len(index) > 9:
            return False
        if int(index) >= self._spec.layers:
            return any(each.startswith(f"blk.{index}.nextn.") for each in self._tensors)
        mixer = self._spec.layer(int(index)).mixer
        shares = isinstance(mixer, AttentionSpec) and mixer.kv_from is not None
        return kind in ("k_scale", "v_scale") or (shares and module in ("attn_k", "attn_v", "attn_k_norm"))


def _qkv_rows(spec: AttentionSpec, total: int, paired: bool, grouped: bool) -> np.ndarray:
    """Files have all queries, then all keys, then all values."""
    rows, sizes = np.arange(total), [spec.heads * spec.head_size] + [spec.kv_heads * spec.head_size] * 2
    if paired:
        turning = rows[: sizes[0] + sizes[1]]
        turning[:] = turning.reshape(-1, spec.head_size // 2, 2).swapaxes(1, 2).flatten()
    return _grouped(rows, sizes, spec.kv_heads) if grouped else rows


def _grouped(rows: np.ndarray, sizes: Sequence[int], groups: int) -> np.ndarray:
    """From parts that lie one after the other to groups that have their share of each."""
    return np.concatenate([part.reshape(groups, -1) for part in np.split(rows, np.cumsum(sizes[:-1]))], 1).flatten()


def _tiled_heads(spec: DeltaNetSpec) -> np.ndarray:
    """Where the file has each value head."""
    return np.arange(spec.heads).reshape(-1, spec.key_heads).T.flatten()


def _tiled_rows(spec: DeltaNetSpec, job: str) -> np.ndarray | None:
    heads, keys = _tiled_heads(spec), np.arange(2 * spec.key_heads * spec.key_size)
    values = np.arange(spec.heads * spec.value_size).reshape(spec.heads, -1)[heads].flatten()
    parts = {"delta_in": [keys, values, values], "taps": [keys, values], "delta_controls": [heads, heads]}
    if (own := (parts | {"log_rates": [heads], "step_bias": [heads]}).get(job)) is None:
        return None
    starts = itertools.accumulate(map(len, own), initial=0)
    return np.concatenate([part + start for part, start in zip(own, starts, strict=False)])
