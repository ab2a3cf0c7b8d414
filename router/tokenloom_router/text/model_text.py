"""A model's text side, built from a worker's card and no files."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from tokenloom.errors import InvalidArgumentError, quote
from tokenloom.protocol.pooling import Task
from tokenloom.protocol.request import Message, Tool
from tokenloom.protocol.tokens import ModelCard
from tokenloom_router.text.chat.images import CheckedImage
from tokenloom_router.text.chat.options import NO_OPTIONS, TemplateOptions
from tokenloom_router.text.chat.prompt import ChatPrompt, has_tools
from tokenloom_router.text.chat.template import ChatTemplate
from tokenloom_router.text.chat.tools import ToolPrompt
from tokenloom_router.text.pooling.layout import Layout
from tokenloom_router.text.pooling.marked import MarkedLayout
from tokenloom_router.text.pooling.templated import TemplatedLayout
from tokenloom_router.text.tokenizers.infilling import encode_infilling
from tokenloom_router.text.tokenizers.json_tokenizer import JsonTokenizer
from tokenloom_router.text.tokenizers.prompt_size import check_size
from tokenloom_router.text.tokenizers.sentencepiece_tokenizer import SentencePieceTokenizer
from tokenloom_router.text.tokenizers.tokenizer import Tokenizer
from tokenloom_router.text.tools.reasoning import ReasoningForm

log = logging.getLogger(__name__)


class ModelText:
    """Tokenizer and chat template. Workers with one fingerprint share one. Building and using it may block."""

    def __init__(self, card: ModelCard) -> None:
        self.tokenizer: Tokenizer | None = None
        self.can_chat = bool(card.chat_template or card.chat_format)
        self.chat_stops = tuple(card.chat_format.stops) if card.chat_format else ()
        self.template_source = card.chat_template
        self._card = replace(card, tokenizer="", sentencepiece=None)
        self._lack = "has none"
        try:
            if card.sentencepiece:
                self.tokenizer = SentencePieceTokenizer(card.sentencepiece)
            elif card.tokenizer:
                self.tokenizer = JsonTokenizer(card.tokenizer, bool(card.pooling and card.pooling.lowercase))
        except Exception as error:  # the libraries raise nothing more specific
            self._lack = f"has one that cannot be read: {quote(str(error), 200)}"
            log.error("the tokenizer of %s cannot be read, so it is served as token ids only: %s", card.name, error)

    def need_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidArgumentError(
                f"{field} needs a tokenizer, and {self._card.name} {self._lack}; "
                "use token ids, or start the server with --tokenizer",
                param=field,
            )
        return self.tokenizer

    @property
    def tools(self) -> ToolPrompt:
        return self._chat_with_tools.tools

    @property
    def reasoning(self) -> ReasoningForm | None:
        return self._chat.reasoning

    @cached_property
    def pooling_layout(self) -> Layout:
        """Of a model that embeds or reranks."""
        card, tokenizer = self._card, self.need_tokenizer("model")
        if card.pooling and card.pooling.template:
            return TemplatedLayout(card, tokenizer, card.pooling)
        return MarkedLayout(card, tokenizer, pairs=card.task is Task.RERANK)

    @cached_property
    def space_tokens(self) -> list[int]:
        """Those that a model may put before its reasoning."""
        tokenizer = self.need_tokenizer("messages")
        tokens = {token for text in ("\n", "\n\n", " ") for token in tokenizer.encode(text, False)}
        return sorted(token for token in tokens if tokenizer.token_bytes(token).isspace())

    def encode(
        self,
        prompt: str | None,
        messages: Sequence[Message],
        limit: int,
        add_special_tokens: bool = True,
        images: Sequence[CheckedImage] = (),
        tools: Sequence[Tool] = (),
        options: TemplateOptions = NO_OPTIONS,
    ) -> list[int]:
        """Refuses a text that is far past `limit` tokens. The caller checks the exact length."""
        if prompt is None:
            chat = self._chat_with_tools if has_tools(messages, tools) else self._chat
            return chat.encode(messages, tools, images, limit, options)
        tokenizer, infilling = self.need_tokenizer("prompt"), self._card.infilling
        check_size("prompt", prompt, limit, lambda part: tokenizer.encode(part, False))
        if infilling and infilling.marker in prompt:
            return encode_infilling(tokenizer, infilling, prompt, add_special_tokens)
        return tokenizer.encode(prompt, add_special_tokens)

    @cached_property
    def _chat_with_tools(self) -> ChatPrompt:
        card = self._card
        return ChatPrompt(card, self.need_tokenizer("tools"), card.tool_format) if card.tool_format else self._chat

    @cached_property
    def _chat(self) -> ChatPrompt:
        card, tokenizer = self._card, self.need_tokenizer("messages")
        if card.chat_template:
            image_token = card.image_rule.written if card.image_rule else ""
            return ChatPrompt(card, tokenizer, ChatTemplate(card.chat_template, card.special_tokens, image_token))
        if card.chat_format:
            return ChatPrompt(card, tokenizer, card.chat_format)
        raise InvalidArgumentError(
            f"messages needs a chat template, and {card.name} has none; "
            "send a prompt, or start the server with --chat-template NAME|FILE",
            param="messages",
        )
