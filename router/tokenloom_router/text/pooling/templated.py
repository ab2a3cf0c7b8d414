"""Texts and pairs inside a template, as decoders that rerank take them."""

import json
import os.path
from collections.abc import Sequence

from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.pooling import PoolingRules, Task
from tokenloom.protocol.request import Message
from tokenloom.protocol.tokens import ModelCard
from tokenloom_router.text.chat.options import TemplateOptions
from tokenloom_router.text.chat.prompt import ChatPrompt
from tokenloom_router.text.chat.template import ChatTemplate
from tokenloom_router.text.pooling.layout import Encoded, Framing, clipped
from tokenloom_router.text.tokenizers.tokenizer import Tokenizer

_NO_LIMIT = 1 << 31  # each text is clipped before it is laid out


class TemplatedLayout:
    """A prompt that is too long loses the end of its last text, and keeps what the template writes after that."""

    def __init__(self, card: ModelCard, tokenizer: Tokenizer, rules: PoolingRules) -> None:
        variables = json.loads(rules.template_kwargs or "{}")
        opens_answer = bool(variables.pop("add_generation_prompt", False))
        template = ChatTemplate(rules.template, card.special_tokens)
        self._options = TemplateOptions(variables=variables, opens_answer=opens_answer)
        self._roles = ("query", "document") if rules.task is Task.RERANK else ("user",)
        self._tokenizer = tokenizer
        self._chat = ChatPrompt(card, tokenizer, template)
        shown = template.attempt([Message(role, f"probe_{role}") for role in self._roles], (), self._options)
        if lost := [role for role in self._roles if f"probe_{role}" not in shown]:
            raise InvalidArgumentError(f"the template of {card.name} leaves out messages of the role {lost[0]}")

    def encode(self, texts: Sequence[str], framing: Framing) -> list[Encoded]:
        limit, closing = framing.limit, None
        prompt = clipped(self._tokenizer, framing.prompt, limit)
        query = [] if framing.query is None else [clipped(self._tokenizer, framing.query, limit)]
        encoded = []
        for text in texts:
            ids = self._lay_out(prompt, [*query, self._start_of(text, limit, framing.text_limit)])
            if lost := max(len(ids) - limit, 0):
                closing = self._closing(prompt) if closing is None else closing
                if len(closing) >= limit:
                    raise InvalidArgumentError(f"a limit of {limit} tokens leaves no room beside the model's template")
                ids[limit - len(closing) :] = closing
            encoded.append(Encoded(ids, b"", lost))
        return encoded

    def prompt_tokens(self, framing: Framing) -> int:
        return 0

    def _start_of(self, text: str, limit: int, text_limit: int | None) -> str:
        text = clipped(self._tokenizer, text, limit)
        if text_limit is None or len(ids := self._tokenizer.encode(text, False)) <= text_limit:
            return text
        return self._tokenizer.decode(ids[:text_limit], False)

    def _lay_out(self, prompt: str, texts: Sequence[str]) -> list[int]:
        messages = [*([Message("system", prompt)] if prompt else ()), *map(Message, self._roles, texts)]
        return self._chat.encode(messages, (), (), _NO_LIMIT, self._options)

    def _closing(self, prompt: str) -> list[int]:
        """The tokens with which it ends, whatever the texts."""
        backwards = [self._lay_out(prompt, [filler] * len(self._roles))[::-1] for filler in ("0", "1 2 3 4")]
        return list(os.path.commonprefix(backwards))[::-1]  # noqa: RUF071 (these are no paths)
