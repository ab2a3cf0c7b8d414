"""Parses the command line, runs a subcommand, and turns expected failures into one line."""

import argparse
import os
import sys
import tomllib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from tokenloom.cli import bench, chat, generate, models, serve, status
from tokenloom.errors import StartupError, TokenloomError
from tokenloom.flags import Command, add_flags, read_flags
from tokenloom.serving.lifecycle import report_error

_COMMANDS = "tokenloom.commands"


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


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    known = commands()
    parser = _Parser(prog="tokenloom", description="An LLM inference server, and its clients.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"tokenloom {_distribution()[0]}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in known.items():
        subparser = subparsers.add_parser(name, help=command.help, description=command.help, allow_abbrev=False)
        add_flags(subparser, *command.groups)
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
