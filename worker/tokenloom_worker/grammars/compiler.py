"""Compiles grammars against a model's vocabulary, off the step loop, and keeps the recent ones."""

from __future__ import annotations

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent import futures
from typing import TYPE_CHECKING

from tokenloom.errors import InternalError, InvalidArgumentError, NotFoundError, TokenloomError, quote
from tokenloom.protocol.tokens import AdapterCard, AdapterVersion, ModelCard, TokenRequest
from tokenloom_worker.grammars.budget import MaskBudget
from tokenloom_worker.grammars.guide import Compiled, GrammarGuide, reason
from tokenloom_worker.scheduling.adapter_queue import StaleAdapterError

if TYPE_CHECKING:  # imported with the first grammar
    from llguidance import LLTokenizer

log = logging.getLogger(__name__)

_GRAMMARS = 64
_VOCABULARIES = 4
_LEXER_STATES = 50_000  # of a choice; each takes 1 to 2 kB


class Compiler:
    """A router has already compiled each grammar under a time limit, in a process that it could stop."""

    def __init__(self, card: ModelCard, describe: Callable[[str], AdapterCard] | None = None) -> None:
        self._card, self._describe = card, describe
        self._threads = futures.ThreadPoolExecutor(2, "grammars")
        self._recent: OrderedDict[tuple[str, AdapterVersion | None], futures.Future[Compiled]] = OrderedDict()
        self._vocabularies: OrderedDict[object, LLTokenizer] = OrderedDict()
        self._one_vocabulary = threading.Lock()

    def guides(self, request: TokenRequest) -> dict[int, GrammarGuide]:
        """One for each choice. This returns at once."""
        key = request.grammar, request.adapter
        job = self._recent.pop(key, None)
        if job is None or (job.done() and job.exception()):
            job = self._threads.submit(self._compile, *key)
        self._recent[key] = job
        if len(self._recent) > _GRAMMARS:
            self._recent.popitem(last=False)
        stop_ids, budget = request.sampling.stop_token_ids, MaskBudget()
        return {choice: GrammarGuide(job, answer, stop_ids, budget) for choice, answer in request.choices.items()}

    @property
    def jobs(self) -> list[futures.Future[Compiled]]:
        return list(self._recent.values())

    def _compile(self, grammar: str, adapter: AdapterVersion | None) -> Compiled:
        try:
            return _compile(grammar, self._vocabulary(adapter))
        except TokenloomError:
            raise
        except Exception as error:
            log.exception("a grammar failed to compile")
            raise InternalError(f"compiling the grammar failed with {type(error).__name__}") from None

    def _vocabulary(self, adapter: AdapterVersion | None) -> LLTokenizer:
        from tokenloom_worker.grammars.vocabulary import open_vocabulary

        card, text = self._card, ""
        if adapter and self._describe:
            try:
                described = self._describe(adapter.name)
            except (NotFoundError, InvalidArgumentError) as error:
                raise StaleAdapterError(str(error)) from None
            if described.version != adapter:
                raise StaleAdapterError(f"adapter {quote(adapter.name)} has been replaced")
            card, text = described.model, described.text_digest
        key = text, card.vocab_size, tuple(card.eos_token_ids)
        with self._one_vocabulary:
            vocabulary = self._vocabularies.pop(key) if key in self._vocabularies else open_vocabulary(card)
            self._vocabularies[key] = vocabulary
            if len(self._vocabularies) > _VOCABULARIES:
                self._vocabularies.popitem(last=False)
        return vocabulary


def _compile(grammar: str, vocabulary: LLTokenizer) -> Compiled:
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(max_lexer_states=_LEXER_STATES, verbose_errors=False)
    start = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    allowed = int.from_bytes(start.compute_bitmask(), "little")
    # Grammars with `stop=` or `max_tokens=` are not a matter of the text alone. Only a rollback shows them.
    trial = start.deep_copy()
    if allowed and trial.consume_token(allowed.bit_length() - 1):
        trial.rollback(1)
    if trial.is_error():
        raise InvalidArgumentError(f"the grammar cannot be enforced: {reason(trial)}", param="grammar")
    return Compiled(start, vocabulary.eos_token)
