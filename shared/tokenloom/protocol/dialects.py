"""What other servers and libraries call a request's fields, so that none that changes an answer is dropped."""

import difflib
import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

from tokenloom.errors import InvalidArgumentError, quote

# Each of our fields, and its other names: llama.cpp's, Ollama's, transformers', Anthropic's and so on.
_OTHER_NAMES = {
    "max_tokens": ("n_predict", "num_predict", "max_new_tokens", "max_output_tokens", "max_tokens_to_sample"),
    "min_tokens": ("min_new_tokens",),
    "n": ("n_cmpl", "num_return_sequences"),
    "repetition_penalty": ("repeat_penalty", "rep_pen"),
    "seed": ("random_seed", "sampling_seed"),
    "stop": ("stop_sequences", "stop_strings", "stopping_strings"),
}
ALIASES = {alias: name for name, aliases in _OTHER_NAMES.items() for alias in aliases}
_UNSET = {"seed": -1, "max_tokens": -1}  # a random seed, and an answer that may fill the context

# Settings that would change the answer and that we lack, each with the values at which it does nothing.
UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(("max_length", "max_time", "truncate_prompt_tokens", "eos_token_id", "web_search_options"), ()),
    **dict.fromkeys(("prompt_embeds", "custom_logit_processor", "thinking_token_budget", "reasoning_budget"), ()),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "bad_words_ids", "banned_strings", "suppress_tokens"), ([],)),
    **dict.fromkeys(("logits_processors", "force_words_ids", "sequence_bias", "stop_regex", "lora"), ([], {}, "")),
    **dict.fromkeys(("chat_template_kwargs", "mm_processor_kwargs", "vllm_xargs", "extra_body"), ({},)),
    **dict.fromkeys(("sampling_params", "sampling_parameters", "generation_config"), ({},)),
    **dict.fromkeys(("chat_template", "structural_tag", "negative_prompt", "grammar_string"), ("",)),
    **dict.fromkeys(("ebnf", "guided_decoding", "guided_whitespace_pattern", "lora_name", "lora_path"), ("", {})),
    **dict.fromkeys(("continue_final_message", "include_stop_str_in_output", "use_beam_search"), (False,)),
    **dict.fromkeys(("no_stop_trim", "ban_eos_token", "token_healing", "dynamic_temperature"), (False,)),
    **dict.fromkeys(("return_full_text", "return_tokens_as_token_ids", "safe_prompt", "watermark"), (False,)),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens", "add_bos_token"), (True,)),
    **dict.fromkeys(("length_penalty", "num_beams", "num_beam_groups", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("tfs", "tfs_z", "typical", "typical_p", "typ_p", "guidance_scale"), (1,)),
    **dict.fromkeys(("dry_multiplier", "mirostat", "mirostat_mode", "top_a", "xtc_probability"), (0,)),
    **dict.fromkeys(("no_repeat_ngram_size", "penalty_alpha", "diversity_penalty", "smoothing_factor"), (0,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "dynatemp_range", "min_length", "min_keep", "n_probs"), (0,)),
    **dict.fromkeys(("top_n_sigma", "nsigma", "t_max_predict_ms"), (0, -1)),
    **dict.fromkeys(("allowed_tools", "documents", "functions", "prompt_token_ids"), ([],)),
    "enable_thinking": (),
    "function_call": ("none",),
    "reasoning_effort": ("none",),
}
_PENALTY_WINDOWS = {"repeat_last_n": -1, "repetition_penalty_range": 0, "rep_pen_range": 0}  # the value for "all"
_MAX_UNKNOWN = 256


def translate(
    fields: Mapping[str, Any], known: frozenset[str], unsupported: Mapping[str, tuple[object, ...]] = UNSUPPORTED
) -> tuple[dict[str, Any], dict[str, str]]:
    """The `known` fields under our names, and the name that each had. A field that must not be ignored is refused.

    `fields` has no nulls. In the result, None is a field that the client unset with -1.
    """
    taken: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    unknown = 0
    for spelled, value in fields.items():
        name = spelled if spelled in known else ALIASES.get(spelled, spelled)
        if name == "do_sample" and "temperature" in known:
            continue
        if name in known:
            value = None if name in _UNSET and value in (_UNSET[name], str(_UNSET[name])) else value
            if taken.setdefault(name, value) is not value and taken[name] != value:
                raise InvalidArgumentError(f"{spelled} and {spellings[name]} differ; set only one", param=spelled)
            spellings.setdefault(name, spelled)
        elif name in unsupported:
            if value not in unsupported[name]:
                raise _cannot_honour(name)
        elif (unknown := unknown + 1) > _MAX_UNKNOWN:
            raise InvalidArgumentError(f"there are more than {_MAX_UNKNOWN} unknown fields; leave them out")
        elif len(name) < 64 and (meant := _misspelled(name, known)):
            raise InvalidArgumentError(f"{quote(name)} is not a field; did you mean {meant}?", param=name)
    if fields.get("do_sample") is False and "temperature" in known:
        taken["temperature"] = 0
    if taken.get("repetition_penalty", 1) != 1:
        for name, whole in _PENALTY_WINDOWS.items():
            if fields.get(name, whole) != whole:
                raise _cannot_honour(name)
    return taken, spellings


def _cannot_honour(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} is set, and this server cannot honour it; leave it out", param=name)


@functools.lru_cache(1024)
def _misspelled(name: str, known: Collection[str]) -> str | None:
    """The field that `name` is but for its case and punctuation, or for a slip in a long name."""
    aliases = (alias for alias, ours in ALIASES.items() if ours in known)
    names = {_letters(each): each for each in (*known, *aliases) if each != "request_id"}  # a label changes no answer
    if (letters := _letters(name)) in names:
        return names[letters]
    alike = [each for each in names if len(each) > 7 and abs(len(each) - len(letters)) < 2]
    return next((names[each] for each in difflib.get_close_matches(letters, alike, 1, 0.88)), None)


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
