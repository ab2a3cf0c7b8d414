"""Declares an option once, as a dataclass field. Its flag, variable, help and docs row follow from that."""

import argparse
import inspect
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from tokenloom.errors import StartupError

T = TypeVar("T")


@dataclass(frozen=True)
class Option:
    name: str
    default: Any
    help: str
    parse: Callable[[str], Any]
    metavar: str
    positional: bool
    secret: bool  # never put on a child's command line, where other users could read it
    protects: bool  # an empty variable is an error, since a mistake in a script must not turn a protection off
    heading: str  # in --help, for this option and those after it in its group

    @property
    def flag(self) -> str:
        return self.metavar if self.positional else "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return f"TOKENLOOM_{self.name.upper()}"

    @property
    def shown_default(self) -> str:
        if isinstance(self.default, bool):
            return "on" if self.default else "off"
        return "" if self.default in (None, (), "") else str(self.default)


def option(
    default: T,
    help: str,
    parse: Callable[[str], Any] = str,
    metavar: str = "",
    positional: bool = False,
    secret: bool = False,
    protects: bool = False,
    heading: str = "",
) -> T:
    """A bool default makes a switch, and a tuple a flag that takes several values."""
    declared = {"help": help, "parse": parse, "metavar": metavar, "positional": positional, "secret": secret}
    return field(default=default, repr=not secret, metadata=declared | {"protects": protects, "heading": heading})


def options_of(group: type) -> Iterator[Option]:
    """A group's own come first, then those of the groups that it extends, in their order."""
    members = {member.name: member for member in fields(group)}
    names = dict.fromkeys(name for owner in group.__mro__ for name in inspect.get_annotations(owner))
    return (Option(name, members[name].default, **members[name].metadata) for name in names if name in members)


def integer(low: int, high: int | None = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.removeprefix("-").isdecimal() or int(text) < low or (high is not None and int(text) > high):
            raise ValueError(f"expected a whole number from {low} " + ("up" if high is None else f"to {high}"))
        return int(text)

    return parse


port_number = integer(0, 65535)


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError("expected a number") from None


def seconds(text: str) -> float:
    if not 0 <= number(text) < math.inf:
        raise ValueError("expected a number of seconds from 0 up")
    return float(text)


def period(text: str) -> float:
    if not 0.1 <= number(text) <= 86_400:
        raise ValueError("expected a number of seconds from 0.1 to 86400")
    return float(text)


def address(text: str) -> str:
    match = re.fullmatch(r"(dns:///)?(\[[\w:.%]+\]|[\w.-]+):(\d{1,5})", text)
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError("expected host:port or dns:///name:port")
    return text


def bearer_token(text: str) -> str:
    """A secret that was read from a file often ends in a newline."""
    if not re.fullmatch(r"[!-+\--~]+", text.strip()):
        raise ValueError("expected printable ASCII with no space or comma, such as from `openssl rand -hex 24`")
    return text.strip()


def file_path(text: str) -> str:
    if not text:  # as from a shell variable that is not set, which must not turn a protection off
        raise ValueError("expected a file's path")
    return text


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return text

    return parse


def _switch(text: str) -> bool:
    on, off = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
    return one_of(*on, *off)(text.lower()) in on


def add_flags(parser: argparse.ArgumentParser, *groups: type) -> None:
    options = [opt for group in groups for opt in options_of(group)]
    several: int | str = 1 if any(opt.positional for opt in options) else "+"  # or a list would swallow the positional
    sections: dict[str, Any] = {"": parser}
    for group in groups:
        heading = ""
        for opt in options_of(group):
            if (heading := opt.heading or heading) not in sections:
                sections[heading] = parser.add_argument_group(heading)
            default = f" Default: {opt.shown_default}." if opt.shown_default else ""
            text, add = f"{opt.help}{default} [{opt.variable}]".replace("%", "%%"), sections[heading].add_argument
            if opt.positional:
                add(opt.name, nargs="*" if isinstance(opt.default, tuple) else "?", metavar=opt.metavar, help=text)
            elif isinstance(opt.default, bool):
                add(opt.flag, action=argparse.BooleanOptionalAction, help=text)
            elif isinstance(opt.default, tuple):
                add(opt.flag, action="extend", nargs=several, metavar=opt.metavar, help=text)
            else:
                add(opt.flag, metavar=opt.metavar, help=text)


def read_flags(group: type[T], given: argparse.Namespace, environment: Mapping[str, str] = os.environ) -> T:
    """A flag wins over its variable, and a variable over the default."""
    values = {}
    for opt in options_of(group):
        source, raw = opt.flag, getattr(given, opt.name)
        if raw in (None, []):
            source, raw = opt.variable, environment.get(opt.variable, "")
            if opt.protects and not raw and opt.variable in environment:
                raise StartupError(f"{source} is empty; give it a value, or unset it to run without that protection")
            # Kubernetes sets TOKENLOOM_PORT=tcp://... in every pod beside a Service named tokenloom.
            if not raw or raw.startswith("tcp://"):
                continue
            if isinstance(opt.default, tuple):
                raw = [part.strip() for part in raw.split(",")]
        parse = _switch if isinstance(opt.default, bool) else opt.parse
        parsed = tuple(
            _parse(parse, str(text), source, opt.secret) for text in (raw if isinstance(raw, list) else [raw])
        )
        values[opt.name] = parsed if isinstance(opt.default, tuple) else parsed[0]
    return group(**values)


def _parse(parse: Callable[[str], T], text: str, source: str, secret: bool) -> T:
    try:
        text.encode()  # Python smuggles undecodable bytes into arguments, and protobuf would refuse them
        return parse(text)
    except UnicodeError:
        raise StartupError(f"{source} is not valid UTF-8") from None
    except ValueError as error:
        raise StartupError(f"{source} is {'not valid' if secret else repr(text)}: {error}") from None


def to_arguments(*groups: Any) -> list[str]:
    """The command line that gives a child process these options."""
    arguments = []
    for opt, value in ((opt, getattr(group, opt.name)) for group in groups for opt in options_of(type(group))):
        if opt.positional:
            arguments.append(value)
        elif isinstance(value, bool):
            arguments.append(opt.flag if value else f"--no-{opt.flag[2:]}")
        elif value is not None and not opt.secret:
            arguments += [f"{opt.flag}={item}" for item in (value if isinstance(value, tuple) else (value,))]
    return arguments


def secret_variables(group: Any) -> dict[str, str]:
    """What `to_arguments` leaves for the child's environment."""
    secrets = {opt.variable: getattr(group, opt.name) for opt in options_of(type(group)) if opt.secret}
    return {name: ",".join(value) if isinstance(value, tuple) else value for name, value in secrets.items() if value}


@dataclass(frozen=True)
class Command:
    """A subcommand. `run` takes one instance of each group, and keeps its heavy imports to itself."""

    help: str
    groups: tuple[type, ...]
    run: Callable[..., None]
    examples: tuple[str, ...] = ()  # each is the arguments of one
