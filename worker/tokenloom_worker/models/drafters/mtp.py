"""Multi-token prediction: a further layer in the served model's own checkpoint. Of several, the first is used."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.drafter_spec import DrafterSpec
from tokenloom_worker.models.spec import ImageSpec, ModelSpec, TensorNames


class _Layout(NamedTuple):
    count_key: str  # in config.json
    root: str  # of its tensors, with {} for the number of the model's own layers; the rest is relative to this
    layer: str
    embedding_norm: str
    hidden_norm: str
    entry: str
    final_norm: str


_QWEN = _Layout(
    "mtp_num_hidden_layers", "mtp", ".layers.0", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
)
_DEEPSEEK = _Layout("num_nextn_predict_layers", "model.layers.{}", "", "enorm", "hnorm", "eh_proj", "shared_head.norm")
_LAYOUTS = dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), _QWEN)
_LAYOUTS |= dict.fromkeys(("deepseek_v3", "kimi_k2", "glm4_moe", "glm4_moe_lite"), _DEEPSEEK)
_COPIES = ("embed_tokens", "shared_head.head")  # of the model's own tables


def may_have_layer(config: Config) -> bool:
    return config.values["model_type"] in _LAYOUTS


def has_layer(config: Config, served: ModelSpec, stored: Collection[str] | None) -> bool:
    """By the names of the `stored` tensors if they are known, since fine-tunes drop the layer and keep its key."""
    layout = _LAYOUTS[kind := config.values["model_type"]]
    if stored is not None:
        return f"{layout.root.format(served.layers)}.{layout.hidden_norm}.weight" in stored
    text = config.within("text_config") if "text_config" in config else config
    return bool(text.values.get(layout.count_key, kind == "qwen3_next"))  # whose config does not mention its layer


def describe(config: Config, served: ModelSpec, names: TensorNames) -> tuple[ModelSpec, TensorNames]:
    """Modules keep their full names, by which a quantized checkpoint's config may list them."""
    layout = _LAYOUTS[config.values["model_type"]]
    root = layout.root.format(served.layers)
    drafter = DrafterSpec(
        taps=[served.layers],
        tap_width=served.hidden_size,
        tap_norms=(),
        joined_norm=None,
        merge=None,
        embedding_norm=f"{root}.{layout.embedding_norm}",
        hidden_norm=f"{root}.{layout.hidden_norm}",
        entry=f"{root}.{layout.entry}",
        normed_residual=False,
        chains_normed=True,
        draft_vocab_size=served.vocab_size,
        borrowed=("embedding", "head"),
    )
    own = TensorNames(
        prefix="",
        embedding=names.prefix + names.embedding,
        layer=replace(names.layer, path=root + layout.layer),
        final_norm=f"{root}.{layout.final_norm}",
        head=names.head,
        unused=[f"{root}.{module}" for module in _COPIES],
        within={f"{root}.": f"{root}."},
    )
    return replace(served, layers=1, other_layers=None, images=ImageSpec(), drafter=drafter), own
