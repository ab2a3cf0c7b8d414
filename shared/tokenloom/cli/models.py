"""`tokenloom models`: the presets."""

from tokenloom.config.flags import Command
from tokenloom.config.presets import PRESETS


def _list() -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table("preset", "checkpoint", "chat format", "note", box=None, pad_edge=False)
    for name, preset in PRESETS.items():
        notes = (preset.note, preset.needs and f"needs {preset.needs}", "" if preset.dtype == "auto" else preset.dtype)
        table.add_row(name, preset.checkpoint, preset.chat_format, ", ".join(filter(None, notes)))
    Console(highlight=False, markup=False, width=120).print(table)  # a narrow terminal must not cut a name


COMMAND = Command("List the presets: short names that `serve` and `worker` take as MODEL.", (), _list)
