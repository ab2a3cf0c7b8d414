"""`tokenloom embed` and `tokenloom rerank`: the vectors of a file's texts, or their order for a query."""

from __future__ import annotations

import json
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from tokenloom.cli.target import Target, connect
from tokenloom.cli.text_file import Text, read_texts
from tokenloom.config.flags import Command, integer, option
from tokenloom.documents import encoding_name
from tokenloom.errors import InvalidArgumentError, ResourceExhaustedError, StartupError, TokenloomError

if TYPE_CHECKING:
    from tokenloom.client import Client

T = TypeVar("T")
Row = dict[str, Any]

_BATCH_TEXTS, _BATCH_CHARACTERS = 256, 1 << 20
_REQUESTS_AT_ONCE = 4
_INDEXED = re.compile(r"(?:texts|documents)\[(\d+)\]")
_count = integer(1, 2**31 - 1)


@dataclass(frozen=True)
class Texts:
    input: str | None = option(
        None, "A file of texts: one a line, or JSON records. - is standard input.", metavar="FILE"
    )
    input_encoding: str | None = option(
        None, "The encoding of --input, such as cp1252. Unset: UTF-8, UTF-16 or UTF-32.", encoding_name, "NAME"
    )
    text_key: str = option("text", "Where a JSON record has its text.", metavar="KEY")

    def read(self) -> list[Text]:
        assert self.input is not None
        return read_texts(self.input, self.input_encoding, self.text_key)


@dataclass(frozen=True)
class Asking:
    model: str | None = option(None, "The model to ask. Needed only if several do this task.", metavar="NAME")
    prompt_name: str | None = option(
        None, "One of the model's prompts, such as query; `tokenloom status` lists them.", metavar="NAME"
    )
    prefix: str | None = option(None, "A prompt of your own, such as 'passage: '.", metavar="TEXT")
    truncate: bool = option(False, "Cut what is longer than the model's context, in place of refusing it.")

    def options(self) -> dict[str, Any]:
        if self.prefix is not None and self.prompt_name is not None:
            raise StartupError("give only one of --prompt-name and --prefix")
        return {"model": self.model, "prompt_name": self.prompt_name, "prompt": self.prefix, "truncate": self.truncate}


@dataclass(frozen=True)
class Embedding:
    text: str | None = option(None, "One text to embed, in place of --input.", metavar="TEXT", positional=True)
    dimensions: int | None = option(None, "Shorten each vector to this. Unset: the model's.", _count, "N")


@dataclass(frozen=True)
class Reranking:
    query: str | None = option(None, "What the texts of --input are ranked for.", metavar="QUERY", positional=True)
    top_n: int | None = option(None, "Print only the best so many. Unset: all.", _count, "N")


def _embed(given: Embedding, file: Texts, asking: Asking, target: Target) -> None:
    """A text that is refused gets a line with the error, and the rest go on."""
    from rich.console import Console
    from rich.progress import Progress

    if (given.text is None) == (file.input is None):
        raise StartupError("embed needs a TEXT or --input FILE, and not both; see `tokenloom embed --help`")
    texts = file.read() if given.text is None else [Text("TEXT", given.text, {"text": given.text})]
    options, console = asking.options() | {"dimensions": given.dimensions}, Console(stderr=True)
    bar = Progress(console=console, redirect_stdout=False, disable=not console.is_terminal or sys.stdout.isatty())
    task, threads, failures = bar.add_task("texts", total=len(texts)), ThreadPoolExecutor(_REQUESTS_AT_ONCE), []
    with connect(target) as client, bar:
        try:
            for rows, refusals in threads.map(partial(_embed_batch, client, options), _batches(texts)):
                _print(rows)
                failures += refusals
                bar.advance(task, len(rows))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
    if failures:
        raise TokenloomError(f"{len(failures)} of {len(texts)} texts failed; the first: {failures[0]}")


def _embed_batch(client: Client, options: dict[str, Any], texts: Sequence[Text]) -> tuple[list[Row], list[str]]:
    """The rows, and the errors among them."""
    rows, refusals = [dict(each.record) for each in texts], list[str]()
    left = list(range(len(texts)))
    while left:
        try:
            response = _patiently(partial(client.embed, [texts[index].text for index in left], **options))
        except InvalidArgumentError as error:
            if not (named := _INDEXED.fullmatch(error.param or "")):
                raise
            index = left.pop(int(named[1]))
            rows[index].pop("embedding", None)  # of an earlier run
            rows[index]["error"] = _reworded(error, texts[index])
            refusals.append(rows[index]["error"])
            continue
        for index, embedding in zip(left, response.embeddings, strict=True):
            rows[index]["embedding"] = embedding.values[:]
        break
    return rows, refusals


def _rerank(given: Reranking, file: Texts, asking: Asking, target: Target) -> None:
    if not given.query or file.input is None:
        raise StartupError("rerank needs a QUERY and --input FILE; see `tokenloom rerank --help`")
    texts, options, scored = file.read(), asking.options(), list[tuple[float, Text]]()
    with connect(target) as client:
        for batch in _batches(texts):
            try:
                response = _patiently(partial(client.rerank, given.query, [each.text for each in batch], **options))
            except InvalidArgumentError as error:
                if named := _INDEXED.fullmatch(error.param or ""):
                    raise InvalidArgumentError(_reworded(error, batch[int(named[1])])) from None
                raise
            scored += [(each.relevance_score, batch[each.index]) for each in response.results]
    best = sorted(scored, key=lambda each: -each[0])[: given.top_n]
    _print([text.record | {"relevance_score": score} for score, text in best])


def _batches(texts: Sequence[Text]) -> Iterator[Sequence[Text]]:
    start = size = 0
    for index, each in enumerate(texts):
        if index - start == _BATCH_TEXTS or (size and size + len(each.text) > _BATCH_CHARACTERS):
            yield texts[start:index]
            start, size = index, 0
        size += len(each.text)
    yield texts[start:]


def _patiently(call: Callable[[], T]) -> T:
    while True:
        try:
            return call()
        except ResourceExhaustedError as error:
            if not error.retry_after:
                raise
            time.sleep(error.retry_after)


def _reworded(error: InvalidArgumentError, text: Text) -> str:
    """With the file's place and the command's flag, for the request's fields."""
    message = str(error).replace(error.param or "", text.place, 1)
    return re.sub(r"(limit max_tokens_per_doc, )?or set truncate to true", "or give --truncate", message)


def _print(rows: Sequence[Row]) -> None:
    lines = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows)
    sys.stdout.buffer.write(lines.encode(errors="replace"))  # UTF-8, whatever the locale
    sys.stdout.buffer.flush()


EMBED = Command(
    "Ask a running server for the vector of a text, or of each in a file, and print JSON Lines.",
    (Embedding, Texts, Asking, Target),
    _embed,
    examples=("'How do cats purr?'", "--input passages.txt --truncate > vectors.jsonl"),
)
RERANK = Command(
    "Ask a running server to rank a file's texts for a query, and print them as JSON Lines, best first.",
    (Reranking, Texts, Asking, Target),
    _rerank,
    examples=("'How do cats purr?' --input passages.txt --top-n 3",),
)
