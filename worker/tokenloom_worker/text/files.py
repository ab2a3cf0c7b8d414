"""Reads what a router needs to know of a model: tokenizer, chat template, stop ids and sampling defaults."""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenloom.config.model import TextOptions
from tokenloom.config.presets import Preset
from tokenloom.errors import StartupError, quote
from tokenloom.identity import spelled
from tokenloom.protocol.text_rules import ChatFormat, Infilling, SentencePieceRules
from tokenloom.text_files import decode_text
from tokenloom_worker.models.config import Config
from tokenloom_worker.text.chat import Binding, implied_format
from tokenloom_worker.text.formats import FORMATS, LLAMA_FORMATS
from tokenloom_worker.text.generation_config import eos_token_ids, read_generation_config, sampling_defaults
from tokenloom_worker.text.json_files import read_tiktoken, read_tokenizer_json, read_vocab_and_merges
from tokenloom_worker.text.sentencepiece_files import read_ice_text, read_tokenizer_model
from tokenloom_worker.text.vocabulary import TokenizerFiles, Vocabulary
from tokenloom_worker.text.wordpiece_files import read_wordpiece
from tokenloom_worker.weights.hub import HubSettings
from tokenloom_worker.weights.source import Source, open_source, read_json, read_text

log = logging.getLogger(__name__)

# The first file that exists decides.
READERS = {
    "tokenizer.json": read_tokenizer_json,
    "tokenizer.model": read_tokenizer_model,
    "ice_text.model": read_ice_text,
    "qwen.tiktoken": read_tiktoken,
    "vocab.json": read_vocab_and_merges,
    "vocab.txt": read_wordpiece,
}
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
_UNREAD = ("spiece.model", "sentencepiece.bpe.model", "tekken.json", "tiktoken.model", "vocab.txt")
_KNOWN_CODE = ("baichuan", "chatglm", "internlm", "internlm2", "moss", "qwen")
_INFILLING_TOKENS = ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>")


@spelled(
    "TextFiles(tokenizer={tokenizer}, sentencepiece={sentencepiece}, chat_template={chat_template}, "
    "chat_format={chat_format}, infilling={infilling}, special_tokens={special_tokens}, "
    "eos_token_ids={eos_token_ids}, sampling_defaults={sampling_defaults})",
    omitted=["tokens", "tool_format", "response_template"],
)
@dataclass(frozen=True, kw_only=True)
class TextFiles:
    """It goes into the fingerprint, so it holds contents and no paths."""

    tokenizer: str = ""
    sentencepiece: SentencePieceRules | None = None
    chat_template: str = ""
    chat_format: ChatFormat | None = None
    tool_format: ChatFormat | None = None
    response_template: str = ""
    infilling: Infilling | None = None
    special_tokens: Mapping[str, str]
    eos_token_ids: Sequence[int]
    sampling_defaults: Mapping[str, float]
    tokens: int = field(default=0, repr=False)  # the tokenizer's highest id, plus 1

    def as_fields(self) -> dict[str, Any]:
        """Of a `ModelCard`."""
        return {name: value for name, value in vars(self).items() if name != "tokens"}


def read_text_files(
    source: Source, config: Config, vocab_size: int, options: TextOptions, preset: Preset | None = None
) -> TextFiles:
    """Chat follows the first of: --chat-template, the checkpoint's template, the preset, what the files imply."""
    generation = read_generation_config(source)
    defaults = sampling_defaults(generation)
    named_ends = eos_token_ids(generation, config, config.within("text_config"))
    ends = {token for token in named_ends if 0 <= token < vocab_size}
    chosen, template = _chat_option(options.chat_template)
    name = chosen or (preset.chat_format if preset else "")
    files = _tokenizer_files(source, config, options, name)
    vocabulary = _read_vocabulary(files, asked_for=bool(options.tokenizer))
    if vocabulary is None:
        lack = f"{files.source.name} has no tokenizer (none of {', '.join(READERS)})"
        if options.tokenizer or options.chat_template:
            raise StartupError(f"{lack}; give --tokenizer a folder or a hub name that has one")
        log.warning("%s, so it takes and gives token ids only", lack)
        return TextFiles(special_tokens={}, eos_token_ids=sorted(ends), sampling_defaults=defaults)

    if not chosen and not template:
        template = _own_template(files.source, config) or (_own_template(source, config) if options.tokenizer else "")
    chat_format = tool_format = None
    if found := name or implied_format(files, vocabulary, generation, {*ends, *eos_token_ids(config)}):
        binding = Binding(found, vocabulary, generation, vocab_size)
        ends.update(binding.stop_token_ids())  # the model ends its turns with these under any template
        chat_format = None if template else _built_in(binding, found, asked_for=bool(name))
        if template and "tools" not in template and FORMATS[found].tool_list and not binding.missing_tokens():
            tool_format = None if options.chat_template else binding.chat_format()
    infilling = _infilling(vocabulary, vocab_size)
    # Some configs have the wrong end-of-sequence id, so the tokenizer's counts too.
    closers = (vocabulary.names.get("eos_token", ""), _INFILLING_TOKENS[-1] if infilling else "")
    ends.update(vocabulary.ids[text] for text in closers if text and vocabulary.ids.get(text, vocab_size) < vocab_size)
    declared = files.settings.values.get("response_template")
    return TextFiles(
        tokenizer=vocabulary.definition,
        sentencepiece=vocabulary.sentencepiece,
        chat_template=template,
        chat_format=chat_format,
        tool_format=tool_format,
        response_template=json.dumps(declared) if isinstance(declared, dict) else "",
        infilling=infilling,
        special_tokens=vocabulary.names,
        eos_token_ids=sorted(ends),
        sampling_defaults=defaults,
        tokens=max(vocabulary.ids.values(), default=-1) + 1,
    )


def _built_in(binding: Binding, name: str, asked_for: bool) -> ChatFormat | None:
    if missing := binding.missing_tokens():
        lack = f"the chat format {name} needs the tokens {', '.join(missing)}, which this model lacks"
        if asked_for:
            raise StartupError(f"{lack}; choose another with --chat-template")
        log.warning("%s, so it takes no messages", lack)
        return None
    log.info("chat requests use the built-in format %s", name)
    return binding.chat_format()


def _chat_option(given: str | None) -> tuple[str, str]:
    """A built-in format's name, or a template's text."""
    if given is None or given in FORMATS:
        return given or "", ""
    path = os.path.expanduser(given)
    if not os.path.exists(path):
        raise StartupError(
            f"--chat-template is {quote(given, 200)}, which is neither a file nor one of the formats "
            + ", ".join(FORMATS)
        )
    try:
        template = decode_text(Path(path).read_bytes())
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--chat-template is {given!r}, which cannot be read: {error}") from None
    if re.match(r'\s*\{\s*"', template):
        raise StartupError(f"--chat-template is {given!r}, which is JSON; save the template in it as a file of its own")
    if "messages" not in template:
        raise StartupError(f"--chat-template is {given!r}, which is no Jinja chat template: it never uses `messages`")
    return "", template


def tokenizer_source(source: Source, options: TextOptions) -> Source:
    hub = HubSettings.for_others(options)
    try:
        return open_source(options.tokenizer, hub, marks=["tokenizer_config.json"]) if options.tokenizer else source
    except StartupError as error:
        raise StartupError(f"--tokenizer cannot be opened: {error}") from None


def _tokenizer_files(source: Source, config: Config, options: TextOptions, chat_format: str) -> TokenizerFiles:
    if options.tokenizer:
        source = tokenizer_source(source, options)
        config = Config(read_json(source, "config.json") or config.values)
    return TokenizerFiles(source, _settings(source), config, chat_format, llama_names=chat_format in LLAMA_FORMATS)


def _settings(source: Source) -> Config:
    """As in transformers, special_tokens_map.json wins over a config from before `added_tokens_decoder`."""
    given, mapped = (Config(read_json(source, file) or {}).values for file in _SETTINGS)
    return Config(mapped | given if "added_tokens_decoder" in given else given | mapped, _SETTINGS[0])


def _read_vocabulary(files: TokenizerFiles, asked_for: bool) -> Vocabulary | None:
    """None for a model that has no tokenizer. One whose ids cannot be known is refused."""
    name, advice = files.source.name, "give --tokenizer a folder or a hub name that has it as tokenizer.json"
    own_code = "auto_map" in files.settings and files.kind not in _KNOWN_CODE
    for file, read in READERS.items():
        if vocabulary := read(files):
            if own_code and file != "tokenizer.json" and not asked_for:
                raise StartupError(
                    f"{name} has tokenizer code of its own, which is never run, so ids could differ; {advice}, "
                    f"or pass --tokenizer {name} if that code only reads {file} in the usual way"
                )
            return vocabulary
    if unread := "code of its own" if own_code else next(filter(files.source.find, _UNREAD), None):
        raise StartupError(f"the tokenizer of {name} is {unread}, which is not read; {advice}")
    return None


def _infilling(vocabulary: Vocabulary, vocab_size: int) -> Infilling | None:
    """Some Code Llamas cannot fill in: their tokenizer may list the markers, but the model has no rows for them."""
    prefix, suffix, middle, end = (vocabulary.ids.get(text, vocab_size) for text in _INFILLING_TOKENS)
    if max(prefix, suffix, middle, end) >= vocab_size:
        return None
    marker = vocabulary.names.get("fill_token", "<FILL_ME>")
    return Infilling(marker=marker, opening=vocabulary.before, prefix=prefix, suffix=suffix, middle=middle)


def _own_template(source: Source, config: Config) -> str:
    """Where a checkpoint has a second one for requests with tools, the result chooses between the two."""
    named = _named_templates(source, config)
    usual, with_tools = named.get("default", ""), named.get("tool_use")
    if not usual or not with_tools:
        return usual
    # Jinja drops the line break after a tag and the one that ends a template, and with + no spaces before a tag.
    with_tools, usual = with_tools.removesuffix("\n"), usual.removesuffix("\n")
    return f"{{% if tools %}}\n{with_tools}{{%+ else %}}\n{usual}{{%+ endif %}}"


def _named_templates(source: Source, config: Config) -> dict[str, str]:
    if text := read_text(source, "chat_template.jinja"):
        return {"default": text, "tool_use": read_text(source, TOOL_TEMPLATE) or ""}
    # A processor's template comes first, since its tokenizer may have kept the one for text alone.
    of_processor = "vision_config" in config and source.find("chat_template.json")
    file = "chat_template.json" if of_processor else "tokenizer_config.json"
    settings = Config(read_json(source, file) or {}, file)
    given = settings.values.get("chat_template", "")
    listed = isinstance(given, list) and all(isinstance(entry, dict) for entry in given)
    named = {str(entry.get("name")): entry.get("template") for entry in given} if listed else {"default": given}
    if not all(isinstance(template, str) for template in named.values()):
        raise settings.error("chat_template", "a string or a list of named templates")
    if named and "default" not in named:
        raise StartupError(
            f"{file} has the chat templates {quote(', '.join(named), 200)}, and none is named default; "
            "save one as a file, and give that as --chat-template"
        )
    if named.get("default") and not re.search(r"\{[{%]", named["default"]):
        raise settings.error("chat_template", "Jinja; give a format's name or a file as --chat-template")
    return named
