"""The tutorials' commands run, and print the lines that the pages show."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.helpers import ROOT, free_port, run
from tests.serving import eventually

# A processor's rounding may change a score, and with it which entry comes first.
VARYING = {
    r"\b[a-z]+-\d{2,3}\b.*": "ENTRY",
    r"\b\d{5}(\d)-[0-9a-f]{8}\b": lambda found: "VERSION " + "abc"[int(found[1])],
    r"\bbest\b|<?\d[\d.,e-]*": "",
    r"\s+": " ",
}


def steps(page):
    """Each command of the page's console blocks, with the lines under it."""
    for block in re.findall(r"```console\n(.*?)```", page.replace("\\\n", ""), re.DOTALL):
        for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, *lines = step.splitlines()
            yield command, [line for line in lines if line.strip() not in ("", "...")]


def masked(line):
    for pattern, replacement in VARYING.items():
        line = re.sub(pattern, replacement, line)
    return line.strip()


def missing(shown, printed):
    printed = [masked(line) for line in printed.replace(f"{os.getcwd()}/", "").splitlines()]
    return [line for line in shown if masked(line) not in printed]


def follow(name, capsys):
    page, port = (ROOT / "docs" / name).read_text(), free_port()
    with ExitStack() as servers:
        for command, shown in steps(page):
            if command.startswith("dist-rec serve"):
                words = [
                    sys.executable,
                    "-m",
                    "dist_rec",
                    *shlex.split(command.rstrip("&"))[1:],
                    f"port={port}",
                ]
                servers.callback(servers.enter_context(subprocess.Popen(words)).terminate)
            elif command.startswith("dist-rec"):
                capsys.readouterr()
                run(*shlex.split(command)[1:])
                assert not missing(shown, "".join(capsys.readouterr())), command
            else:
                assert shown and answers(command.replace(":8000", f":{port}"), shown)
        for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
            exec(code, {})
    return capsys.readouterr().out


def answers(command, shown):
    """A server may still be starting."""

    def has_lines():
        return not missing(shown, subprocess.run(command, shell=True, capture_output=True, text=True).stdout)

    return eventually(has_lines)


@pytest.mark.ray
def test_the_shop_tutorial(tmp_path, monkeypatch, capsys):
    pytest.importorskip("fastapi")
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "localhost")
    assert follow("tutorial.md", capsys).count("title") == 1
    assert "Is it good?" in (tmp_path / "report.html").read_text()
    assert len(list(tmp_path.glob("runs/shop/model/versions/*"))) == 2


def test_the_article_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert follow("tutorial_articles.md", capsys).count("climate-") >= 3


def test_the_demo_files_replace_nothing_else(tmp_path, refused):
    (tmp_path / "catalogue.csv").write_text("mine")
    assert "catalogue.csv exists" in refused("demo", f"out={tmp_path}")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("catalogue.csv", "mine")]
