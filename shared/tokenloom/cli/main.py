"""Parses the command line, runs a subcommand, and turns expected failures into one line."""

import argparse
import os
import sys
import textwrap
import tomllib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from tokenloom.cli import bench, chat, generate, models, serve, status
from tokenloom.errors import StartupError, TokenloomError
from tokenloom.flags import Command, add_flags, options_of, read_flags
from tokenloom.serving.lifecycle import report_error

_COMMANDS = "tokenloom.commands"

_FIRST_STEPS = """\
Start with `tokenloom serve`, then run `tokenloom chat` in another terminal.
`tokenloom COMMAND --help` has each command's options."""
_VARIABLES = "An option can also be set by the environment variable in brackets."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message}; see `{self.prog} --help`")


def _distribution(group: str = _COMMANDS) -> tuple[str, Iterable[metadata.EntryPoint]]:
    """The version and the entry points, as installed, or as a bare checkout declares them."""
    try:
        return metadata.version("tokenloom"), metadata.entry_points(group=group)
    except metadata.PackageNotFoundError:
        project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
        declared = project["entry-points"][group].items()
        return project["version"], [metadata.EntryPoint(name, value, group) for name, value in declared]


def provided(group: str, name: str) -> Any:
    """What router or worker lends to a command of the other, which may not import it."""
    return {entry.name: entry for entry in _distribution(group)[1]}[name].load()


def commands() -> dict[str, Command]:
    """The router's and the worker's commands arrive as entry points, since this package may not import them."""
    servers = {entry.name: entry.load() for entry in _distribution()[1]}
    clients = {"generate": generate.COMMAND, "chat": chat.COMMAND, "status": status.COMMAND, "bench": bench.COMMAND}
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
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add_flags(subparser, *command.groups)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    known = commands()
    parser = _Parser(
        prog="tokenloom",
        description="An LLM inference server, and its clients.",
        epilog=_FIRST_STEPS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"tokenloom {_distribution()[0]}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in known.items():
        _add_command(subparsers, name, command)
    try:
        given, unknown = parser.parse_known_args(sys.argv[1:] or ["--help"])
        if unknown:
            subparsers.choices[given.command].error(f"unrecognized arguments: {' '.join(unknown)}")
        command = known[given.command]
        command.run(*(read_flags(group, given) for group in command.groups))
    except TokenloomError as error:
        sys.exit(report_error(error))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as after `| head`; the second line keeps Python from complaining at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
