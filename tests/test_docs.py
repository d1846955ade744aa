import pkgutil
import re
from pathlib import Path

import pytest

from geoalloc.allocation import kinds
from tests.commands.test_allocate import layer_rows
from tests.references import SMALL_OVERRIDES, save_reference
from tests.resolved import ensure_widths
from tests.running import geoalloc, make_config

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


EXTENDING = (CHECKOUT / "docs/extending.md").read_text()


@pytest.mark.slow
def test_the_commands_on_extending_run_as_written(tmp_path):
    for name, source in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", EXTENDING, re.DOTALL):
        (tmp_path / name).write_text(source)
    # A small random model stands in for GPT-2, and two steps for a run.
    small = [f"reference.source={save_reference(tmp_path / 'model')}", *SMALL_OVERRIDES]
    small += ["train.steps=2", "train.val_tokens=1024", "data.max_tokens=2e4", "logger=csv"]
    valley, _, report, informed, update = (
        geoalloc(verb, *arguments.split(), *small * (verb != "report"), cwd=tmp_path).stdout
        for verb, arguments in re.findall(r"^    geoalloc (\w+)(.*)", EXTENDING, re.MULTILINE)
    )
    assert [int(row[1]) for row in layer_rows(valley)] == [256, 128, 128, 256]
    assert "valley against uniform" in report
    for name, shown in (("by_dimension", informed), ("update", update)):
        assert shown.startswith(f"{name} from model")
        assert sum(int(row[1]) for row in layer_rows(shown)) == 4 * 192


def test_the_built_in_rule_on_extending_works(monkeypatch):
    monkeypatch.setitem(kinds.KINDS, "doubling", None)  # so that it is taken out again
    source = re.search(r"# in geoalloc/allocation/kinds.py\n(.*?)```", EXTENDING, re.DOTALL)[1]
    exec(source, dict(vars(kinds)))
    config = make_config("allocation=doubling", "size.layers=2", "size.width=192")
    assert ensure_widths(config).values == [128, 256]


def test_the_tree_names_every_package_and_files_that_exist():
    text = (CHECKOUT / "docs/architecture.md").read_text()
    for package in CHECKOUT.glob("geoalloc/*/__init__.py"):
        assert f" {package.parent.name}/ " in text
    files = re.findall(r"`(\w+/\w+\.py)`", text)
    assert len(files) > 8
    assert all((CHECKOUT / "geoalloc" / file).exists() for file in files)
