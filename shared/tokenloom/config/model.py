"""Which model is served, and where its files come from."""

from dataclasses import KW_ONLY, dataclass

from tokenloom.config.flags import one_of, option

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True, kw_only=True)
class HubOptions:
    """Whoever downloads files extends these."""

    revision: str | None = option(
        None, "Branch, tag or commit of a hub model. Unset: main.", metavar="NAME", heading="loading"
    )
    download_dir: str | None = option(None, "Cache for hub downloads. Unset: the hub client's.", metavar="FOLDER")
    hub_token: str | None = option(
        None, "For gated and private models. Unset: HF_TOKEN, or the stored login.", metavar="TOKEN", secret=True
    )
    offline: bool = option(False, "Take hub models from the download cache alone, as HF_HUB_OFFLINE=1 does.")


@dataclass(frozen=True)
class ModelOptions(HubOptions):
    model: str = option(
        DEFAULT_MODEL,
        "The model or adapter: a Hugging Face name, a folder, a GGUF file, NAME:Q4_K_M for one on the hub, "
        "or a preset of `tokenloom models`.",
        metavar="MODEL",
        positional=True,
    )
    _: KW_ONLY
    served_model_name: str | None = option(None, "The name that clients use. Unset: MODEL.", metavar="NAME")
    task: str = option(
        "auto",
        "What the model does: generate, embed, rerank, or auto for what its files say.",
        one_of("auto", "generate", "embed", "rerank"),
        "TASK",
    )
    load_format: str = option(
        "auto",
        "auto, or dummy for random weights from config.json alone.",
        one_of("auto", "dummy"),
        "FORMAT",
        heading="loading",
    )
    subfolder: str | None = option(None, "Where in MODEL its config.json and weights are.", metavar="PATH")
    variant: str | None = option(
        None, "Which weight files to take, such as fp16 for model.fp16.safetensors.", metavar="NAME"
    )
    trust_remote_code: bool = option(
        False, "Run a checkpoint's own Python code, if no family or transformers class fits."
    )
    bundled_adapter: str | None = option(
        None,
        "If MODEL holds both weights and an adapter: apply it, or ignore it since it is merged already.",
        one_of("apply", "ignore"),
        "ACTION",
    )
    delta_base: str | None = option(
        None, "MODEL holds only weight differences; add them to this base model.", metavar="NAME|FOLDER"
    )


@dataclass(frozen=True, kw_only=True)
class TextOptions(HubOptions):
    chat_template: str | None = option(
        None,
        "A built-in chat format or a Jinja file. Unset: the checkpoint's own.",
        metavar="NAME|FILE",
        heading="text",
    )
    tokenizer: str | None = option(None, "Where the tokenizer's files are. Unset: in MODEL.", metavar="NAME|FOLDER")
