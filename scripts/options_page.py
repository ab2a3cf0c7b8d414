"""Prints the page of options from their declarations: python scripts/options_page.py > docs/reference/options.md"""

import textwrap
from collections.abc import Iterable, Sequence

from tokenloom.cli.asking import Opening, Settings
from tokenloom.cli.main import commands
from tokenloom.cli.retrieval import Asking, Texts
from tokenloom.cli.target import Target
from tokenloom.cli.vllm_flags import RULES
from tokenloom.config.engine import EngineOptions
from tokenloom.config.flags import Command, Option, options_of
from tokenloom.config.process import ProcessOptions
from tokenloom.config.router import RouterOptions

_OPENING = """\
# Options

Every option also has an environment variable: `--max-model-len` is `TOKENLOOM_MAX_MODEL_LEN`, and `MODEL` is
`TOKENLOOM_MODEL`. A flag wins over its variable. In a variable, commas separate the items of a list, and a value that
starts with `tcp://` is ignored, since Kubernetes injects those. `--no-NAME` turns a switch off. A `SIZE` is a number of
bytes, such as `4GiB` or `500MB`.

`serve`, `router`, `worker` and `plan` also take `--config FILE`: a YAML file with a line for each flag, such as
`max-model-len: 4096`, `prefix-cache: false` or `adapter: [a=./a, b=./b]`.
It wins over variables, and the command line wins over it.

Two variables have no flag: `TOKENLOOM_CPU_KERNELS`
[forces an instruction set](../internals/kernels.md#instruction-sets), and
`TOKENLOOM_CUDA_KERNELS=reference` [turns the GPU kernels off](../operate/gpu.md#when-something-fails).

`scripts/options_page.py` writes this page."""

# Groups that several commands take are listed once, under these titles.
_SHARED: dict[str, tuple[type, ...]] = {
    "Model options": (EngineOptions,),
    "Server options": (ProcessOptions,),
    "Router options": (RouterOptions,),
    "Request options": (Opening, Settings),
    "Retrieval options": (Texts, Asking),
    "Connection options": (Target,),
}


def _print_table(options: Iterable[Option]) -> None:
    print("\n| option | meaning |\n|---|---|")
    for option in options:
        usage = option.flag if option.positional else f"{option.flag} {option.metavar}".strip().replace("|", "\\|")
        default = f" Default: {option.shown_default}." if option.shown_default else ""
        print(f"| `{usage}` | {option.help}{default} |")


def _print_vllm_flags() -> None:
    print("\n## vLLM's flags\n\nThose with the same name and values here are left out.\n")
    rows: dict[str, list[str]] = {}  # flags with one meaning share a row
    for flag, rule in RULES.items():
        renamed = (f"{theirs} is {value}" for theirs, value in rule.values.items() if value)
        remarks = "; ".join(filter(None, (*renamed, rule.remark)))
        if rule.refused or (rule.ours and (rule.ours != flag or remarks)):
            ours = "refused" if rule.refused else f"`{rule.ours}`"
            rows.setdefault(f"{ours}: {remarks}" if remarks else ours, []).append(f"`{flag}`")
    print("| vLLM | here |\n|---|---|")
    for meaning, flags in rows.items():
        print(f"| {', '.join(flags)} | {meaning} |")
    needless = ", ".join(f"`{flag}`" for flag, rule in RULES.items() if not rule.ours and not rule.refused)
    print(
        "\n"
        + textwrap.fill(
            f"These are not needed, and each gets a line at start-up that says why: {needless}.",
            120,
            break_on_hyphens=False,
        )
    )


def _print_command(name: str, command: Command) -> None:
    print(f"\n## `tokenloom {name}`\n\n{command.help}")
    shared = [title.lower() for title, groups in _SHARED.items() if groups[0] in command.groups]
    listed = [group for title, groups in _SHARED.items() if title.lower() in shared for group in groups]
    own = [option for group in command.groups if group not in listed for option in options_of(group)]
    if shared:
        links = ", ".join(f"the [{title}](#{title.replace(' ', '-')})" for title in shared)
        print(f"It takes {links}{', and these:' if own else '.'}")
    # What a command has in common with `serve` is named here, and described there.
    borrowed = [option for option in own if option in options_of(EngineOptions)]
    if own:
        _print_table(option for option in own if option not in borrowed)
    if borrowed:
        names = ", ".join(f"`{option.flag}`" for option in borrowed)
        print(f"\nIt also takes these [model options](#model-options): {names}.")


def _print_shared(title: str, groups: Sequence[type]) -> None:
    print(f"\n## {title}")
    sections: dict[str, list[Option]] = {}
    heading = ""
    for option in (option for group in groups for option in options_of(group)):
        sections.setdefault(heading := option.heading or heading, []).append(option)
    for heading, options in sections.items():
        if heading and len(sections) > 1:
            print(f"\n### {heading.capitalize()}")
        _print_table(options)


print(_OPENING)
for name, command in commands().items():
    _print_command(name, command)
for title, groups in _SHARED.items():
    _print_shared(title, groups)
_print_vllm_flags()
