import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_options_page_is_what_the_declarations_say():
    page = subprocess.check_output([sys.executable, ROOT / "scripts/options_page.py"], text=True)
    assert (ROOT / "docs/options.md").read_text() == page, "run: python scripts/options_page.py > docs/options.md"
