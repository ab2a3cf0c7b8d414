"""`tokenloom generate`: the answer to one prompt, or to each in a file."""

import os
import sys
from dataclasses import asdict, dataclass
from typing import Any

from tokenloom.cli.asking import Opening, Reply, Settings, note, typed, with_images
from tokenloom.cli.target import Target, connect
from tokenloom.config.flags import Command, integer, option
from tokenloom.documents import Content, encoding_name, read_text
from tokenloom.errors import StartupError


@dataclass(frozen=True)
class Prompts:
    prompt: str | None = option(
        None, "The text to continue; - reads standard input.", metavar="PROMPT", positional=True
    )
    input: str | None = option(
        None,
        "Answer each prompt in this file (one a line, or JSON; - is standard input), and print JSON Lines.",
        metavar="FILE",
    )
    input_encoding: str | None = option(
        None, "The encoding of --input, such as cp1252. Unset: UTF-8, UTF-16 or UTF-32.", encoding_name, "NAME"
    )
    concurrency: int = option(64, "Prompts of --input that run at once.", integer(1, 65536), "N")
    chat: bool = option(
        False, "Send a prompt as a user's message, through the chat template. --system and --image do so too."
    )


@dataclass(frozen=True)
class Shape:
    json_schema: str | None = option(
        None, "The answer is JSON that fits this JSON Schema.", metavar="JSON|FILE", heading="structured output"
    )
    regex: str | None = option(None, "The whole answer matches this regular expression.", metavar="PATTERN")
    grammar: str | None = option(None, "The answer follows this Lark or GBNF grammar.", metavar="TEXT|FILE")

    def constraint(self) -> dict[str, str]:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        if len(given) > 1:
            raise StartupError("give only one of --json-schema, --regex and --grammar")
        for name, sign in (("json_schema", "{"), ("grammar", ":")):  # every schema and grammar has its sign
            if name in given and (sign not in given[name] or os.path.exists(given[name])):
                given[name] = read_text(given[name], f"--{name.replace('_', '-')}")
        return given


def _generate(given: Prompts, opening: Opening, settings: Settings, shape: Shape, target: Target) -> None:
    if (given.prompt is None) == (given.input is None):
        raise StartupError("generate needs a PROMPT or --input FILE, and not both; see `tokenloom generate --help`")
    system, images, constraint = opening.messages(), opening.images(), shape.constraint()

    def request(content: Content, own: dict[str, Any]) -> dict[str, Any]:
        options = asdict(settings) | ({} if own.keys() & asdict(shape) else constraint) | own
        if not isinstance(content, str):
            messages: list[Any] = [
                {"role": each.role, "content": each.content, "name": each.name, "reasoning": each.reasoning}
                for each in content
            ]
        elif given.chat or system or images:
            messages = [{"role": "user", "content": content}]
        else:
            return options | {"prompt": content}
        if first := next((each for each in messages if each["role"] == "user"), None):
            first["content"] = with_images(first["content"], images)
        has_system = any(each["role"] == "system" for each in messages)
        return options | {"messages": messages if has_system else [*system, *messages]}

    if given.input is not None:
        import uvloop

        from tokenloom.cli.batch import run_batch
        from tokenloom.cli.prompt_file import read_prompts

        entries = read_prompts(given.input, given.input_encoding)
        with connect(target):
            uvloop.run(run_batch(entries, lambda each: request(each.content, each.settings), given.concurrency, target))
        return
    text, reply = typed(sys.stdin.read) if given.prompt == "-" else given.prompt or "", Reply()
    with connect(target) as client:
        reply.show(client.stream(**request(text, {})))
    if reply.cut and constraint:
        note(f"[cut at the limit of {reply.tokens} tokens, so the answer may not conform]")


COMMAND = Command(
    "Ask a running server to continue a prompt, or each prompt in a file.",
    (Prompts, Opening, Settings, Shape, Target),
    _generate,
    examples=(
        "'Once upon a time' --max-tokens 50",
        "--chat 'Is the sky blue?' --regex 'Yes|No'",
        "--chat --input prompts.txt > answers.jsonl",
    ),
)
