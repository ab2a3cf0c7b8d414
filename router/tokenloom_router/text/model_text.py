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

    def encode(self, prompt: str | None, messages: Sequence[Message], add_special_tokens: bool = True) -> list[int]:
        if prompt is not None:
            return self.need_tokenizer("prompt").encode(prompt, add_special_tokens)
        tokenizer = self.need_tokenizer("messages")
        if self.template is None:
            raise InvalidArgumentError(f"messages needs a chat template, and {self._name} has none; send a prompt")
        return tokenizer.encode(self.template.render(messages), add_special_tokens=False)  # the template has them
