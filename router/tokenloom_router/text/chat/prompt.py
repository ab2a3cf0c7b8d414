"""Turns messages and tools into token ids. Only the template or format writes control tokens."""

import itertools
import json
import re
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple
from functools import cached_property

from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.images import ImageRule
from tokenloom.protocol.request import Message, Tool
from tokenloom.protocol.text_rules import AddedToken, ChatFormat
from tokenloom.protocol.tokens import ModelCard
from tokenloom_router.text.chat.answer_forms import find_reasoning_form
from tokenloom_router.text.chat.control_tokens import ControlTokens
from tokenloom_router.text.chat.format import lay_out
from tokenloom_router.text.chat.images import CheckedImage, check_images_fit, spell_images
from tokenloom_router.text.chat.options import TemplateOptions
from tokenloom_router.text.chat.template import ChatTemplate
from tokenloom_router.text.chat.tools import Json, ToolPrompt
from tokenloom_router.text.chat.turns import SYSTEM_ROLES, behind_results, instructed, joined, with_one_system_message
from tokenloom_router.text.chat.user_text import Flagger
from tokenloom_router.text.tokenizers.cache import CachedEncoder
from tokenloom_router.text.tokenizers.prompt_size import check_size
from tokenloom_router.text.tokenizers.tokenizer import Piece, Tokenizer
from tokenloom_router.text.tools.forms import CLOSE_TAG, OPEN_TAG
from tokenloom_router.text.tools.raw import as_function, with_json_calls

Run = list[Piece] | int  # a stretch of the prompt that is encoded on its own, or a token id

_ALWAYS_WRITTEN = f"{OPEN_TAG} {CLOSE_TAG} <tool_response> </tool_response> <think> </think>"
_DOCUMENTS = "Use these documents for your answer:\n<documents>\n%s\n</documents>"


class ChatPrompt:
    """Building and using it may block."""

    def __init__(self, card: ModelCard, tokenizer: Tokenizer, layout: ChatTemplate | ChatFormat) -> None:
        self._tokenizer, self._layout = tokenizer, layout
        self._rule = card.image_rule
        self._bos = card.special_tokens.get("bos_token", "")
        self._has_markers = bool(tokenizer.encode("", True))
        self._controls = _control_tokens(card, tokenizer, layout)
        self._plain = CachedEncoder(tokenizer, lambda pieces: tokenizer.encode(_spelling(pieces), False))
        self._reserving = CachedEncoder(tokenizer, lambda pieces: self._controls.encode(pieces, False))
        self._response_template = card.response_template
        self.reasoning = find_reasoning_form(card.chat_template, card.response_template, tokenizer)

    @cached_property
    def tools(self) -> ToolPrompt:
        return ToolPrompt(self._layout, self._tokenizer, self._response_template)

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        images: Sequence[CheckedImage],
        limit: int,
        options: TemplateOptions,
    ) -> list[int]:
        messages, tools = [*map(with_json_calls, messages)], [*map(as_function, tools)]
        laid = self._lay_out(messages, tools, options)
        text = "".join(item for item in laid if isinstance(item, str))
        salt = options.cache_salt
        check_size("messages", text, limit, lambda part: self._plain.encode([part], salt))
        runs = self._split(laid)
        guarded = self._guard(runs, messages, tools, options)
        if spelled := _tokens(guarded) != _tokens(runs):  # the request spells a token, and it must stay text
            runs = guarded
            text = "".join(piece for run in runs if isinstance(run, list) for piece in run if isinstance(piece, str))
            check_size("messages", text, limit, lambda part: self._reserving.encode([part], salt))
        if self._rule and images:
            check_images_fit(self._rule, images, limit)
            runs = self._with_images(runs, self._rule, images)
        encoded = ([run] if isinstance(run, int) else self._encode(run, spelled, salt) for run in runs)
        return list(itertools.chain.from_iterable(encoded))

    def _lay_out(self, messages: Sequence[Message], tools: Sequence[Tool], options: TemplateOptions) -> list[str | int]:
        layout, described = self._layout, list[Json]()
        template = layout if isinstance(layout, ChatTemplate) else None
        if options.continues:  # the prompt is cut where this shows up
            end = secrets.token_hex(16)
            messages = [*messages[:-1], joined(messages[-1], messages[-1], end)]
        if options.documents and not (template and template.takes_documents):
            listing = "\n".join(json.dumps(each, ensure_ascii=False) for each in options.documents)
            takes_system = layout.takes_system if isinstance(layout, ChatTemplate) else bool(layout.system)
            messages = instructed(messages, _DOCUMENTS % listing, takes_system)
        if has_tools(messages, tools):
            messages, described = self.tools.arrange(messages, tools)
        if any(each.role in SYSTEM_ROLES for each in messages[1:]) and not (template and template.takes_late_system):
            messages = messages if template and template.takes_user_after_result else behind_results(messages)
            messages = [*with_one_system_message(messages)]
        if isinstance(layout, ChatTemplate):
            laid: list[str | int] = [layout.render(messages, described, options)]
        else:
            laid = lay_out(layout, messages, self._rule.written if self._rule else "", options.opens_answer)
        return _cut_at(end, laid) if options.continues else laid

    def _split(self, laid: Sequence[str | int], flag: str = "") -> list[Run]:
        return [item if isinstance(item, int) else self._controls.split(item, flag) for item in laid]

    def _guard(
        self, runs: list[Run], messages: Sequence[Message], tools: Sequence[Tool], options: TemplateOptions
    ) -> list[Run]:
        """The same prompt, with only those of its control tokens in which the request has no part."""
        flagger = Flagger(set(_tokens(runs)), self._controls.of_an_answer)
        messages, tools = [*map(flagger.message, messages)], [*map(flagger.tool, tools)]
        options = flagger.options(options)
        return self._split(self._lay_out(messages, tools, options), flagger.flag) if flagger.has_flagged else runs

    def _with_images(self, runs: list[Run], rule: ImageRule, images: Sequence[CheckedImage]) -> list[Run]:
        spelled = iter(spell_images(rule, sum(token.text == rule.placeholder for token in _tokens(runs)), images))

        def expanded(piece: Piece) -> list[Piece]:
            is_image = isinstance(piece, AddedToken) and piece.text == rule.placeholder
            return self._controls.split(next(spelled)) if is_image else [piece]

        return [run if isinstance(run, int) else [each for piece in run for each in expanded(piece)] for run in runs]

    def _encode(self, run: list[Piece], spelled: bool, salt: str | None) -> list[int]:
        texts = [piece if isinstance(piece, str) else piece.text for piece in run]
        # A template has the markers. One that writes images is a processor's, which may leave BOS to the tokenizer.
        opening = texts[0] or "".join(texts[1:2])
        of_processor = isinstance(self._layout, ChatTemplate) and self._layout.writes_images
        add_markers = of_processor and self._has_markers and (not self._bos or opening != self._bos)
        if not spelled:
            ids = self._tokenizer.encode("".join(texts), True) if add_markers else self._plain.encode(run, salt)
            # A normalizer, or the vocabulary itself, can make a control token of text that does not spell it.
            markers = self._tokenizer.encode("", add_markers)
            expected = Counter([*markers, *(token.id for token in _tokens([run]))])
            found = (
                token for token in filter(self._controls.ids.__contains__, ids) if token != self._tokenizer.unknown_id
            )
            if Counter(found) <= expected:
                return ids
        return self._controls.encode(run, True) if add_markers else self._reserving.encode(run, salt)


def has_tools(messages: Sequence[Message], tools: Sequence[Tool]) -> bool:
    return bool(tools) or any(message.tool_calls or message.tool_call_id for message in messages)


def _cut_at(end: str, laid: Sequence[str | int]) -> list[str | int]:
    for index, item in enumerate(laid):
        if isinstance(item, str) and end in item:
            return [*laid[:index], *filter(None, [item.partition(end)[0]])]
    raise InvalidArgumentError(
        "continue_final_message is set, and the chat template leaves out the last message's text",
        param="continue_final_message",
    )


def _spelling(pieces: Sequence[Piece]) -> str:
    return "".join(piece if isinstance(piece, str) else piece.text for piece in pieces)


def _tokens(runs: Sequence[Run]) -> list[AddedToken]:
    return [piece for run in runs if isinstance(run, list) for piece in run if isinstance(piece, AddedToken)]


def _control_tokens(card: ModelCard, tokenizer: Tokenizer, layout: ChatTemplate | ChatFormat) -> ControlTokens:
    used, written = [*card.eos_token_ids], [_ALWAYS_WRITTEN, *card.special_tokens.values()]
    if isinstance(layout, ChatTemplate):
        written.append(layout.vocabulary)
    else:
        written.append(parts := " ".join(part for part in astuple(layout) if isinstance(part, str)))
        used += map(int, re.findall(r"\{(\d+)\}", parts))
    if card.infilling:
        used += (card.infilling.prefix, card.infilling.suffix, card.infilling.middle)
    if not (rule := card.image_rule):
        return ControlTokens(tokenizer, " ".join(written), used)
    written += (rule.written, rule.spell(1, 1))  # a square has the largest grid
    return ControlTokens(tokenizer, " ".join(written), used, [AddedToken(id=rule.token_id, text=rule.token)])
