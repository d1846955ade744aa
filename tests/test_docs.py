import pkgutil
import re
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/**/*.md"))]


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
