"""A model's text side, built from a worker's card and no files."""

import logging
from collections.abc import Sequence

from tokenloom.errors import InvalidArgumentError
from tokenloom.request import Message
from tokenloom.tokens import ModelCard
from tokenloom_router.text.chat_template import ChatTemplate
from tokenloom_router.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class ModelText:
    """Tokenizer and chat template. Workers with one fingerprint share one. Building and using it may block."""

    def __init__(self, card: ModelCard) -> None:
        self.tokenizer: Tokenizer | None = None
        self.template = ChatTemplate(card.chat_template, card.special_tokens) if card.chat_template else None
        self._name = card.name
        try:
            self.tokenizer = Tokenizer(card.tokenizer) if card.tokenizer else None
        except Exception as error:  # the library raises nothing more specific
            log.error(
                "the tokenizer.json of %s cannot be read, so it is served as token ids only: %s", card.name, error
            )

    def need_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidArgumentError(f"{field} needs a tokenizer, and {self._name} has none; use token ids")
        return self.tokenizer

    def encode(
        self, prompt: str | None, messages: Sequence[Message], limit: int, add_special_tokens: bool = True
    ) -> list[int]:
        """Refuses a text that is far past `limit` tokens. The caller checks the exact length."""
        field = "messages" if prompt is None else "prompt"
        tokenizer = self.need_tokenizer(field)
        if prompt is None:
            if self.template is None:
                raise InvalidArgumentError(f"messages needs a chat template, and {self._name} has none; send a prompt")
            prompt, add_special_tokens = self.template.render(messages), False  # the template has them
        if tokenizer.surely_exceeds(prompt, limit):
            raise InvalidArgumentError(f"{field} has {len(prompt)} characters, which make more than {limit} tokens")
        return tokenizer.encode(prompt, add_special_tokens)
