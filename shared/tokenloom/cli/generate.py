"""`tokenloom generate`: the answer to one prompt, or to each in a file."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, cast

from tokenloom.cli.asking import Opening, Reply, Settings, note, typed, with_images
from tokenloom.cli.target import Target, connect
from tokenloom.config.flags import Command, integer, option, port_number
from tokenloom.documents import Content, encoding_name, read_text
from tokenloom.errors import StartupError


@dataclass(frozen=True)
class Prompts:
    prompt: str | None = option(
        None, "The text to continue; - reads standard input.", metavar="PROMPT", positional=True
    )
    input: str | None = option(
        None,
        "Answer each prompt in this file (one a line, JSON, or an OpenAI batch; - is standard input), as JSON Lines.",
        metavar="FILE",
    )
    input_encoding: str | None = option(
        None, "The encoding of --input, such as cp1252. Unset: UTF-8, UTF-16 or UTF-32.", encoding_name, "NAME"
    )
    output: str | None = option(
        None, "Add the answers to --input to this file, and skip those that it has. Unset: print them.", metavar="FILE"
    )
    concurrency: int = option(64, "Prompts of --input that run at once.", integer(1, 65536), "N")
    chat: bool = option(
        False, "Send a prompt as a user's message, through the chat template. --system and --image do so too."
    )


@dataclass(frozen=True)
class Server:
    serve: str | None = option(
        None, "Load this model for this run, in place of asking --address.", metavar="MODEL", heading="connection"
    )
    serve_config: str | None = option(None, "A YAML file of `serve`'s flags, for --serve.", metavar="FILE")
    http_port: int = option(8000, "The router's HTTP port, for an OpenAI batch file.", port_number, "PORT")

    @contextlib.contextmanager
    def reach(self, target: Target) -> Iterator[tuple[Target, int]]:
        """The router to ask, and its HTTP port."""
        if not self.serve:
            yield target, self.http_port
            return
        from tokenloom.cli.private_server import private_server

        with private_server(self.serve, self.serve_config) as started:
            yield started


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


def _generate(
    given: Prompts, opening: Opening, settings: Settings, shape: Shape, server: Server, target: Target
) -> None:
    if (given.prompt is None) == (given.input is None):
        raise StartupError("generate needs a PROMPT or --input FILE, and not both; see `tokenloom generate --help`")
    if given.output and given.input is None:
        raise StartupError("--output is for the answers to --input")
    if server.serve_config and not server.serve:
        raise StartupError("--serve-config is for the model of --serve; name that model too")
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
        from tokenloom.cli.openai_batch import BatchRequest, run_openai_batch
        from tokenloom.cli.prompt_file import Entry, read_prompts

        entries = read_prompts(given.input, given.input_encoding)
        is_batch = isinstance(entries[0], BatchRequest)
        if is_batch and (system or images or constraint or settings != Settings()):
            raise StartupError(
                "an OpenAI batch file's bodies hold all of their settings; leave out the flags for those"
            )
        with server.reach(target) as (target, http_port), connect(target):
            shared = given.output, given.concurrency, target
            if is_batch:
                uvloop.run(run_openai_batch(cast(list[BatchRequest], entries), *shared, http_port))
            else:
                uvloop.run(
                    run_batch(cast(list[Entry], entries), lambda each: request(each.content, each.settings), *shared)
                )
        return
    text, reply = typed(sys.stdin.read) if given.prompt == "-" else given.prompt or "", Reply()
    with server.reach(target) as (target, _), connect(target) as client:
        reply.show(client.stream(**request(text, {})))
    if reply.cut and constraint:
        note(f"[cut at the limit of {reply.tokens} tokens, so the answer may not conform]")


COMMAND = Command(
    "Ask a running server to continue a prompt, or each prompt in a file.",
    (Prompts, Opening, Settings, Shape, Server, Target),
    _generate,
    examples=(
        "'Once upon a time' --max-tokens 50",
        "--chat 'Is the sky blue?' --regex 'Yes|No'",
        "--chat --input prompts.txt > answers.jsonl",
        "--serve ./my-model --input batch.jsonl --output answers.jsonl",
    ),
)
