"""Parses the command line, runs a subcommand, and turns expected failures into one line."""

import argparse
import io
import os
import sys
import textwrap
from collections.abc import Sequence
from typing import Any, NoReturn

from tokenloom.cli import bench, chat, generate, models, retrieval, serve, status
from tokenloom.cli.entry_points import entry_points, version
from tokenloom.cli.launch_line import CONFIG, CONFIG_HELP, LaunchLine
from tokenloom.config.engine import EngineOptions
from tokenloom.config.flags import Command, add_flags, options_of, read_flags
from tokenloom.config.router import RouterOptions
from tokenloom.errors import StartupError, TokenloomError
from tokenloom.serving.lifecycle import report_error

_FIRST_STEPS = """\
Start with `tokenloom serve`, then run `tokenloom chat` in another terminal.
`tokenloom COMMAND --help` has each command's options."""
_VARIABLES = "An option can also be set by the environment variable in brackets."


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)  # flags and names stay whole


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message}; see `{self.prog} --help`")


def commands() -> dict[str, Command]:
    servers = {entry.name: entry.load() for entry in entry_points("tokenloom.commands")}
    clients = {"generate": generate.COMMAND, "chat": chat.COMMAND, "embed": retrieval.EMBED, "rerank": retrieval.RERANK}
    clients |= {"status": status.COMMAND, "bench": bench.COMMAND}
    return {"serve": serve.COMMAND, **servers, "models": models.COMMAND, **clients}


def _add_command(subparsers: Any, name: str, command: Command) -> None:
    options = [option for group in command.groups for option in options_of(group)]
    usage = [
        "%(prog)s",
        *(["[options]"] if options else ()),
        *(f"[{each.flag}]" for each in options if each.positional),
    ]
    examples = "".join(f"\n  tokenloom {name} {example}".rstrip() for example in command.examples)
    subparser = subparsers.add_parser(
        name,
        help=command.help,
        usage=" ".join(usage),
        description=textwrap.fill(command.help, 79) + (examples and f"\n\nexamples:{examples}"),
        epilog=_VARIABLES if options else None,
        formatter_class=_Formatter,
        allow_abbrev=False,
    )
    add_flags(subparser, *command.groups)
    if _is_launch(command):
        subparser.add_argument(CONFIG, metavar="FILE", help=CONFIG_HELP)


def _is_launch(command: Command) -> bool:
    """Whether it takes a server's options."""
    return EngineOptions in command.groups or RouterOptions in command.groups


def parse(arguments: Sequence[str]) -> tuple[Command, list[Any]]:
    """The command, and the value of each of its groups of options."""
    known = commands()
    parser = _Parser(
        prog="tokenloom",
        description="An LLM inference server, and its clients.",
        epilog=_FIRST_STEPS,
        formatter_class=_Formatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"tokenloom {version()}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in known.items():
        _add_command(subparsers, name, command)
    if arguments and arguments[0] in known and _is_launch(known[arguments[0]]):
        line = LaunchLine.of(known[arguments[0]])
        arguments = [arguments[0], *line.translate(arguments[1:])]
        line.adopt_variables(os.environ)
        for note in line.notes:
            print(f"tokenloom: {note}", file=sys.stderr)
    given, unknown = parser.parse_known_args(arguments or ["--help"])
    command = known[given.command]
    if unknown:
        advice = "models go side by side" if given.command == "serve" else "a value with spaces needs quotes"
        words = [word + LaunchLine.of(command).hint(word) if word.startswith("-") else word for word in unknown]
        words += [] if unknown[0].startswith("-") else [f"({advice})"]
        subparsers.choices[given.command].error(f"unrecognized arguments: {' '.join(words)}")
    return command, [read_flags(group, given, os.environ) for group in command.groups]


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write any character, whatever the locale
        sys.stdout.reconfigure(encoding=sys.stdout.encoding if sys.stdout.isatty() else "utf-8", errors="replace")
    try:
        command, options = parse(sys.argv[1:])
        command.run(*options)
    except TokenloomError as error:
        sys.exit(report_error(error))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as after `| head`; the second line keeps Python from complaining at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
