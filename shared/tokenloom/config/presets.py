"""Short names that stand for a family's default checkpoint and chat format."""

from dataclasses import dataclass, replace
from pathlib import Path

from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError


@dataclass(frozen=True)
class Preset:
    checkpoint: str
    chat_format: str  # for when the checkpoint has no template of its own
    dtype: str = "auto"
    note: str = ""
    needs: str = ""  # a flag without which the checkpoint is not the model of this name
    needs_value: str = ""  # what to give it


_TIGERBOT = Preset("TigerResearch/tigerbot-7b-sft", "tigerbot")
_STARCHAT = Preset("HuggingFaceH4/starchat-beta", "starchat")
_CHATGLM2 = Preset("THUDM/chatglm2-6b", "chatglm2")

PRESETS = {
    "alpaca": Preset(
        "zpn/llama-7b", "alpaca", needs="--merge-adapter", needs_value="an Alpaca LoRA, such as tloen/alpaca-lora-7b"
    ),
    "anima": Preset("lyogavin/Anima33B-merged", "anima"),
    "aquila": Preset("BAAI/AquilaChat-7B", "aquila"),
    "baichuan": Preset("baichuan-inc/Baichuan-13B-Chat", "baichuan"),
    "baichuan2": Preset("baichuan-inc/Baichuan2-13B-Chat", "baichuan"),
    "baize": Preset("project-baize/baize-v2-7b", "baize"),
    "chatglm": _CHATGLM2,
    "chatglm1": Preset("THUDM/chatglm-6b", "chatglm"),
    "chatglm2": _CHATGLM2,
    "chatglm3": Preset("THUDM/chatglm3-6b", "chatglm3"),
    "code-llama": Preset("codellama/CodeLlama-7b-Instruct-hf", "code-llama"),
    "firefly": Preset("YeungNLP/firefly-2b6", "firefly-v1", dtype="float32"),
    "guanaco": Preset("timdettmers/guanaco-33b-merged", "guanaco"),
    "internlm": Preset("internlm/internlm-chat-7b", "internlm"),
    "internlm2": Preset("internlm/internlm2-chat-7b", "internlm2"),
    "llama2": Preset("meta-llama/Llama-2-7b-chat-hf", "llama2", note="gated"),
    "moss": Preset("fnlp/moss-moon-003-sft-int4", "moss"),
    "openbuddy-falcon": Preset("OpenBuddy/openbuddy-falcon-7b-v5-fp16", "openbuddy"),
    "openbuddy-llama": Preset("OpenBuddy/openbuddy-llama-7b-v1.4-fp16", "openbuddy"),
    "phoenix": Preset("FreedomIntelligence/phoenix-inst-chat-7b", "phoenix"),
    "qwen": Preset("Qwen/Qwen-7B-Chat", "qwen"),
    "starchat": _STARCHAT,
    "starcode": _STARCHAT,
    "tiger": _TIGERBOT,
    "tigerbot": _TIGERBOT,
    "xverse": Preset("xverse/XVERSE-13B-Chat", "xverse"),
    "yulan": Preset("yulan-team/YuLan-Chat-2-13b-fp16", "yulan"),
    "ziya": Preset("IDEA-CCNL/Ziya-LLaMA-13B-v1", "ziya", needs="--delta-base", needs_value="the weights of LLaMA 13B"),
}


def find_preset(name: str) -> Preset | None:
    """A folder of that name wins."""
    return PRESETS[name] if name in PRESETS and not Path(name).is_dir() else None


def apply_preset(options: EngineOptions) -> EngineOptions:
    """Clients still use the preset's name. Its chat format is no option, since a checkpoint's template beats it."""
    if (preset := find_preset(options.model)) is None:
        return options
    if preset.needs and not getattr(options, preset.needs.removeprefix("--").replace("-", "_")):
        raise StartupError(
            f"{options.model} is published only as a change to another model, and {preset.checkpoint} alone is not it; "
            f"add {preset.needs} with {preset.needs_value}"
        )
    return replace(
        options,
        model=preset.checkpoint,
        served_model_name=options.served_model_name or options.model,
        dtype=preset.dtype if options.dtype == "auto" else options.dtype,
    )
