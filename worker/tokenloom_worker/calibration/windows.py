"""Draws the token sequences to calibrate on, and others to measure on."""

import itertools
import logging
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Protocol

from tokenloom.cli.entry_points import provided
from tokenloom.errors import InvalidArgumentError, StartupError
from tokenloom.protocol.request import Message
from tokenloom.protocol.tokens import ModelCard
from tokenloom_worker.calibration.documents import Document
from tokenloom_worker.calibration.options import QuantizeOptions
from tokenloom_worker.models.spec import ModelSpec
from tokenloom_worker.text.files import TextFiles

log = logging.getLogger(__name__)

Window = tuple[int, ...]
_PASSAGE = 16  # characters for each token of a window: a few windows' worth


class Encoder(Protocol):
    def encode(
        self, prompt: str | None, messages: Sequence[Message], limit: int, add_special_tokens: bool = True
    ) -> list[int]: ...


def open_encoder(name: str, spec: ModelSpec, text: TextFiles) -> Encoder:
    """The router's, so that calibration sees the ids that serving will."""
    if not text.tokenizer and not text.sentencepiece:
        raise StartupError(f"{name} has no tokenizer to read the text with; name one with --tokenizer")
    card = ModelCard(
        **text.as_fields(),
        name=name,
        max_model_len=spec.max_positions,
        vocab_size=spec.vocab_size,
        fingerprint="",
        dtype="",
        device="",
        kernels="",
        reproducible=False,
        max_batch_size=1,
    )
    encoder: Encoder = provided("tokenloom.text", "encoder")(card)
    return encoder


def draw_windows(
    documents: Sequence[Document], encoder: Encoder, spec: ModelSpec, options: QuantizeOptions
) -> tuple[list[Window], list[Window]]:
    """Those to calibrate on, and those held out. The same file gives the same windows."""
    size, wanted = min(options.window, spec.max_positions), options.calibration_tokens + options.held_out_tokens
    passages = [passage for document in documents for passage in _passages(document, _PASSAGE * size)]
    random.Random(0).shuffle(passages)
    drawn: dict[Window, None] = {}  # each once, or a repeated record would be on both sides
    total = 0
    for window in _windows(passages, encoder, spec, size):
        if total >= wanted and len(drawn) > 1:
            break
        total += 0 if window in drawn else len(window)
        drawn[window] = None
    if len(drawn) < 2:
        raise StartupError(
            f"{options.text} has {total} tokens, too few to hold some out for measuring; "
            f"give more text (about {wanted} tokens), or a smaller --window"
        )
    if total < wanted:
        log.warning("%s has only %d of the %d tokens wanted, so the result may be worse", options.text, total, wanted)
    windows, held = list(drawn), options.held_out_tokens * min(1, total / wanted)
    first = next(count for count, tokens in enumerate(itertools.accumulate(map(len, windows)), 1) if tokens >= held)
    first = min(first, len(windows) - 1)
    return windows[first:], windows[:first]


def _passages(document: Document, length: int) -> Iterator[Document]:
    """So that a long text is sampled all over, and only what is drawn is tokenized."""
    text, start = document.content, 0
    while isinstance(text, str) and len(text) - start > length:
        breaks = (text.rfind(space, start + length // 2, start + length) for space in ("\n", " "))
        end = next((at + 1 for at in breaks if at >= 0), start + length)
        yield Document(document.place, text[start:end])
        start = end
    yield Document(document.place, text[start:])


def _windows(passages: Sequence[Document], encoder: Encoder, spec: ModelSpec, size: int) -> Iterator[Window]:
    """Each opens as a prompt does, since models park their attention on the first token."""
    markers, sample = (encoder.encode(text, (), size) for text in ("", "a"))
    opening = [
        ours for ours, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(markers, sample, strict=False))
    ]
    closing = markers[len(opening) :] if spec.open_prompt else []
    for passage in passages:
        tokens = _encode(passage, encoder)
        tokens = tokens[len(opening) :] if tokens[: len(opening)] == opening else tokens
        if (largest := max(tokens, default=0)) >= spec.vocab_size:
            raise StartupError(f"{passage.place} has token {largest}, but the model has only {spec.vocab_size}")
        room = size - len(opening) - len(closing)
        for start in range(0, len(tokens) - 1, room):
            run = tokens[start : start + room]
            # Tokens of an open prompt see those after them, so the prompt ends in time to leave some to predict.
            middle = closing if closing and closing[-1] not in run else []
            yield (*opening, *run[: len(run) // 2], *middle, *run[len(run) // 2 :])


def _encode(passage: Document, encoder: Encoder) -> list[int]:
    content, unlimited = passage.content, sys.maxsize
    try:
        if isinstance(content, str):
            return encoder.encode(content, (), unlimited, False)
        if content[-1].role != "assistant" or len(content) == 1:
            return encoder.encode(None, content, unlimited)
        return encoder.encode(None, content[:-1], unlimited) + encoder.encode(content[-1].content, (), unlimited, False)
    except InvalidArgumentError as error:
        reason = str(error).replace("send a prompt, or start the server with", "give plain text, or")
        raise StartupError(f"{passage.place} cannot be tokenized: {reason}") from None
