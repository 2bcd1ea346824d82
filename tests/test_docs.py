"""The Python blocks of each page, in order, are a program or a pytest module that passes."""

import re
import subprocess
import sys

import pytest

from harness.servers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


# Django's blocks are files of a project, which tests/web/test_django_project.py makes and runs.
PROGRAMS = [page for page in PAGES if blocks(page) and page.name != "django.md"]


@pytest.mark.parametrize("page", PROGRAMS, ids=lambda page: page.name)
@pytest.mark.slow
def test_examples_run(page, tmp_path):
    source = "\n\n".join(blocks(page))
    (tmp_path / "example.py").write_text(source)
    runner = ["-m", "pytest", "-q"] if "def test_" in source else []
    done = subprocess.run(
        [sys.executable, *runner, "example.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
