"""The records of an `--input` file: one in each line of text, or in each JSON value."""

from tokenloom.documents import holds_json, read_text, records
from tokenloom.errors import StartupError


def read_records(file: str, encoding: str | None, noun: str) -> list[tuple[str, object]]:
    """Each with its place, for errors, which call a record by `noun`. There is at least one."""
    if file.lower().endswith((".csv", ".tsv")):
        raise StartupError(f"--input is {file!r}, a table; save the {noun}s as text, one a line, or as JSON Lines")
    text = read_text(file, "--input", encoding, "--input-encoding")
    name = "standard input" if file == "-" else file
    if holds_json(text, file):
        found = list(records(text, name))
    else:
        lines = (line.lstrip("\ufeff").strip() for line in text.split("\n"))
        found = [(f"line {number} of {name}", line) for number, line in enumerate(lines, 1) if line]
    if not found:
        raise StartupError(f"--input is {file!r}, which holds no {noun}")
    return found
