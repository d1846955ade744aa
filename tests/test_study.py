"""The study page's commands, run on the shipped tables, give the page's numbers."""

import re
import shutil

import pytest

from tests.reporting.sweeps import read_sheet
from tests.running import CHECKOUT, geoalloc

pytestmark = pytest.mark.slow

PAGE = (CHECKOUT / "docs/study.md").read_text()
CHOICE = "02dad977a3"


@pytest.fixture
def redraw(tmp_path):
    shutil.copytree(CHECKOUT / "docs/study", tmp_path / "docs/study")

    def run(purpose):
        (arguments,) = re.findall(rf"geoalloc report (.*?) +# {purpose}", PAGE)
        geoalloc("report", *arguments.split(), cwd=tmp_path)
        return tmp_path / "outputs/report"

    return run


def as_cells(row):
    delta, low, high, p = (float(row[key]) for key in ("delta", "t_low", "t_high", "p_value"))
    return f"| {delta:+.4f} | {low:+.4f} to {high:+.4f} | {p:.2g} |"


def slopes_in(report):
    keys = ("estimate", "t_low", "t_high")
    rows = ([float(row[key]) for key in keys] for row in read_sheet(report / "surface.csv"))
    return ["{:+.3f} ({:+.3f} to {:+.3f})".format(*row) for row in rows]


def test_the_search_and_its_map(redraw):
    report = redraw("the search")
    rows = {row["variant"]: row for row in read_sheet(report / "deltas.csv")}
    (topo_hyper,) = (row for row in rows.values() if row["allocation"] == "topo_hyper")
    assert f"| the search's choice against uniform {as_cells(rows[CHOICE])}" in PAGE
    assert f"| `topo_hyper` against uniform {as_cells(topo_hyper)}" in PAGE
    for slope, term in zip(slopes_in(report), ("tilt", "bow", "unevenness"), strict=True):
        assert f"{slope} on {term}" in " ".join(PAGE.split())

    verdict = (report / "deltas.md").read_text()
    assert "No gain confirmed" in verdict
    against_choice = re.search(r"the search's choice \((\S+) nats, (\S+ to \S+)\)", verdict)
    assert "against the choice | {} | {} |".format(*against_choice.groups()) in PAGE


def test_the_second_corpus(redraw):
    rows = {row["variant"]: row for row in read_sheet(redraw("the second corpus") / "deltas.csv")}
    assert f"on the second corpus {as_cells(rows[CHOICE])}" in PAGE


def test_the_retrained_models_match_the_originals():
    (bound,) = re.findall(r"within ([\d.]+) of the originals", PAGE)
    originals = read_sheet(CHECKOUT / "docs/study/runs.csv")
    losses = {(row["variant"], row["seed"]): float(row["val_loss"]) for row in originals}
    gaps = [
        abs(float(row["manuals_loss"]) - losses[row["variant"], row["seed"]])
        for row in read_sheet(CHECKOUT / "docs/study/second.csv")
    ]
    assert len(gaps) == 32
    assert max(gaps) < float(bound)
