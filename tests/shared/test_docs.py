"""What the docs name exists. tests/e2e/test_docs_examples.py runs their examples."""

import json
import re
import subprocess
import sys
import tomllib

import pytest
import yaml

from benchmarks.__main__ import COMMANDS as BENCHMARKS
from tests.support.docs import PAGES, ROOT, Line, blocks, prose, shell_lines
from tokenloom.cli.launch_line import CONFIG
from tokenloom.cli.main import commands, parse
from tokenloom.cli.vllm_flags import RULES
from tokenloom.config.flags import options_of

each_page = pytest.mark.parametrize("page", PAGES)
TORCHRUN_FLAGS = {"--node-rank", "--max-restarts"}
OTHERS_FILES = {"llama.cpp", "tokenization_chatglm.py", "tokenloom_phi3.py"}


def spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_options_page_is_what_the_declarations_say():
    page = subprocess.check_output([sys.executable, ROOT / "scripts/options_page.py"], text=True)
    assert (ROOT / "docs/reference/options.md").read_text() == page, (
        "run: python scripts/options_page.py > docs/reference/options.md"
    )


@each_page
def test_relative_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_leads_to_the_index_and_that_to_every_page():
    assert "](docs/README.md)" in prose("README.md")
    pages = [page.removeprefix("docs/") for page in PAGES if page.count("/") > 1]
    assert [page for page in pages if f"]({page})" not in prose("docs/README.md")] == []


@each_page
def test_the_real_parser_takes_every_tokenloom_command_line(page):
    inline = [Line(page, span) for span in spans(page) if re.match(r"(\.venv/bin/)?tokenloom ", span)]
    for line in (*shell_lines(page), *inline):
        if found := re.search(r"(?:^|bin/|-m )tokenloom (.+)", line.text):
            parse(Line(page, found[1]).words)


@each_page
def test_flags_that_the_text_names_exist(page):
    known = {option.flag for command in commands().values() for group in command.groups for option in options_of(group)}
    known |= {f"--no-{flag[2:]}" for flag in known} | {"--help", "--build-arg", "--no-NAME"} | TORCHRUN_FLAGS
    known |= {CONFIG, *RULES}
    benchmarks = "".join(path.read_text() for path in ROOT.glob("benchmarks/**/*.py"))
    named = {span.split()[0] for span in spans(page) if re.match(r"--\w", span)} - known
    # The fleet's benchmarks make their flags from parameters.
    assert [flag for flag in named if not re.search(rf'"{flag}"|\b{flag[2:].replace("-", "_")}: ', benchmarks)] == []


@each_page
def test_sources_scripts_and_benchmarks_that_a_page_names_exist(page):
    folders = ("benchmarks", "router", "scripts", "shared", "tests", "worker")
    files = "".join(f"/{path.relative_to(ROOT)}\n" for folder in folders for path in (ROOT / folder).rglob("*"))
    text = " ".join([*spans(page), *blocks(page, "sh"), *blocks(page, "text")])
    named = {*re.findall(r"[\w/]+\.(?:py|h|cpp)\b|\bscripts/[\w.-]+", text)} - OTHERS_FILES
    modules = {name.replace(".", "/") for name in re.findall(r"\b(?:benchmarks|tests)\.(?!md|svg)[a-z_.]+", text)}
    assert [name for name in named if f"/{name}\n" not in files] == []
    assert [name for name in modules if f"/{name}.py\n" not in files and f"/{name}\n" not in files] == []


@each_page
def test_benchmark_commands_that_a_page_names_exist(page):
    assert {*re.findall(r"-m benchmarks (\w[\w-]*)", (ROOT / page).read_text())} - {"COMMAND"} <= BENCHMARKS.keys()


@each_page
def test_examples_of_data_are_well_formed(page):
    for language, load in (("json", json.loads), ("toml", tomllib.loads), ("yaml", yaml.safe_load)):
        assert all(map(load, blocks(page, language)))
