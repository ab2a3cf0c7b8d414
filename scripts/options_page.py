"""Prints docs/options.md from the declarations of the options: python scripts/options_page.py > docs/options.md"""

from tokenloom.cli.main import commands
from tokenloom.flags import options_of

print(
    """# Options

Every option also has a variable: `--max-model-len` is `TOKENLOOM_MAX_MODEL_LEN`, and `MODEL` is `TOKENLOOM_MODEL`.
A flag wins over its variable. In a variable, commas separate the items of a list, and a value that starts with
`tcp://` is ignored, since Kubernetes injects those. `--no-NAME` turns a switch off.
`TOKENLOOM_CPU_KERNELS` [forces an instruction set](kernels.md#instruction-sets).

`scripts/options_page.py` writes this page."""
)
for name, command in commands().items():
    print(f"\n## `tokenloom {name}`\n\n{command.help}")
    if command.groups:
        print("\n| option | default | meaning |\n|---|---|---|")
    for option in (option for group in command.groups for option in options_of(group)):
        usage = option.flag if option.positional else f"{option.flag} {option.metavar}".strip().replace("|", "\\|")
        print(f"| `{usage}` | {option.shown_default} | {option.help} |")
