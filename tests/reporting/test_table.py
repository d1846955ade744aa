"""`report table=`."""

import csv
import io
import random
from pathlib import Path

import pytest

from geoalloc.errors import UserError
from geoalloc.reporting.settings import ReportConfig
from geoalloc.reporting.table import read_cells, read_table
from tests.reporting.sweeps import read_sheet, shaped, write_run, write_seeds, write_shape
from tests.running import geoalloc

STUDY = Path(__file__).parents[2] / "docs/study_runs.csv"
HEADER = "allocation,seed,val_loss,widths"
CLEAN = f"{HEADER}\nuniform,0,3.535,2176 2176\nlaté,0,3.5,2048 2304\n"


@pytest.fixture
def read(tmp_path):
    def run(content):
        path = tmp_path / "mine.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, "uniform")

    return run


@pytest.mark.slow
def test_the_released_study_gives_the_worked_values(tmp_path):
    text = geoalloc("report", f"table={STUDY}", cwd=tmp_path, env={"COLUMNS": "80"}).stdout
    folder = tmp_path / "outputs/report"
    terms = read_sheet(folder / "surface.csv")
    assert [
        [r["term"], *(round(float(r[key]), 4) for key in ("estimate", "se", "df"))] for r in terms
    ] == [
        ["tilt", -0.0483, 0.0155, 39],
        ["bow", -0.0573, 0.0249, 39],
        ["unevenness", -0.0385, 0.0518, 39],
    ]
    rows = {row["allocation"]: row for row in read_sheet(folder / "deltas.csv")}
    topo = [float(rows["topo_hyper"][key]) for key in ("tilt", "bow", "fit_delta")]
    assert topo == pytest.approx([-0.2074, 0.0960, 0.0024], abs=5e-5)
    assert float(rows["topo_hyper_reversed"]["fit_delta"]) == pytest.approx(-0.0176, abs=5e-5)
    assert {row["verdict"] for row in rows.values()} == {"", "not resolved"}
    details = (folder / "deltas.md").read_text()
    assert "F(3, 39) = 11.69, p = 1.3e-05" in details and "F(4, 35) = 0.745, p = 0.57" in details
    assert "only a prediction" in text and len(text.splitlines()) < 30
    assert (folder / "surface.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        ("sep=;\n" + CLEAN.replace(",", ";").replace(".", ",")).encode("cp1252"),
        "My runs,,,\n\n" + CLEAN.replace("\nlat", f"\n,,,\n{HEADER}\nlat") + "Mean,,3.52,\n",
        CLEAN + "laté,0,3.5,2048 2304\n",
        CLEAN + "laté,mean,3.5,2048 2304\n",
        f"Name,{HEADER}\nx,uniform,0,3.535,2176 2176\ny,laté,0,3.5,2048 2304\nTotal,,0,7.035,\n",
        ',Widths ,Val Loss,Rule,SEED,notes\n0,"[2176, 2176]",3.535E+00, Uniform,0.0,\n'
        '1,"2048,2304",3.50,late\u0301,0,ok',
        f'{HEADER}\nuniform,0,3.535,"2,176 2,176"\nlaté,0,3.5,2048;2304\n',
        "| allocation | seed | val/loss | widths |\n|---|---|---|---|\n"
        "| uniform | 0 | 3.535 | 2176-2176 |\n| laté | 0 | 3.5 | (2048, 2304) |\n",
    ],
)
def test_a_table_is_read_however_it_was_saved(content, read):
    runs = [
        (r.identity.allocation, r.identity.seed, r.final_loss, r.identity.widths)
        for r in read(content)
    ]
    assert runs == [("uniform", 0, 3.535, [2176, 2176]), ("laté", 0, 3.5, [2048, 2304])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header row with the columns allocation, seed, val_loss, widths. Save it as CSV"),
        (b"PK\x03\x04\x81\x8d\x00\xff\x90", "Save it as CSV"),
        (
            "allocation,seed,loss,widths\n",
            "columns val_loss. Its columns are allocation, seed, loss",
        ),
        (HEADER, "no runs below it"),
        (CLEAN + "a,1,#DIV/0!,2176 2176", "line 4: val_loss must be a number, not '#DIV/0!'"),
        (CLEAN + "a,1.5,3,2176 2176", "line 4: seed must be a whole number"),
        (CLEAN + "a,,3,2176 2176", "line 4: seed is empty"),
        (CLEAN + "a,1,3,", "line 4: widths is empty"),
        (CLEAN + ",1,3.6,\n,2,3.7,", "line 4: allocation is empty.*merged"),
        (CLEAN + "a,,3.6,", "line 4: widths is empty"),
        (f"{HEADER},status\na,0,3,,missing", "line 2: widths is empty"),
        (CLEAN + "a,1,3,2176,2176", "line 4: it has 5 cells, and the header 4"),
        (CLEAN + "a,1,3,4400 -48", "line 4: widths must be a whole number"),
        (CLEAN + 'a,1,3,"2,000,2,352"', "line 4: widths must be a whole number"),
        (CLEAN + "a,1,3,0 0", "line 4: widths must be a whole number"),
        (CLEAN + "a,1,3,2176 217", "line 4: its 2 widths sum to 2393, where other runs have 2"),
        (CLEAN + "a,1,3,2176 1088 1088", "line 4: its 3 widths"),
        (CLEAN + "uniform,0,3.6,2176 2176", "line 4: .* of line 2, and another val_loss"),
        (f"{HEADER},size\nuniform,0,3,8 8,big\na,0,3,9 7,", "line 3: size is empty"),
        (f"{HEADER},status\nuniform,0,3,8 8,maybe", "line 2: status must be"),
        (f"{HEADER},seed\nuniform,0,3,8 8,1", "two columns give seed"),
    ],
)
def test_a_fault_is_named_with_its_line(content, message, read):
    with pytest.raises(UserError, match=message):
        read(content)


def test_a_name_typed_in_another_way_is_the_same_name(read):
    rows = ["Uniform,0,3,8 8,big", "uniform.,1,3,8 8,BIG", "a,0,3,9 7,big", "ａ,1,3,9 7,big"]
    runs = read("\n".join([f"{HEADER},size", *rows]))
    assert {(r.identity.allocation, r.identity.size) for r in runs} == {
        ("uniform", "big"),
        ("a", "big"),
    }


def test_a_table_must_be_a_file(tmp_path):
    with pytest.raises(UserError, match="is not a file"):
        ReportConfig(table=str(tmp_path))


def test_runs_that_did_not_finish_stay_in_their_protocol(read):
    runs = read(
        f'{HEADER},steps\nuniform,0,3,8 8,"1,500"\na,0,NaN,9 7,212\na,1,n/a,9 7,\na,2,3,9 7,1500\n'
    )
    assert sorted(run.outcome for run in runs) == ["diverged", "finished", "finished", "unfinished"]
    assert len({run.identity.protocol for run in runs}) == 1


@pytest.mark.parametrize("column", ["lr", "size", "protocol", "tokens", "train.dropout", "dataset"])
def test_rows_that_differ_in_a_setting_are_never_paired(column, tmp_path, report):
    table = tmp_path / "mine.csv"
    table.write_text(f"{HEADER},{column}\nuniform,0,3,8 8,1\na,0,2,9 7,2\nb,0,2.5,7 9,1\n")
    _, rows = report(table=str(table))
    assert {row["allocation"]: row["delta"] for row in rows} == {
        "uniform": "",
        "a": "",
        "b": "-0.5",
    }


def test_slightly_unequal_totals_are_stated(tmp_path, report):
    (table := tmp_path / "mine.csv").write_text(CLEAN.replace("2304", "2336"))
    assert "laté and the baseline also differ in total_width" in report(table=str(table))[0]


@pytest.mark.slow
def test_the_reports_own_runs_give_the_same_report_and_are_kept(tmp_path, report):
    places = {"uniform": (0, 0), "-early": (-0.3, 0), "b": (0.2, 0.2), "c": (0, -0.2)}
    for rate in (0.001, 0.002):
        own = {"settings": {"train.lr": rate}, "shift": rate}
        for name, place in places.items():
            write_shape(tmp_path, name, shaped(*place), range(3), **own)
        write_shape(
            tmp_path, "s", shaped(0.1, 0), [0], rule={"train.width_scaling": "fan_in"}, **own
        )
    write_run(tmp_path, "d", 0, "diverged", widths=shaped(0.5, 0), steps=3)
    write_run(tmp_path, "d", 1, "unfinished", widths=shaped(0.5, 0))

    def results(**settings):
        report(**settings)
        sheets = (
            read_sheet(tmp_path / f"report/{name}.csv") for name in ("deltas", "surface", "across")
        )
        # These made-up runs are not named by their widths, and have no metrics.csv if they diverge.
        idle = dict.fromkeys(("variant", "baseline_variant", "damaged"))
        return [[row | idle for row in rows] for rows in sheets]

    expected, table = results(), tmp_path / "report/runs.csv"
    written = table.read_bytes()
    assert all(expected)
    assert results(table=str(table)) == expected
    assert table.read_bytes() == written


def test_the_reports_own_runs_give_the_same_worths(tmp_path, report):
    for hidden, loss in ((32, 4.0), (64, 3.5)):
        shape = {"hidden": hidden, "heads": 2, "context": 64, "vocab": 5000, "family": "llama"}
        settings = {f"size.{key}": value for key, value in shape.items()}
        own = {"size": f"h{hidden}", "parameters": hidden**2, "settings": settings}
        write_seeds(tmp_path, "uniform", [loss, loss + 0.1], **own)
        write_seeds(tmp_path, "late", [loss - 0.02, loss + 0.09], widths=[8, 40], **own)

    def worths(**settings):
        report(**settings)
        rows = read_sheet(tmp_path / "report/across.csv")
        return [float(row["compute_share"]) for row in rows if row["compute_share"]]

    expected = worths()
    assert len(expected) == 2
    assert worths(table=str(tmp_path / "report/runs.csv")) == pytest.approx(expected)


def test_cells_keep_their_text_their_headings_and_their_lines(tmp_path):
    (path := tmp_path / "mine.csv").write_text("My runs\nRule;Seed;Note\n\na;007;NA\nb;1\n")
    assert read_cells(path, ["allocation"]).to_dict("index") == {
        4: {"Rule": "a", "Seed": "007", "Note": "NA"},
        5: {"Rule": "b", "Seed": "1", "Note": ""},
    }


def saved_somehow(runs, rng):
    """The runs as bytes, in one of the many ways in which a spreadsheet or a script saves them."""
    mark, thousands = rng.choice([(".", ","), (",", "."), (".", ""), (",", "")])
    between, around = rng.choice([(" ", "{}"), ("; ", "{}"), (", ", "[{}]")])
    headings = [rng.choice([str.lower, str.upper, str.title])(each) for each in HEADER.split(",")]
    rows = [[*headings, "notes"]]
    for rule, seed, loss, widths in runs:
        listed = between.join(f"{width:,}".replace(",", thousands) for width in widths)
        note = rng.choice(["", "a, b; c", 'said "ok"', "two\nlines"])
        rows.append([rule, seed, repr(loss).replace(".", mark), around.format(listed), note])
    order = rng.sample(range(5), 5)
    rows = [["Runs of May"], []] * rng.randrange(2) + [[row[at] for at in order] for row in rows]
    rows.insert(rng.randrange(len(rows)), [""] * rng.randrange(6))
    csv.writer(
        text := io.StringIO(),
        delimiter=rng.choice(",;\t|"),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        lineterminator=rng.choice(["\n", "\r\n"]),
    ).writerows(rows)
    return text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))


def test_any_runs_come_back_exactly_however_they_were_saved(read):
    rng = random.Random(0)
    for _ in range(150):
        runs, width = [], rng.choice([64, 1024, 14336])
        for rule in ["uniform", *rng.sample(["laté", "NA", "007", "a,b", 'the "U"', "-x"], 2)]:
            moved = rng.randrange(1, width) * (rule != "uniform")
            widths = [width - moved, width, width + moved]
            runs += [(rule, seed, rng.uniform(1, 9), widths) for seed in rng.sample(range(9999), 2)]
        content = saved_somehow(runs, rng)
        found = [(r.identity, r.final_loss) for r in read(content)]
        assert [(e.allocation, e.seed, loss, e.widths) for e, loss in found] == runs, content
