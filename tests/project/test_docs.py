"""The manual agrees with the code."""

import re
import shlex

import pytest

from dist_rec.commands.command import model_command_config
from dist_rec.commands.main import COMMANDS
from dist_rec.config import TrainConfig
from dist_rec.config.composition import compose_config
from docs.make_keys import page as keys_page
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "jobs/README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_table_of_keys_is_current():
    assert (ROOT / "docs/keys.md").read_text() == keys_page(), "run `make docs`"


def test_every_link_has_its_target():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert not broken


def test_the_readme_lists_every_page_and_the_code_names_no_other():
    names = {page.name for page in ROOT.glob("docs/*.md")}
    assert set(re.findall(r"docs/(\w+\.md)", (ROOT / "README.md").read_text())) == names
    for file in (
        *ROOT.glob("dist_rec/**/*.py"),
        *ROOT.glob("benchmarks/*.py"),
        *ROOT.glob("cluster/**/*.yaml"),
    ):
        assert set(re.findall(r"docs/(\w+\.md)", file.read_text())) <= names, file


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_that_is_shown_has_real_keys(page):
    commands = re.findall(
        r"^(?:\$ )?dist-rec (\w+) (.+)$", page.read_text().replace("\\\n", ""), re.MULTILINE
    )
    for verb, rest in commands:
        if re.search(r"\bMODEL\b|\.\.\.| \[|--help", rest):
            continue  # a line of usage
        kind, words = (
            COMMANDS[verb].config,
            [word for word in shlex.split(rest, comments=True) if word != "&"],
        )
        config = (
            model_command_config(kind, words)
            if issubclass(kind, TrainConfig)
            else compose_config(kind, words[verb == "reproduce" :])  # its first word is the paper
        )
        assert isinstance(config, kind)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_row_of_a_table_has_the_columns_of_its_header(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for table in (block for block in prose.split("\n\n") if "|---|" in block):
        rows = table.strip().replace("\\|", "").splitlines()
        assert len({row.count("|") for row in rows}) == 1 and "|---|" in rows[1], table
