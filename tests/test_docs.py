"""The manual's links, names and commands. Toy commands are run, and the others are parsed."""

import re
import shlex

import pytest

from geoalloc import __all__ as public_names
from geoalloc import load_results
from geoalloc.__main__ import VERBS
from geoalloc.allocation import rules
from geoalloc.cli.command import parse, schema_of
from geoalloc.cli.schema import declared_keys
from geoalloc.reporting.sheets import COLUMNS
from tests.resolved import ensure_widths
from tests.running import CHECKOUT, geoalloc, make_config
from tests.toy_runs import SHAPE
from tools import settings_page

PAGES = [*sorted(CHECKOUT.glob("*.md")), *sorted(CHECKOUT.glob("docs/*.md"))]
MANUAL = [page for page in PAGES if page.name not in ("CHANGELOG.md", "settings.md")]
ARCHITECTURE = (CHECKOUT / "docs/architecture.md").read_text()


def name_of(path):
    return path.name


def commands_in(page):
    """The verb and arguments of each indented command. A script gives the sweep that it runs."""
    for line in re.findall(r"^    (\S.*)", page.read_text().replace("\\\n", ""), re.MULTILINE):
        if script := re.match(r"launch/\w+\.sh", line):
            source = (CHECKOUT / script[0]).read_text().replace("\\\n", "")
            if sweep := re.search(r'^sweep_and_report (.*) "\$@"', source, re.MULTILINE):
                line = f"geoalloc {sweep[1]} -m {line[script.end() :]}"
        if found := re.match(r"(?:\w+=\w+ )?geoalloc (.*?)&?$", line):
            yield shlex.split(found[1], comments=True)


@pytest.mark.parametrize("page", [*PAGES, *CHECKOUT.glob("notebooks/*.ipynb")], ids=name_of)
def test_links_and_scripts_exist(page):
    text = page.read_text()
    for script in re.findall(r"launch/\w+\.\w+", text):
        assert (CHECKOUT / script).exists(), script
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs


def test_the_pages_that_the_code_names_exist():
    for pattern in ("geoalloc/**/*.py", "tools/**/*.py", "conf/**/*.yaml", "launch/*"):
        for file in CHECKOUT.glob(pattern):
            for page in re.findall(r"docs/[\w/]+\.md", file.read_text()):
                assert (CHECKOUT / page).exists(), file


@pytest.mark.slow
def test_the_reference_of_settings_is_current():
    stale = "Run python -m tools.settings_page."
    assert settings_page.PAGE.read_text(encoding="utf-8") == settings_page.page(), stale


def test_the_settings_that_the_manual_names_exist():
    declared = {key for verb in VERBS for key in declared_keys(schema_of(verb))}
    sections = "allocation|size|data|reference|measure|diagnose|calibrate|search|train"
    text = "".join(page.read_text() for page in MANUAL)
    assert set(re.findall(rf"`'?((?:{sections})\.(?!py|json)\w+)", text)) <= declared


def test_the_manual_names_every_public_name_and_column():
    text = "".join(page.read_text() for page in MANUAL)
    assert [name for name in public_names if name not in text] == []
    files = (CHECKOUT / "docs/files.md").read_text()
    explained = re.findall(r"`(\w+\*?)`", files)
    pattern = "|".join(explained).replace("*", ".*")
    columns = {column for sheet in COLUMNS.values() for column in sheet}
    assert [column for column in columns if not re.fullmatch(pattern, column)] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in MANUAL if any(commands_in(page))], ids=name_of)
def test_every_command_parses(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("outputs/idea", "outputs/runs/SIZE/RULE/seed0"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "docs").symlink_to(CHECKOUT / "docs")
    for verb, *arguments in commands_in(page):
        assert parse(verb, arguments).configs(), arguments


@pytest.mark.slow
def test_the_toy_commands_run(toy):
    from tests.references import SMALL_OVERRIDES, save_reference

    folder = toy.root.parent
    for page in MANUAL:
        for file, source in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page.read_text(), re.S):
            (folder / file).write_text(source)

    # A small random model stands in for GPT-2, a few files for the text, and two steps for a run.
    measured = [f"reference.source={save_reference(folder / 'model')}", *SMALL_OVERRIDES]
    measured += ["data=files", f"data.path={toy.text}", *toy.settings]
    trained = [each for each in SHAPE.split() if not each.startswith(("size.lay", "size.wid"))]
    trained += [*measured, "train.steps=2", "train.runs_per_card=1", "seed=0"]
    design = ["search.shapes=4", "search.explore_seeds=1", "search.confirm_seeds=2"]
    smaller = {"allocate": measured, "train": trained, "search": [*trained, *design], "report": []}

    printed = ""
    for verb, *arguments in (command for page in MANUAL for command in commands_in(page)):
        is_toy = "size=tiny" in arguments or any("root=outputs/" in each for each in arguments)
        is_quickstart = "allocation=uniform,cosine,topo_hyper" in arguments  # it has its own test
        if is_toy and not is_quickstart:
            printed += geoalloc(verb, *arguments, *smaller[verb], cwd=folder).stdout

    def finished(root):
        runs = load_results(toy.root / root)
        return set(runs.allocation[runs.status == "finished"])

    assert "ain confirmed" in printed
    assert len(finished("rehearsal")) == 5
    assert finished("idea") == {"uniform", "valley"}
    assert (toy.root / "idea/report/report.html").exists()
    assert "by_dimension from model" in printed
    assert "update from model" in printed


def test_the_widths_in_python():
    source = re.search(
        r"from geoalloc import.*?(?=```)", (CHECKOUT / "docs/allocation.md").read_text(), re.S
    )[0]
    names = {}
    exec(source, names)
    examples = re.findall(r"(.*)  # (.*)", source)
    assert len(examples) == 2
    for call, shown in examples:
        assert repr(eval(call, names)) == shown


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
