"""The manual is true: its examples run or load, its links lead somewhere, and it lists every public name."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import rpki_supervisor
from rpki_supervisor.service.cli.app import app
from tests import api_page

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page, language):
    text = page.read_text(encoding="utf-8")
    return re.findall(rf"^```(?:{language})\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def python_of(page):
    return blocks(page, "python")


def commands_of(page):
    """The arguments of each `rpki-supervisor` command, in shell blocks and in running text."""
    shell = "".join(blocks(page, "sh|console")).replace("\\\n", " ")
    lines = re.findall(r"(?:^|[ /])rpki-supervisor ([^|&\n]*)", shell, re.MULTILINE)
    lines += re.findall(r"`rpki-supervisor ([^`]*)`", page.read_text(encoding="utf-8"))
    return [shlex.split(line, comments=True) for line in lines]


def unknown_words(arguments):
    command, words = typer.main.get_command(app), list(arguments)
    while hasattr(command, "commands") and words and not words[0].startswith("-"):
        if words[0] not in command.commands:
            return words[:1]
        command = command.commands[words.pop(0)]
    options = {"--help", *(name for parameter in command.params for name in parameter.opts)}
    return [word for word in words if re.match(r"--?\w", word) and word.partition("=")[0] not in options]


@pytest.mark.parametrize("page", [page for page in PAGES if python_of(page)], ids=lambda page: page.name)
def test_the_python_of_a_page_runs_from_top_to_bottom(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(python_of(page)), encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True, timeout=90
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], anchor


def test_every_public_name_can_be_imported_and_no_other():
    listed = re.findall(r" as (\w+)$", (ROOT / "supervisor/__init__.pyi").read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == rpki_supervisor.__all__
    for name in rpki_supervisor.__all__:
        assert getattr(rpki_supervisor, name).__doc__, name
    assert not hasattr(rpki_supervisor, "Engine")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "toml")], ids=lambda page: page.name)
def test_the_config_files_of_a_page_load(page, tmp_path):
    filters, assertions = ({f"prefix{kind}": [], f"bgpsec{kind}": []} for kind in ("Filters", "Assertions"))
    no_rules = {"slurmVersion": 1, "validationOutputFilters": filters, "locallyAddedAssertions": assertions}
    (tmp_path / "slurm.json").write_text(json.dumps(no_rules))
    for block in blocks(page, "toml"):
        whole = block if "[groups" in block else "groups = {}\n" + block
        (tmp_path / "page.toml").write_text(whole, encoding="utf-8")
        assert not rpki_supervisor.load_config(tmp_path / "page.toml", env={}).warnings


@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)], ids=lambda page: page.name)
def test_the_commands_of_a_page_and_their_options_exist(page):
    for arguments in commands_of(page):
        assert not unknown_words(arguments), arguments


def test_a_misspelt_command_or_option_would_be_noticed():
    assert unknown_words(["config", "put"]) == ["put"]
    assert unknown_words(["config", "set", "-c", "a.toml", "--forced"]) == ["--forced"]


def test_the_api_reference_is_current_and_has_every_public_name():
    text = api_page.PAGE.read_text(encoding="utf-8")
    assert text == api_page.page(), "run: python -m tests.api_page"
    assert set(rpki_supervisor.__all__) <= set(re.findall(r"^### (.*)", text, re.MULTILINE))


def test_the_index_lists_every_page_and_the_manual_every_example():
    index, manual = (ROOT / "docs/index.md").read_text("utf-8"), "".join(p.read_text("utf-8") for p in PAGES)
    assert "(docs/index.md)" in (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"({page.name})" not in index] == ["index.md"]
    assert [file.name for file in ROOT.glob("examples/*.*") if f"examples/{file.name})" not in manual] == []
