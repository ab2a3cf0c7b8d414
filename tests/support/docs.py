"""The Markdown pages, and the examples in them."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "CONTRIBUTING.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]
_BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")


def blocks(page, language):
    return [code for found, code in _BLOCK.findall((ROOT / page).read_text()) if found == language]


def prose(page):
    return _BLOCK.sub("", (ROOT / page).read_text())


@dataclass(frozen=True)
class Line:
    """One command of a shell example."""

    page: str
    text: str

    def __str__(self):
        return f"{self.page}: {self.text}"

    @property
    def words(self):
        """Without comment and redirection."""
        words = shlex.split(self.text, comments=True)
        return words[: words.index(">")] if ">" in words else words


def shell_lines(*pages):
    found = []
    for page in pages or PAGES:
        typed = [line[2:] for code in blocks(page, "console") for line in code.splitlines() if line.startswith("$ ")]
        texts = [line for code in blocks(page, "sh") for line in re.sub(r"\\\n\s*", "", code).splitlines()]
        found += [Line(page, text.strip()) for text in (*texts, *typed) if text.strip()]
    return found
