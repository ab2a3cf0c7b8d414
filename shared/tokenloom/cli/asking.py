"""What `generate` and `chat` share: the options of a request, and how its answer is shown."""

from __future__ import annotations

import contextlib
import re
import sys
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tokenloom.config.flags import integer, number, option
from tokenloom.errors import InvalidArgumentError, StartupError

if TYPE_CHECKING:
    from tokenloom.client import Message
    from tokenloom.v1.inference_pb2 import GenerateResponse

_count = integer(0, 2**31 - 1)
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them


def _seed(text: str) -> int | None:
    return None if text == "-1" else integer(-(2**63), 2**63 - 1)(text)


@dataclass(frozen=True)
class Settings:
    model: str | None = option(None, "The model to ask. Needed only if the router has several.", metavar="NAME")
    adapter: str | None = option(None, "One of the model's adapters; `tokenloom status` lists them.", metavar="NAME")
    max_tokens: int | None = option(
        None, "Most tokens in an answer. Unset: until the context is full.", _count, "N", heading="sampling"
    )
    temperature: float | None = option(
        None, "Higher is more random; 0 always takes the likeliest token. Unset: the model's.", number, "T"
    )
    top_p: float | None = option(None, "Draw from the likeliest tokens, up to this total probability.", number, "P")
    top_k: int | None = option(None, "Draw from this many of the likeliest tokens.", _count, "K")
    seed: int | None = option(None, "The same seed gives the same answer. Unset, or -1: a random one.", _seed, "N")
    stop: tuple[str, ...] = option((), "End the answer before this text. May be repeated.", metavar="TEXT")
    reasoning_effort: str | None = option(
        None, "How much a model reasons: none, low, medium, high or max. Unset: the model's.", metavar="LEVEL"
    )
    reasoning_budget: int | None = option(None, "Most tokens of reasoning; then the model must answer.", _count, "N")


@dataclass(frozen=True)
class Opening:
    system: str | None = option(None, "A system message to open with.", metavar="TEXT")
    image: tuple[str, ...] = option(
        (),
        "A PNG, JPEG or WebP file for the first message: before its text, or where that has [FILE]. May be repeated.",
        metavar="FILE",
    )

    def messages(self) -> list[Message]:
        return [{"role": "system", "content": self.system}] if self.system else []

    def images(self) -> list[tuple[str, bytes]]:
        """Each with the way in which a message names it."""
        try:
            return [(f"[{path}]", Path(path).expanduser().read_bytes()) for path in self.image]
        except OSError as error:
            raise StartupError(f"--image is {error.filename!r}, which cannot be read: {error.strerror}") from None


def with_images(text: str, images: Sequence[tuple[str, bytes]]) -> str | list[str | bytes]:
    """A message's content. An image takes the place of its name, or else goes first."""
    if not images:
        return text
    named = dict(images)
    pieces = re.split(f"({'|'.join(map(re.escape, named))})", text)
    first = [data for name, data in images if name not in pieces[1::2]]
    return [*first, *(named[piece] if index % 2 else piece for index, piece in enumerate(pieces) if piece)]


class Reply:
    """Prints an answer as it comes. What came before an interruption stays in it.

    Reasoning goes to standard error, so that a pipe gets the answer alone.
    """

    def __init__(self) -> None:
        self.text = self.reasoning = ""
        self.tokens = 0
        self.cut = False  # by max_tokens or by the context's end
        self.tokens_per_second = 0.0  # after the first message

    def show(self, responses: Generator[GenerateResponse, None, None]) -> None:
        from tokenloom.v1.inference_pb2 import FINISH_REASON_LENGTH

        on_terminal, first = sys.stdout.isatty(), None
        try:
            with contextlib.closing(responses):
                for choice in (choice for response in responses for choice in response.choices):
                    if choice.reasoning:
                        note(_CONTROLS.sub("", choice.reasoning), end="")
                    self.reasoning += choice.reasoning
                    if self.reasoning and choice.text and not self.text:
                        note("\n")
                    self.text += choice.text
                    self.tokens += len(choice.token_ids)
                    self.cut = choice.finish_reason == FINISH_REASON_LENGTH
                    if first:
                        self.tokens_per_second = (self.tokens - first[0]) / (time.perf_counter() - first[1])
                    first = first or (self.tokens, time.perf_counter())
                    print(_CONTROLS.sub("", choice.text) if on_terminal else choice.text, end="", flush=True)
        finally:
            if self.tokens:
                print()


def typed(read: Callable[[], str]) -> str:
    """Depending on the locale, bytes that are not UTF-8 fail when they are read or when they are sent."""
    try:
        return read().encode().decode("utf-8-sig")
    except UnicodeError:
        raise InvalidArgumentError("the input is not valid UTF-8") from None


def note(text: str, end: str = "\n") -> None:
    """A remark beside the answer, which stays out of a pipe."""
    from rich.console import Console

    Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True).print(text, style="dim", end=end)
