"""Runs each page's examples in order. A block with a title is a file that the others use."""

import re
import shlex
from pathlib import Path

import pytest

import tunery as tn
from tunery.cli.main import main
from tunery.model.options import OPTIONS

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]
NEED_TORCH = {"tutorial.md"}
BLOCK = re.compile(r'^```(\w+)(?: title="(.+)")?\n((?s:.*?))^```$', re.MULTILINE)


def name_of(page):
    return page.name


def pages_with_examples():
    for page in PAGES:
        if page.name in NEED_TORCH:
            yield pytest.param(page, marks=[pytest.mark.services, pytest.mark.timeout(600)])
        elif "```" in page.read_text():
            yield page


@pytest.mark.parametrize("page", list(pages_with_examples()), ids=name_of)
def test_examples_run(page, project):
    blocks = BLOCK.findall(page.read_text())
    script = ""
    for language, title, code in blocks:
        if title:
            project.write(title, code)
        elif language == "python":
            script += code
        elif language == "sh":
            for program, *arguments in (shlex.split(line, True) for line in code.splitlines()):
                if program == "tunery":
                    assert main(arguments) == 0  # In this process, which saves a start for each.
        else:
            assert language == "text", "a file needs a title, or nothing would check it"
    if script:
        project.python(project.write("page.py", script))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_the_site_lists_every_page_once():
    nav = (ROOT / "mkdocs.yml").read_text().partition("\nnav:")[2]
    assert sorted(re.findall(r"[\w-]+\.md", nav)) == sorted(page.name for page in MANUAL)


def test_the_api_reference_has_every_name_of_the_package():
    listed = re.findall(r"^::: tunery\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(tn.__all__)


def test_every_option_is_documented():
    rows = re.findall(r"^\| (`.+?) \|", (ROOT / "docs/options.md").read_text(), re.MULTILINE)
    documented = set(re.findall(r"\w+", " ".join(rows)))
    assert documented == set(OPTIONS), "give each option a row in docs/options.md"
