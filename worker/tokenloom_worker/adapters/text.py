"""An adapter's own tokenizer, chat template and generation settings, laid over those of its base."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tokenloom.config.model import TextOptions
from tokenloom.identity import digest
from tokenloom_worker.adapters.files import TEMPLATES, TEXT, TOKENIZER, VOCABULARY, AdapterFolder, State
from tokenloom_worker.text.files import TextFiles, tokenizer_source
from tokenloom_worker.weights.source import HoldsFiles, Source, read_json

_KEPT = 16  # tokenizers; most adapters that bring one bring the same


@dataclass(frozen=True)
class _Overlay:
    """A vocabulary's files belong together, so an adapter that has one hides all of the base's."""

    name: str
    adapter: Source
    model: Source
    tokenizer: Source
    hidden: tuple[str, ...]

    def find(self, file: str, essential: bool = False) -> Path | None:
        if file in TEXT and ((own := self.adapter.find(file)) or file in self.hidden):
            return own
        return self._base(file).find(file, essential)

    def held(self, file: str) -> bytes | None:
        base, own = self._base(file), file in TEXT and (self.adapter.find(file) or file in self.hidden)
        return base.held(file) if isinstance(base, HoldsFiles) and not own else None

    def _base(self, file: str) -> Source:
        return self.tokenizer if file in (*TOKENIZER, *TEMPLATES) else self.model


@dataclass(frozen=True)
class TextReader:
    source: Source
    options: TextOptions
    read_files: Callable[[Source, TextOptions, bool], TextFiles]  # the last is `adds`
    below: TextFiles | None = None  # those of the base
    adds: bool = False  # whether there may be tokens past the model's

    def read(self) -> TextFiles:
        own, base = self.read_files(self.source, self.options, self.adds), self.below
        if own.chat_template or not base or not (base.chat_template or base.chat_format):
            return own
        chat = own.chat_format or base.chat_format
        # The base's template may have stood in a file that is now hidden.
        own = replace(own, chat_template=base.chat_template, tool_format=base.tool_format)
        return replace(own, chat_format=None if base.chat_template else chat)

    def under(self, adapter: Source, own: TextFiles) -> "TextReader":
        """`own` is what this one reads. The adapter's tokenizer and template also win over the operator's."""
        settings, options = read_json(adapter, "tokenizer_config.json") or {}, self.options
        has_template = bool(settings.get("chat_template")) or any(map(adapter.find, TEMPLATES))
        hidden = TOKENIZER * any(map(adapter.find, VOCABULARY)) + TEMPLATES * has_template
        source = _Overlay(adapter.name, adapter, self.source, tokenizer_source(self.source, options), hidden)
        options = replace(options, tokenizer=None, chat_template=None if has_template else options.chat_template)
        return TextReader(source, options, self.read_files, own, adds=True)


class Texts:
    """Any thread may call it."""

    def __init__(self, reader: TextReader, base: TextFiles) -> None:
        self.base, self._reader = base, reader
        self._digest = functools.lru_cache(1 << 14)(lambda folder, state: folder.digest(dict(state)))
        self._read: OrderedDict[str, tuple[TextFiles, str]] = OrderedDict()  # by the digest of their files
        self._lock = threading.Lock()

    def of(self, folder: AdapterFolder, state: State) -> tuple[TextFiles, str]:
        """With their digest, which is empty if they are the base's."""
        if not (own := tuple(sorted((file, each) for file, each in state.items() if file in TEXT))):
            return self.base, ""
        key = self._digest(folder, own)
        if not (found := self._read.get(key)):
            text = self._reader.under(folder.source, self.base).read()
            found = text, "" if text == self.base else digest(text)
        with self._lock:
            self._read[key] = found
            self._read.move_to_end(key)
            if len(self._read) > _KEPT:
                self._read.popitem(last=False)
        return found


def count_tokens(rows: int, own: TextFiles, base: TextFiles) -> int:
    """Tables grow to fit a tokenizer that the adapter has enlarged. Rows that only pad them stay."""
    return max(rows, own.tokens if own.tokens > base.tokens else 0)
