"""How a BPE vocabulary splits text into words. A GGUF file only names its way, in `tokenizer.ggml.pre`.

The patterns have the effect of llama.cpp's, so that token ids are the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: Sequence[str]  # each splits the pieces of the one before
    whole_words: bool = False  # a word that is in the vocabulary is taken without merges
    adds_bos: bool = False  # unless the file says
    byte_level: bool = True  # or else spaces become ▁, and unknown characters their bytes


_CONTRACTION = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"  # noqa: RUF001
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"  # only ASCII letters have a case here
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _gpt4(digits: str, marks: str = "") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[\p{{L}}{marks}]+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_THREES, _ONES = r"\p{N}{1,3}", r"\p{N}"
_KIMI = rf"\p{{Han}}+|{_LEAD}[\p{{L}}&&[^\p{{Han}}]]+{_CONTRACTION}?|{_THREES}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_DEEPSEEK_3 = [
    _THREES,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
]
_DEEPSEEK_1 = [
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _CJK,
    r"\p{N}+",
]
_BY_NAMES = {
    "default": PreTokenizer([r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"]),
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum trillion granite-docling exaone4": PreTokenizer([_GPT2]),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer([_ONES, _GPT2]),
    "falcon": PreTokenizer([r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"]),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer([_gpt4(_THREES)], True, True),
    "glm4 glm5": PreTokenizer([_gpt4(_THREES)], whole_words=True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer([_gpt4(_THREES)]),
    "minicpm5": PreTokenizer([_THREES, _gpt4(r"\p{N}+")], whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan solar-open grok-2": PreTokenizer([_gpt4(_ONES)]),
    "qwen35": PreTokenizer([_gpt4(_ONES, r"\p{M}")]),
    "tekken pixtral": PreTokenizer([_cased(_ONES)], True, True),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer([_cased(_THREES, f"{_CONTRACTION}?")]),
    "kimi-k2": PreTokenizer([_KIMI]),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_1),
    "deepseek-coder": PreTokenizer([r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _ONES]),
    "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer(_DEEPSEEK_3),
    "bloom poro-chat gpt3-finnish": PreTokenizer([_BLOOM]),
    "viking": PreTokenizer([_BLOOM, _ONES]),
    "gemma4": PreTokenizer([r"[^\n]+|\n+"], adds_bos=True, byte_level=False),
}
PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
