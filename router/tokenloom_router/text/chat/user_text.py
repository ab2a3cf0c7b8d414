"""Flags the characters of a request that could end up in a control token, so that they can be found after layout.

A template may join, trim, cut or quote what it is given, so a request can spell a token that none of its texts holds.
But every such token has a request's character at its start or its end, or else a whole text of the request in its
middle. Each of these gets a flag behind it: random digits, which no filter alters and no client can guess.
"""

import json
import re
import secrets
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.request import Message, Tool
from tokenloom.protocol.text_rules import AddedToken
from tokenloom_router.text.chat.options import EFFORTS, TemplateOptions
from tokenloom_router.text.tools.checks import read_object

_THINKING = ("<think>", "</think>")  # templates look for these even where they are no tokens
_SCHEMA_WORDS = {"type", "object", "array", "string", "properties", "required", "items", "enum", "description"}
_KNOWN_WORDS = {*_SCHEMA_WORDS, "title", "text"}  # a template looks for them in tools and documents


class Flagger:
    def __init__(self, tokens: Collection[AddedToken], of_an_answer: Collection[str]) -> None:
        """`tokens` are those in the laid-out prompt. An assistant's own text may hold those `of_an_answer`."""
        self.has_flagged = False
        # Only the first digit is a 9, so digits beside a flag cannot shift it.
        self.flag = "9" + "".join(secrets.choice("012345678") for _ in range(15))
        spellings = [token.text.strip() for token in tokens if token.text.strip() and not token.only_after]
        self._edges = {edge for text in spellings for edge in (text[0], text[-1])}
        self._middles = "\n".join(text[1:-1] for text in spellings).casefold()
        self._of_an_answer = re.compile(f"({'|'.join(map(re.escape, (*of_an_answer, *_THINKING)))})")

    def message(self, message: Message) -> Message:
        text = self._answer if message.role == "assistant" else self._text
        return replace(
            message,
            content=text(message.content),
            parts=[text(part) if isinstance(part, str) else part for part in message.parts],
            name=self._text(message.name),
            reasoning=self._text(message.reasoning),
            tool_call_id=self._text(message.tool_call_id),
            tool_calls=[
                replace(call, id=self._text(call.id), name=self._text(call.name), arguments=self._json(call.arguments))
                for call in message.tool_calls
            ],
        )

    def tool(self, tool: Tool) -> Tool:
        name, description = self._text(tool.name), self._text(tool.description)
        return replace(tool, name=name, description=description, parameters=self._json(tool.parameters))

    def options(self, options: TemplateOptions) -> TemplateOptions:
        """A variable's name is never printed, and a level of effort must stay a word that the template knows."""
        variables = {name: each if each in EFFORTS else self._value(each) for name, each in options.variables.items()}
        return replace(options, variables=variables, documents=[*map(self._value, options.documents)])

    def _text(self, text: str) -> str:
        core = text.strip()
        edges = self._edges | {core[0]} if core and core.casefold() in self._middles else self._edges
        if found := [edge for edge in edges if edge in text]:
            self.has_flagged = True
            return text.translate({ord(edge): edge + self.flag for edge in found})
        return text

    def _answer(self, text: str) -> str:
        pieces = self._of_an_answer.split(text)
        return "".join(piece if index % 2 else self._text(piece) for index, piece in enumerate(pieces))

    def _json(self, text: str) -> str:
        """Its strings are flagged once they are read, since an escape can spell any character."""
        try:
            return json.dumps(self._value(read_object(text, "")))
        except InvalidArgumentError:
            return self._text(text)

    def _value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._value(key): self._value(each) for key, each in value.items()}
        if isinstance(value, list):
            return [*map(self._value, value)]
        return self._text(value) if isinstance(value, str) and value not in _KNOWN_WORDS else value
