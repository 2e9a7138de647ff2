import re

import generate
import pytest
from helpers import ROOT

from randori.registry.algorithms import ALGORITHMS

PAGES = [ROOT / "README.md", *generate.PAGES]


def prose(page):
    return re.sub("```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = target.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


def anchors(page):
    headings = re.findall("^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_its_links_lead_somewhere_and_its_tables_are_current(page):
    broken = [(f, a) for f, a in links(page) if not f.exists() or (a and a not in anchors(f))]
    assert broken == []
    text = page.read_text("utf-8")
    assert generate.renewed(text) == text, "Run `make docs`."


def test_the_readme_leads_to_every_page_and_each_algorithm_has_one():
    assert set(generate.PAGES) <= {file for file, _ in links(ROOT / "README.md")}
    for name in ALGORITHMS:
        text = (ROOT / f"docs/algorithms/{name}.md").read_text("utf-8")
        assert f"<!-- generated: {name} -->" in text
        assert "\n## Departures from the paper" in text
