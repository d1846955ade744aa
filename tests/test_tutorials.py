"""Each tutorial's commands, in order and in a real shell, with settings that make them small."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from geoalloc import load_results
from tests.allocation.test_allocate import layer_rows
from tests.references import SMALL_OVERRIDES, save_reference
from tests.reporting.sweeps import read_sheet
from tests.running import CHECKOUT, copy_of_scripts
from tests.toy_runs import SHAPE

TUTORIALS = CHECKOUT / "docs/tutorials"
_COMMAND = re.compile(r"^    \S.*(?:\n     .*)*", re.MULTILINE)
_END = "--- end of command ---"


def commands_in(text):
    """A command is an indented line, and the lines under it that are indented further."""
    return [" ".join(each.replace("\\\n", "").split()) for each in re.findall(_COMMAND, text)]


@pytest.fixture
def follow(toy):
    """Gives what each `geoalloc` or `launch/` command printed. `extra` is by verb."""
    clone = copy_of_scripts(toy.root.parent / "clone")
    toy.text.rename(clone / "my_texts")
    # A small random model stands in for GPT-2, and a few files for every corpus.
    measured = [f"reference.source={save_reference(clone / 'model')}", *SMALL_OVERRIDES]
    measured += ["data=files", "data.path=my_texts/"]
    trained = [*measured, *SHAPE.split(), "size.heads=2", "size.multiple=4", "train.steps=2"]
    trained += ["train.runs_per_card=1"]

    def run(name, **extra):
        added = {"allocate": measured, "train": trained, "search": trained, "bench": trained}
        cases = "".join(
            f'{verb}) set -- "$@" {shlex.join(own)} {extra.get(verb, "")};; '
            for verb, own in added.items()
        )
        program = clone / ".venv/bin/geoalloc"
        program.write_text(
            f'#!/bin/sh\ncase "$1" in {cases}esac\nexec "{sys.executable}" -P -m geoalloc "$@"'
        )
        program.chmod(0o755)
        page = (TUTORIALS / name).read_text()
        for file, source in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.DOTALL):
            (clone / file).write_text(source)
        commands = commands_in(re.sub("```.*?```", "", page, flags=re.DOTALL))
        script = "".join(f"{command}\necho '{_END}'\n" for command in commands)
        process = subprocess.run(
            ["bash", "-ec", script], cwd=clone, capture_output=True, text=True, timeout=900
        )
        assert process.returncode == 0, process.stdout + process.stderr
        printed = zip(commands, process.stdout.split(f"{_END}\n")[:-1], strict=True)
        return [text for command, text in printed if command.startswith(("geoalloc", "launch/"))]

    run.clone = clone
    return run


@pytest.mark.slow
def test_reproduce_the_paper(follow):
    # With one root, the full experiment finds the rehearsal's runs.
    (follow.clone / "outputs").mkdir()
    (follow.clone / "outputs/rehearsal").symlink_to(".")
    _, price, bench, _, status = follow("paper.md", train="seed=0", bench="bench.seconds=0.1")
    rules = {"uniform", "cosine", "topo_hyper", "gromov_sphere", "anti_topo_raw"}
    report = follow.clone / "outputs/report"
    assert {row["allocation"] for row in read_sheet(report / "deltas.csv")} == rules
    assert (report / "deltas.tex").exists()
    assert price.endswith("5 finished\n")
    assert "25 runs" in bench
    assert status.count("done ") >= 5


@pytest.mark.slow
def test_find_my_models_widths(follow):
    (follow.clone / "outputs").mkdir()
    (follow.clone / "outputs/toy").symlink_to(".")
    same = "train.tokens=1e4 "  # so that the real search finds the rehearsal's runs
    design = "search.shapes=4 search.explore_seeds=1 search.confirm_seeds=2"
    rehearsal, _, verdict, _, report, _ = follow(
        "widths.md", search=same + design, train=same + "seed=1"
    )
    assert "ain confirmed" in rehearsal
    assert "on the fresh seeds 1 2" in " ".join(verdict.split())
    assert "On 1 of those seeds, topo_hyper is" in " ".join(report.split())
    widths = json.loads((follow.clone / "widths.json").read_text())["widths"]
    assert sum(widths) == 24 * 3072
    assert widths[-1] > widths[0] > widths[8]


@pytest.mark.slow
def test_test_my_own_idea(follow):
    _, valley, _, report, informed, update = follow("own-idea.md", train="seed=0")
    assert [int(row[1]) for row in layer_rows(valley)] == [256, 128, 128, 256]
    assert "valley against uniform" in report
    runs = load_results(follow.clone / "outputs/idea")
    assert sorted(runs.allocation[runs.status == "finished"]) == ["uniform", "valley"]
    for name, shown in (("by_dimension", informed), ("update", update)):
        assert shown.startswith(f"{name} from model")
        assert sum(int(row[1]) for row in layer_rows(shown)) == 4 * 192


@pytest.mark.parametrize("page", sorted(TUTORIALS.iterdir()), ids=lambda page: page.name)
def test_the_readme_gives_each_job_in_its_tutorials_commands(page):
    readme, tutorial = (CHECKOUT / "README.md").read_text(), page.read_text()
    title = tutorial.splitlines()[0]
    job = re.search(f"\n##?{title}\n(.*?)\n##", readme, re.DOTALL)[1]
    assert f"docs/tutorials/{page.name}" in job
    assert set() < set(commands_in(job)) <= set(commands_in(tutorial))
    assert all(block in tutorial for block in re.findall("```.*?```", job, re.DOTALL))
