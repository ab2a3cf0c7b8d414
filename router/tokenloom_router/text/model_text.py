"""A model's text side, built from a worker's card and no files."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from tokenloom.errors import ContextLengthExceededError, InvalidArgumentError, quote
from tokenloom.request import Message, Tool
from tokenloom.tokens import ModelCard
from tokenloom_router.text.chat_format import lay_out
from tokenloom_router.text.chat_template import ChatTemplate
from tokenloom_router.text.image_slots import CheckedImage, spell_images
from tokenloom_router.text.infilling import encode_infilling
from tokenloom_router.text.json_tokenizer import JsonTokenizer
from tokenloom_router.text.sentencepiece_tokenizer import SentencePieceTokenizer
from tokenloom_router.text.tokenizer import Tokenizer
from tokenloom_router.text.tools.prompt import ToolPrompt

log = logging.getLogger(__name__)

# Indenting can make tools a hundred times as long, in few tokens, and encoding takes memory for each character.
_MAX_LAID_OUT = 2 << 20  # characters
_MAX_LAID_OUT_PER_TOKEN = 32  # of a context that holds more


class ModelText:
    """Tokenizer and chat template. Workers with one fingerprint share one. Building and using it may block."""

    def __init__(self, card: ModelCard) -> None:
        self.tokenizer: Tokenizer | None = None
        self.can_chat = bool(card.chat_template or card.chat_format)
        self.chat_stops = tuple(card.chat_format.stops) if card.chat_format else ()
        self.template_source = card.chat_template
        self._rule = card.image_rule
        self._image_token = card.image_rule.token if card.image_rule else ""
        self._bos = card.special_tokens.get("bos_token", "")
        self._template = (
            ChatTemplate(card.chat_template, card.special_tokens, self._image_token) if card.chat_template else None
        )
        self._format = card.chat_format
        self._infilling = card.infilling
        self._name = card.name
        self._lack = "has none"
        try:
            if card.sentencepiece:
                self.tokenizer = SentencePieceTokenizer(card.sentencepiece)
            elif card.tokenizer:
                self.tokenizer = JsonTokenizer(card.tokenizer, literal=card.chat_format is not None)
        except Exception as error:  # the libraries raise nothing more specific
            self._lack = f"has one that cannot be read: {quote(str(error), 200)}"
            log.error("the tokenizer of %s cannot be read, so it is served as token ids only: %s", card.name, error)

    def need_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidArgumentError(
                f"{field} needs a tokenizer, and {self._name} {self._lack}; use token ids", param=field
            )
        return self.tokenizer

    @cached_property
    def tools(self) -> ToolPrompt:
        return ToolPrompt(self._template, self._format, self.need_tokenizer("tools"))

    def encode(
        self,
        prompt: str | None,
        messages: Sequence[Message],
        limit: int,
        add_special_tokens: bool = True,
        images: Sequence[CheckedImage] = (),
        tools: Sequence[Tool] = (),
    ) -> list[int]:
        """Refuses a text that is far past `limit` tokens. The caller checks the exact length."""
        field = "messages" if prompt is None else "prompt"
        tokenizer = self.need_tokenizer(field)

        def fitting(text: str, literal: bool = False) -> str:
            if len(text) > (most := max(_MAX_LAID_OUT, _MAX_LAID_OUT_PER_TOKEN * limit)):
                problem = f"{field} has {len(text)} characters when laid out; at most {most} may be"
                raise ContextLengthExceededError(problem, param=field)
            if tokenizer.surely_exceeds(text, limit, literal):
                problem = f"{field} has {len(text)} characters, which make more than {limit} tokens"
                raise ContextLengthExceededError(problem, param=field)
            return text

        if prompt is not None:
            if self._infilling and self._infilling.marker in prompt:
                return encode_infilling(tokenizer, self._infilling, fitting(prompt), add_special_tokens)
            return tokenizer.encode(fitting(prompt), add_special_tokens)
        if images and not (self._template and self._template.takes_parts):
            lead = f"{self._image_token}\n"
            messages = [replace(each, content=lead * len(each.images) + each.content) for each in messages]
        described: Sequence[object] = ()
        if tools or any(each.tool_calls or each.tool_call_id for each in messages):
            messages, described = self.tools.arrange(messages, tools)
        if self._template:
            text = self._template.render(messages, described)
            text = spell_images(self._rule, text, images) if self._rule and images else text
            # A template has the markers. One that takes parts is a processor's, which may leave BOS to the tokenizer.
            return tokenizer.encode(
                fitting(text), self._template.takes_parts and not (self._bos and text.startswith(self._bos))
            )
        if self._format is None:
            raise InvalidArgumentError(
                f"messages needs a chat template, and {self._name} has none; "
                "send a prompt, or start the server with --chat-template NAME|FILE",
                param="messages",
            )
        items = lay_out(self._format, messages)
        fitting("".join(item for item in items if isinstance(item, str)), literal=True)
        spelled = (self._rule.spell(*image.size) for image in images) if self._rule else iter(())
        ids: list[int] = []
        for item in items:
            if isinstance(item, int):
                ids.append(item)
                continue
            first, *rest = item.split(self._image_token) if images else [item]
            ids += tokenizer.encode_literal(first)
            for after in rest:
                ids += tokenizer.encode(next(spelled, ""), False) + tokenizer.encode_literal(after)
        return ids
