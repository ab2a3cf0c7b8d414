"""Runs a file's prompts at once, and prints their answers as JSON Lines in the file's order."""

import asyncio
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from tokenloom.cli.prompt_file import Entry
from tokenloom.cli.target import Target
from tokenloom.client import AsyncClient
from tokenloom.errors import ResourceExhaustedError, TokenloomError, UnauthenticatedError, UnavailableError
from tokenloom.protocol.tokens import FinishReason

Row = dict[str, Any]


async def run_batch(
    entries: Sequence[Entry], options_of: Callable[[Entry], dict[str, Any]], concurrency: int, target: Target
) -> None:
    """A prompt that fails gets a line with the error, and the rest go on. Without a server the run ends."""
    early: dict[int, Row] = {}  # done, behind one that is not
    failures: dict[int, str] = {}
    printed = tokens = 0
    console, start = Console(stderr=True), time.monotonic()
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    # Answers pass above the bar if both go to the terminal, and are otherwise left alone.
    bar = Progress(*columns, console=console, redirect_stdout=False, disable=not console.is_terminal)
    shared = console.is_terminal and sys.stdout.isatty()
    task = bar.add_task("prompts", total=len(entries))

    async def work_through(client: AsyncClient, queue: Iterator[tuple[int, Entry]]) -> None:
        nonlocal printed, tokens
        for index, entry in queue:
            row = early[index] = _asked(entry) | await _answer(client, options_of(entry))
            tokens += row.get("completion_tokens", 0)
            if "error" in row:
                failures[index] = f"{entry.place}: {row['error']}"
            failed = f", {len(failures)} failed" if failures else ""
            speed = tokens / (time.monotonic() - start)
            bar.update(task, advance=1, description=f"prompts{failed}, {speed:.0f} tokens/s")
            while printed in early:
                line = json.dumps(early.pop(printed), ensure_ascii=False)
                if shared:
                    console.out(line, highlight=False)
                else:
                    sys.stdout.buffer.write(f"{line}\n".encode(errors="replace"))  # UTF-8, whatever the locale
                    sys.stdout.buffer.flush()
                printed += 1

    async with AsyncClient(target.address, api_key=target.api_key, tls=target.client_tls()) as client:
        queue = enumerate(entries)
        workers = [asyncio.create_task(work_through(client, queue)) for _ in entries[:concurrency]]
        try:
            with bar:
                await asyncio.gather(*workers)
        except TokenloomError as error:
            raise type(error)(f"{error}; the output ends before {entries[printed].place}") from None
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)
    if failures:
        raise TokenloomError(f"{len(failures)} of {len(entries)} prompts failed, first {failures[min(failures)]}")


def _asked(entry: Entry) -> Row:
    if isinstance(entry.content, str):
        return entry.labels | {"prompt": entry.content}
    return entry.labels | {"messages": [{"role": each.role, "content": each.content} for each in entry.content]}


async def _answer(client: AsyncClient, options: dict[str, Any]) -> Row:
    while True:
        try:
            response = await client.generate(**options)
            break
        except (UnavailableError, UnauthenticatedError):
            raise
        except TokenloomError as error:
            if not isinstance(error, ResourceExhaustedError) or not error.retry_after:
                return {"error": str(error)}
            await asyncio.sleep(error.retry_after)
    choices = [
        {"answer": each.text, "finish_reason": FinishReason(each.finish_reason).name.lower()}
        | ({"reasoning": each.reasoning} if each.reasoning else {})
        for each in response.choices
    ]
    return {
        **choices[0],
        **({"choices": choices} if len(choices) > 1 else {}),
        "prompt_tokens": response.usage.prompt_tokens,
        "completion_tokens": response.usage.completion_tokens,
        "seed": response.seed,
    }
