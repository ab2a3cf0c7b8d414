"""Runs one benchmark of the fleet, prints its figures in Markdown, and exits with 1 if they miss their target."""

import argparse
import inspect
import sys

import uvloop

from benchmarks.fleet import chaos, choice, latency, overload, proxy, relay, routing, split


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for module in (chaos, proxy, routing, split, relay, latency, choice, overload):
        command = commands.add_parser(module.__name__.rpartition(".")[2], help=module.__doc__)
        command.set_defaults(report=module.report)
        for name, parameter in inspect.signature(module.report).parameters.items():
            flag, default = f"--{name.replace('_', '-')}", parameter.default
            command.add_argument(flag, type=type(default), default=default, help="Default: %(default)s.")
    given = vars(parser.parse_args())
    if not uvloop.run(given.pop("report")(**given)):
        sys.exit("The target was missed.")
