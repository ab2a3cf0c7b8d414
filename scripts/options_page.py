"""Prints the page of options from their declarations: python scripts/options_page.py > docs/reference/options.md"""

from collections.abc import Iterable, Sequence

from tokenloom.cli.asking import Opening, Settings
from tokenloom.cli.main import commands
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
    "Connection options": (Target,),
}


def _print_table(options: Iterable[Option]) -> None:
    print("\n| option | default | meaning |\n|---|---|---|")
    for option in options:
        usage = option.flag if option.positional else f"{option.flag} {option.metavar}".strip().replace("|", "\\|")
        print(f"| `{usage}` | {option.shown_default} | {option.help} |")


def _print_vllm_flags() -> None:
    print("\n## vLLM's flags\n\nThose with the same name and values here are left out.\n")
    print("| vLLM | here | remarks |\n|---|---|---|")
    for flag, rule in RULES.items():
        ours = f"`{rule.ours}`" if rule.ours else "refused" if rule.refused else "not needed"
        renamed = (f"{theirs} is {value}" for theirs, value in rule.values.items() if value)
        print(f"| `{flag}` | {ours} | {'; '.join(filter(None, (*renamed, rule.remark)))} |")


def _print_command(name: str, command: Command) -> None:
    print(f"\n## `tokenloom {name}`\n\n{command.help}")
    shared = [title.lower() for title, groups in _SHARED.items() if groups[0] in command.groups]
    own = [group for group in command.groups if not any(group in groups for groups in _SHARED.values())]
    if shared:
        links = ", ".join(f"the [{title}](#{title.replace(' ', '-')})" for title in shared)
        print(f"It takes {links}, and these:")
    if own:
        _print_table(option for group in own for option in options_of(group))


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
