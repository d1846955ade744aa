import pkgutil
import re
from pathlib import Path

import pytest

from geoalloc.allocation import rules
from tests.resolved import ensure_widths
from tests.running import make_config

CHECKOUT = Path(__file__).parents[1]
PAGES = [*sorted(CHECKOUT.glob("*.md")), *sorted(CHECKOUT.glob("docs/**/*.md"))]


def test_the_map_of_the_paper_names_functions_that_exist():
    text = (CHECKOUT / "docs/paper.md").read_text()
    names = re.findall(r"\*\*`(\w+)`", text) + re.findall(r"`(\w+\.\w+\.\w+)`", text)
    assert len(names) > 20
    for name in names:
        assert callable(pkgutil.resolve_name(f"geoalloc.{name}"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_scripts_exist(page):
    text = page.read_text()
    for script in re.findall(r"launch/\w+\.\w+", text):
        assert (CHECKOUT / script).exists(), script
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
            ]


ARCHITECTURE = (CHECKOUT / "docs/architecture.md").read_text()


def test_the_example_of_a_built_in_rule_works(monkeypatch):
    monkeypatch.setitem(rules.KINDS, "doubling", None)  # so that it is taken out again
    source = re.search(r"# in geoalloc/allocation/rules.py\n(.*?)```", ARCHITECTURE, re.DOTALL)[1]
    exec(source, dict(vars(rules)))
    config = make_config("allocation=doubling", "size.layers=2", "size.width=192")
    assert ensure_widths(config).values == [128, 256]


def test_the_tree_names_every_package_and_files_that_exist():
    for package in CHECKOUT.glob("geoalloc/*/__init__.py"):
        assert f" {package.parent.name}/ " in ARCHITECTURE
    files = re.findall(r"`(\w+/\w+\.py)`", ARCHITECTURE)
    assert len(files) > 8
    assert all((CHECKOUT / "geoalloc" / file).exists() for file in files)
