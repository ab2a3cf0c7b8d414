"""Finds out whether a model embeds or reranks, and how. sentence-transformers' files decide, and else its defaults."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from tokenloom.errors import StartupError
from tokenloom.protocol.pooling import PoolingRules, Task
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.pooling_spec import Dense, LayerNorm, Normalize, PoolingSpec, Stage, TokenLogits
from tokenloom_worker.models.spec import AttentionSpec, ImageSpec, ModelSpec, TensorNames
from tokenloom_worker.models.views import subset
from tokenloom_worker.ops.interface import Activation
from tokenloom_worker.ops.pooling import PoolingMode
from tokenloom_worker.weights.containers.weight_file import WeightFile
from tokenloom_worker.weights.files import find_weight_files
from tokenloom_worker.weights.hub import NotCachedError
from tokenloom_worker.weights.source import Source, Subfolder, parse_json, read_json, read_text

log = logging.getLogger(__name__)

_SETTINGS = "config_sentence_transformers.json"
_TRANSFORMER_SETTINGS = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "camembert", "xlm-roberta")]
_TASKS = {"SentenceTransformer": Task.EMBED, "CrossEncoder": Task.RERANK}
_OLDER_MODES: dict[str, PoolingMode] = {  # in the order in which their results are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Activation | Literal["tanh"]] = {
    "Identity": "none",
    "Tanh": "tanh",
    "GELU": "gelu",
    "ReLU": "relu",
    "SiLU": "silu",
}
_POOLED = ("sentence_embedding", "scores")  # what a module may read and write
# What rerankers were trained on, by `model_type`, for repositories that leave it to the caller.
_PAIR_TEMPLATES = {
    "qwen3": (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: '
        "{{ messages[0].content if messages[0].role == 'system' else "
        "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
        "<Query>: {{ (messages | selectattr('role', 'eq', 'query') | first).content }}\n"
        "<Document>: {{ (messages | selectattr('role', 'eq', 'document') | first).content }}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
    )
}


@dataclass(frozen=True)
class _Module:
    kind: str  # the last part of its class's name, since classes have moved between releases
    folder: str

    def config(self, source: Source) -> Config:
        file = f"{self.folder}/config.json"
        if not self.folder or (values := read_json(source, file)) is None:
            raise StartupError(f"modules.json of {source.name} names a {self.kind} module, but {file} is missing")
        return Config(values, file)


@dataclass(frozen=True)
class PoolingFiles:
    """What a model's files say beside its config.json."""

    task: Task
    modules: Sequence[_Module] | None  # those after the transformer; None if no file lists them for this task
    settings: Config
    transformer: Config

    @property
    def takes_messages(self) -> bool:
        """Whether texts go through the chat template, if there is one."""
        return self.modules is None or "message" in self.transformer.section("modality_config")

    def longest_text(self, source: Source, positions: int) -> int:
        tokenizer = (read_json(source, "tokenizer_config.json") or {}).get("model_max_length")
        usual = int(min(tokenizer, positions)) if isinstance(tokenizer, int | float) and tokenizer >= 1 else positions
        return min(self.transformer.count("max_seq_length", usual), positions)

    def weight_files(self, source: Source) -> list[WeightFile]:
        """Of the modules after the transformer. Each tensor has its folder's name before its own."""
        folders = [each.folder for each in self.modules or () if each.kind in ("Dense", "LayerNorm")]
        stored = {each: find_weight_files(Subfolder(f"{source.name}/{each}", source, each), None) for each in folders}
        return [file for folder, files in stored.items() for file in subset(files, {"": f"{folder}."})]

    def rules(self, dimensions: int, chat_template: str, model_type: str) -> PoolingRules:
        prompts = {name: text or "" for name, text in self.settings.section("prompts").items()}
        if not all(isinstance(text, str) for text in prompts.values()):
            raise self.settings.error("prompts", "an object of texts")
        default = self.settings.values.get("default_prompt_name", "")
        if default != "" and default not in list(prompts):
            raise self.settings.error("default_prompt_name", "the name of one of its prompts")
        template = chat_template if self.takes_messages else ""
        if self.modules is not None and self.takes_messages and not template:
            raise StartupError("this model lays its texts out with a chat template, but has none; give --chat-template")
        if template and self.task is Task.RERANK and self.modules is None and not _knows_pairs(template):
            if model_type not in _PAIR_TEMPLATES:
                raise StartupError(
                    "a reranker's chat template must lay out messages with the roles query and document, and this "
                    "one does not; give one that does as --chat-template"
                )
            template = _PAIR_TEMPLATES[model_type]
        variables = self.transformer.within("processing_kwargs").section("chat_template")
        return PoolingRules(
            task=self.task,
            dimensions=dimensions,
            prompts=prompts,
            default_prompt_name=default,
            lowercase=self.transformer.flag("do_lower_case", False),
            template=template,
            template_kwargs=json.dumps(variables, sort_keys=True) if variables else "",
        )


def find_pooling(source: Source, config: Config, asked: str, is_encoder: bool) -> PoolingFiles | None:
    """None for a model that generates. `asked` is --task."""
    if asked == Task.GENERATE:
        return None
    try:
        modules = _read_modules(source)
    except NotCachedError:  # a language model's cached copy need not know whether there is such a file
        if is_encoder or asked != "auto":
            raise
        modules = None
    nothing = Config({})
    if modules is None:
        found = Task.RERANK if _classifies(config) else Task.EMBED if is_encoder else None
        task = found if asked == "auto" else Task(asked)
        return PoolingFiles(task, None, nothing, nothing) if task else None
    settings = Config(read_json(source, _SETTINGS) or {}, _SETTINGS)
    if (task := _TASKS.get(str(settings.values.get("model_type", "SentenceTransformer")))) is None:
        raise settings.error("model_type", " or ".join(_TASKS))
    if asked not in ("auto", task):
        return PoolingFiles(Task(asked), None, nothing, nothing)
    return PoolingFiles(task, modules, settings, _transformer_settings(source))


def with_pooling(
    files: PoolingFiles, source: Source, config: Config, spec: ModelSpec, names: TensorNames
) -> tuple[ModelSpec, TensorNames]:
    """The family's model, with this head in place of the language model's."""
    _require_plain_attention(config, spec, names)
    if files.modules:
        pooling = _read_head(source, files.modules, spec)
    elif files.task is Task.EMBED:
        pooling = PoolingSpec(("mean",) if spec.attention.bidirectional else ("lasttoken",))
        log.warning("%s has no modules.json that says how to embed; pooling by %s", source.name, pooling.modes[0])
    else:
        pooling = _default_scorer(source, config, spec, names)
    scores_tokens = any(isinstance(stage, TokenLogits) for stage in pooling.stages)
    if files.task is Task.RERANK:
        if not scores_tokens and (width := pooling.widths(spec.hidden_size)[-1]) != 1:
            raise StartupError(f"the modules of {source.name} give {width} scores for a pair, and a reranker needs 1")
        pooling = replace(pooling, sigmoid=_ends_in_sigmoid(files.settings, config))
    own = {stage.module for stage in pooling.stages if isinstance(stage, Dense | LayerNorm)}
    others = (*(names.classifier.stages if names.classifier else ()), Dense("score", 1))
    unused = {*names.unused, *(stage.module for stage in others if isinstance(stage, Dense | LayerNorm))}
    unused |= set() if scores_tokens else {names.head.module}
    return replace(spec, pooling=pooling, images=ImageSpec()), replace(names, unused=sorted(unused - own))


def _knows_pairs(template: str) -> bool:
    return all(re.search(f"['\"]{role}['\"]", template) for role in ("query", "document"))


def _classifies(config: Config) -> bool:
    listed = config.values.get("architectures")
    return isinstance(listed, list) and any(str(name).endswith("ForSequenceClassification") for name in listed)


def _read_modules(source: Source) -> list[_Module] | None:
    if (text := read_text(source, "modules.json")) is None:
        return None
    name = f"modules.json of {source.name}"
    listed = parse_json(f'{{"modules": {text}}}', name)["modules"]
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise StartupError(f"{name} must hold a list of objects")
    modules = [_Module(str(entry.get("type")).rpartition(".")[2], str(entry.get("path", ""))) for entry in listed]
    if not modules or modules[0] != _Module("Transformer", ""):
        raise StartupError(f"{name} must begin with a Transformer module whose files are beside it")
    if odd := [each.folder for each in modules if not re.fullmatch(r"(\w[\w.-]*)?", each.folder)]:
        raise StartupError(f"{name} has the path {odd[0]!r}; it must be the name of a folder beside it")
    return [module for module in modules[1:] if module.kind != "Dropout"]


def _transformer_settings(source: Source) -> Config:
    file = next(filter(source.find, _TRANSFORMER_SETTINGS), _TRANSFORMER_SETTINGS[0])
    settings = Config(read_json(source, file) or {}, file)
    unread = {key: settings.values[key] for key in ("config_args", "config_kwargs") if settings.section(key)}
    unread |= {key: value for key, value in settings.section("processing_kwargs").items() if key != "chat_template"}
    if unread := {key: value for key, value in unread.items() if value}:
        raise settings.unread(unread)
    return settings


def _read_head(source: Source, modules: Sequence[_Module], spec: ModelSpec) -> PoolingSpec:
    first, *others = modules
    if first.kind == "LogitScore" and not others:
        config = first.config(source)
        keys = [key for key in ("true_token_id", "false_token_id") if key in config or key == "true_token_id"]
        if odd := [key for key in keys if config.token(key, -1) >= spec.vocab_size]:
            raise config.error(odd[0], f"below the vocabulary's size, {spec.vocab_size}")
        return PoolingSpec(("lasttoken",), (TokenLogits(tuple(config.values[key] for key in keys)),))
    if first.kind != "Pooling":
        raise _unknown_module(source, first)
    config = first.config(source)
    older = [mode for key, mode in _OLDER_MODES.items() if config.flag(key, False)]
    given = config.values.get("pooling_mode", older or "mean")
    modes: Any = given if isinstance(given, list) else [given]
    if not modes or any(mode not in get_args(PoolingMode) for mode in modes):
        raise config.error("pooling_mode", f"one or more of {', '.join(get_args(PoolingMode))}")
    stages = tuple(_read_stage(source, module) for module in others)
    return PoolingSpec(tuple(modes), stages, config.flag("include_prompt", True))


def _read_stage(source: Source, module: _Module) -> Stage:
    if module.kind == "Normalize":
        return Normalize()
    if module.kind == "LayerNorm":
        return LayerNorm(f"{module.folder}.norm")
    if module.kind != "Dense":
        raise _unknown_module(source, module)
    config = module.config(source)
    for key in ("module_input_name", "module_output_name"):
        if config.values.get(key, _POOLED[0]) not in _POOLED:
            raise config.error(key, " or ".join(_POOLED))
    if (activation := _ACTIVATIONS.get(_torch_class(config.values.get("activation_function", "torch.Tanh")))) is None:
        raise config.error("activation_function", f"one of torch's {', '.join(_ACTIVATIONS)}")
    width, residual = config.count("out_features"), config.flag("use_residual", False)
    return Dense(f"{module.folder}.linear", width, config.flag("bias", True), activation, residual)


def _unknown_module(source: Source, module: _Module) -> StartupError:
    return StartupError(
        f"modules.json of {source.name} has a {module.kind} module where none is served; after the Transformer there "
        "may be LogitScore alone, or Pooling and then Dense, LayerNorm and Normalize"
    )


def _default_scorer(source: Source, config: Config, spec: ModelSpec, names: TensorNames) -> PoolingSpec:
    """The classifier of transformers, or a language model's choice between "yes" and "no"."""
    if _classifies(config):
        if (labels := len(config.section("id2label")) or config.count("num_labels", 2)) != 1:
            raise StartupError(
                f"{source.name} is a classifier with {labels} labels, and a reranker has 1; "
                "to use it for vectors all the same, give --task embed"
            )
        return names.classifier or PoolingSpec(("lasttoken",), (Dense("score", 1, bias=False),))
    vocabulary = Config(read_json(source, "tokenizer.json") or {}).within("model").values.get("vocab")
    if names.classifier or not isinstance(vocabulary, dict) or not vocabulary.keys() >= {"yes", "no"}:
        raise StartupError(
            f'{source.name} cannot rerank: that takes a classifier, or a language model with the tokens "yes" and "no"'
        )
    return PoolingSpec(("lasttoken",), (TokenLogits((vocabulary["yes"], vocabulary["no"])),))


def _ends_in_sigmoid(settings: Config, config: Config) -> bool:
    places = (
        (settings, "activation_fn"),
        (config.within("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    )
    for place, key in places:
        if key in place:
            if (name := _torch_class(place.values[key])) not in ("Sigmoid", "Identity"):
                raise place.error(key, "torch's Sigmoid or Identity")
            return name == "Sigmoid"
    return True


def _torch_class(path: object) -> str:
    return str(path).rpartition(".")[2] if str(path).startswith("torch.") else ""


def _require_plain_attention(config: Config, spec: ModelSpec, names: TensorNames) -> None:
    def plain(mixer: object) -> bool:
        return isinstance(mixer, AttentionSpec) and not (
            mixer.alibi or mixer.sinks or mixer.gated or mixer.log_scaled_past or mixer.stepped_gain
        )

    mixers = [spec.layer(index).mixer for index in range(spec.layers)]
    shares_kv = any(each.kv_from is not None for each in spec.other_attentions)
    if not all(map(plain, mixers)) or shares_kv or spec.open_prompt or spec.layer_inputs or names.projections:
        raise StartupError(
            f"a {config.values['model_type']} model cannot embed or rerank here, since that takes plain attention in "
            "every layer; to generate text with it, give --task generate"
        )
