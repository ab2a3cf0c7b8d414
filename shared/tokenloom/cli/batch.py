"""Runs a file's prompts at once, and prints their answers as JSON Lines in the file's order."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tokenloom.cli.answer_file import AnswerFile, Row, foreign, stored_rows
from tokenloom.cli.prompt_file import Entry
from tokenloom.cli.target import Target
from tokenloom.client import AsyncClient
from tokenloom.errors import ResourceExhaustedError, TokenloomError, UnauthenticatedError, UnavailableError
from tokenloom.protocol.tokens import FinishReason


async def run_batch(
    entries: Sequence[Entry],
    options_of: Callable[[Entry], dict[str, Any]],
    output: str | None,
    concurrency: int,
    target: Target,
) -> None:
    """A prompt that fails gets a line with the error, and the rest go on. Without a server the run ends."""
    stored = stored_rows(output)
    if len(stored) > len(entries) or not all(
        _asked(entry).items() <= row.items() and row.keys() & {"finish_reason", "error"}
        for entry, row in zip(entries, stored, strict=False)
    ):
        raise foreign(output)
    early: dict[int, Row] = {}  # done, behind one that is not
    failures = {index: row["error"] for index, row in enumerate(stored) if "error" in row}
    printed, answers = len(stored), AnswerFile(output, len(entries), len(stored))

    async def work_through(client: AsyncClient, queue: Iterator[tuple[int, Entry]]) -> None:
        nonlocal printed
        for index, entry in queue:
            row = early[index] = _asked(entry) | await _answer(client, options_of(entry))
            if "error" in row:
                failures[index] = row["error"]
            answers.count(row.get("completion_tokens", 0), "error" in row)
            while printed in early:
                answers.write(early.pop(printed))
                printed += 1

    async with AsyncClient(target.address, api_key=target.api_key, tls=target.client_tls()) as client:
        queue = enumerate(entries[printed:], printed)
        workers = [asyncio.create_task(work_through(client, queue)) for _ in entries[:concurrency]]
        try:
            with answers.opened():
                await asyncio.gather(*workers)
        except (UnavailableError, UnauthenticatedError) as error:
            raise type(error)(f"{error}; the output ends before {entries[printed].place}") from None
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)
    if failures:
        first = min(failures)
        raise TokenloomError(
            f"{len(failures)} of {len(entries)} prompts failed, first {entries[first].place}: {failures[first]}"
        )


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
