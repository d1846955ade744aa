"""The study page's command, run on the shipped table, gives the page's numbers."""

import json
import math
import re
import shutil

import pytest

from tests.reporting.sweeps import read_sheet
from tests.running import CHECKOUT, geoalloc

pytestmark = pytest.mark.slow

PAGE = " ".join((CHECKOUT / "docs/study.md").read_text().split())
NAMES = {
    "topo_hyper": "`topo_hyper`",
    "no_first_ffn": "`no_first_ffn`",
    "shape": "the search's choice",
}


def report_on(tables, arguments, folder):
    shutil.copytree(CHECKOUT / tables, folder / tables)
    geoalloc("report", *arguments.split(), cwd=folder)
    return folder / "outputs/report"


def table_rows(report):
    worths = {
        (row["protocol"], row["variant"]): row
        for row in read_sheet(report / "across.csv")
        if row["setting"] == "size"
    }
    for row in read_sheet(report / "deltas.csv"):
        if row["delta"] and int(row["n"]) > 4:  # not the shapes that only explored
            cells = row | worths[row["protocol"], row["variant"]]
            delta, worth = (
                [float(cells[key]) for key in keys.split()]
                for keys in ("delta t_low t_high p_value", "compute_share compute_low compute_high")
            )
            yield (
                f"| {NAMES[row['allocation']]} | {int(cells['value']):,} | {row['n']} | "
                "{:+.4f} ({:+.4f} to {:+.4f}) | {:.2g} | {:+.1%} ({:+.1%} to {:+.1%}) |"
            ).format(*delta, *worth)


def test_the_pages_table_and_trends(tmp_path):
    (arguments,) = re.findall(r"geoalloc report (table=\S+ root=\S+ out=\S+)", PAGE)
    report = report_on("docs/ladder", arguments, tmp_path)
    rows = [*table_rows(report)]
    assert len(rows) == 7 and [row for row in rows if row not in PAGE] == []

    answer = json.loads((report / "answer.json").read_text())
    assert answer["answer"].startswith("Keep uniform") and len(answer["trends"]) == 2
    for trend in answer["trends"]:
        points = [100 * math.log(10) * trend[key] for key in ("slope", "slope_low", "slope_high")]
        said = "{:+.1f} points for each tenfold of compute (95% interval {:+.1f} to {:+.1f})"
        assert said.format(*points) in PAGE


@pytest.mark.parametrize(
    ("arguments", "deltas"),
    [
        ("table=docs/study/runs.csv root=docs/study out=outputs/report", {"-0.0028", "+0.0145"}),
        ("table=docs/study/second.csv", {"+0.0028"}),
    ],
)
def test_the_direct_searchs_tables_keep_their_result(arguments, deltas, tmp_path):
    rows = read_sheet(report_on("docs/study", arguments, tmp_path) / "deltas.csv")
    confirmed = [row for row in rows if row["n"] == "16" and row["delta"]]
    assert {f"{float(row['delta']):+.4f}" for row in confirmed} == deltas
