"""`report metric=`, and `load_results`, on scores that are chosen and not measured."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from geoalloc.errors import UserError
from geoalloc.evaluate import print_scores
from geoalloc.evaluation.stored import find_evaluations, read_score
from geoalloc.report import report as write_report
from geoalloc.reporting.settings import Filters, ReportConfig
from geoalloc.reporting.sheets import load_results
from geoalloc.runs import find_runs
from tests.reporting.sweeps import (
    read_sheet,
    shaped,
    write_run,
    write_scores,
    write_search,
    write_seeds,
    write_shape,
)

UNIFORM, GOOD = [3.1, 5.1, 4.2], [2.1, 4.11, 3.19]


@pytest.fixture
def root(tmp_path):
    write_seeds(tmp_path, "uniform", UNIFORM)
    write_seeds(tmp_path, "good", GOOD)
    return tmp_path


@pytest.fixture
def figures(monkeypatch):
    """Those that a report drew, by name. They are not rendered."""
    drawn = {}

    def keep(figure, stem):
        drawn[stem.name] = figure
        stem.with_suffix(".png").touch()
        return stem.with_suffix(".png")

    monkeypatch.setattr("geoalloc.figures.save_figure", keep)
    return drawn


@pytest.fixture
def report(tmp_path, capsys, figures):
    """Gives the printed text and deltas.md on one line, and the folder."""

    def run(metric="quiz", **settings):
        write_report(config := ReportConfig(root=str(tmp_path), metric=metric, **settings))
        text = capsys.readouterr().out + (config.out_path / "deltas.md").read_text()
        return " ".join(text.replace("\\", "").split()), config.out_path

    return run


def mirrored(run):
    """An accuracy that ranks the runs as their losses do."""
    return 1 - run.final_loss / 10


@pytest.mark.parametrize(
    ("accuracy", "verdict", "delta"),
    [(mirrored, "better", 0.1), (lambda run: run.final_loss / 10, "worse", -0.1)],
)
def test_higher_is_better_where_the_evaluation_says_so(root, report, accuracy, verdict, delta):
    write_scores(root, "quiz", accuracy)
    text, out = report()
    assert f"good is {verdict} than uniform: Δ is {delta:+.4f} (95% interval" in text
    assert "Above 0 is better" in text
    row = read_sheet(out / "deltas.csv")[1]
    assert (row["verdict"], row["metric"], row["better"]) == (verdict, "quiz.acc", "higher")
    assert float(row["delta"]) == pytest.approx(delta)
    assert float(row["score"]) == pytest.approx(
        load_results(root).query("allocation == 'good'").quiz.mean()
    )


@pytest.mark.slow
def test_the_fit_mirrors_that_of_the_loss_and_nothing_speaks_of_a_loss(tmp_path, report, figures):
    write_search(tmp_path, confirmed=True, delta=-0.02, t_low=-0.03, t_high=-0.01, diverged=0)
    write_shape(tmp_path, "uniform", [128] * 6, range(3), shift=0.1, settings={"train.lr": 0.01})
    for name, widths in {"uniform": [128] * 6, "late": shaped(0.2, 0)}.items():
        write_shape(tmp_path, name, widths, range(3), shift=-0.1, settings={"train.steps": 20})
    write_scores(tmp_path, "quiz", mirrored)
    (by_loss, first), (text, out) = report("val_loss"), report()
    assert "the loss is lower with wider late layers and wider ends" in by_loss
    assert "the acc is higher with wider late layers and wider ends" in text
    assert "The best rate for uniform is train.lr=0.001, with a mean acc of" in text
    for sheet, same, opposite in (
        ("surface", ["p_value"], "estimate"),
        ("deltas", ["p_holm", "verdict"], "fit_delta"),
        ("predictions", ["allocation"], "fit_delta"),
        ("across", ["best_rate", "compute_share", "compute_low", "compute_high"], "delta"),
    ):
        losses, scores = (read_sheet(each / f"{sheet}.csv") for each in (first, out))
        assert all(any(row[key] for row in losses) for key in (*same, opposite))
        for loss, score in zip(losses, scores, strict=True):
            assert float(score[opposite] or 0) == pytest.approx(-float(loss[opposite] or 0) / 10)
            for key in same:
                assert score[key] == loss[key] or float(score[key]) == pytest.approx(
                    float(loss[key])
                )
    assert {path.stem for path in out.glob("*.png")} == {
        "forest",
        "surface",
        "across",
        "widths",
        "worth",
    }
    from matplotlib.text import Text

    written = [p.read_text() for p in out.iterdir() if p.suffix != ".png" and p.name != "runs.csv"]
    drawn = [each.get_text() for p in out.glob("*.png") for each in figures[p.stem].findobj(Text)]
    assert not re.findall(
        r"(?i).{0,20}(?:\bnats|perplexity|loss|gain confirmed)", " ".join([text, *written, *drawn])
    )
    assert any("right is better" in each for each in drawn)
    bands = figures["surface"].axes[0].collections[-1]
    red, _, blue, _ = bands.get_facecolor()[-1]
    assert blue > red


def test_a_loss_in_nats_keeps_its_perplexity_and_the_papers_effect(root, report):
    write_scores(root, "wiki", lambda run: run.final_loss + 1, ("loss", "loss", "nats", False))
    write_scores(root, "quiz", mirrored)
    text, out = report("wiki")
    assert "good is better than uniform: Δ is -1.0000 nats" in text
    assert "perplexity" in text and "find 0.019 nats" in text
    assert not list(out.glob("*curves*"))
    assert "find 0.006 with" in report()[0]
    assert "find 0.05 with" in report(effect=0.05)[0]


def test_memory_is_exact_so_it_needs_no_test(root, report):
    write_seeds(root, "same", UNIFORM)
    memory = {"uniform": 100.0, "good": 101.5, "same": 100.0}
    measure = ("memory", "memory", "MiB", False)
    write_scores(root, "speed", lambda run: memory[run.identity.allocation], measure, "speed")
    text, _ = report("speed.memory")
    assert "good 3 +1.50 - worse" in text
    assert (
        "same is equal against uniform: Δ is exactly +0.00 MiB" in text and "pooled fit" not in text
    )


def test_runs_without_a_score_are_named_beside_the_verdict(root, report):
    write_run(root, "uniform", 3, 4.0)
    write_run(root, "good", 3, 9.0)
    write_run(root, "good", 4, "diverged")
    write_seeds(root, "late", UNIFORM)
    write_seeds(root, "uniform", UNIFORM, size="big")
    scored = lambda run: run.size == "tiny" and run.allocation != "late"  # noqa: E731
    chosen = [run for run in find_runs(root) if scored(run.identity) and run.final_loss]
    write_scores(root, "quiz", lambda r: mirrored(r) if r.final_loss < 9 else None, runs=chosen)
    text, out = report()
    assert "good is better than uniform where neither diverged" in text
    assert "neither diverged, leaving out 2 of its 5 runs" in text
    assert "? good has no score for seed 3" in text
    assert "late ? 0 - - not resolved" in text
    assert "without a score are left out: big-" in text
    assert [row["unscored"] for row in read_sheet(out / "deltas.csv")] == ["", "3", "0 1 2"]
    with pytest.raises(UserError, match="No run to report has a score"):
        report(only=Filters(size="big"))


def test_a_stale_score_is_none_and_a_misplaced_one_is_refused(root, report):
    write_scores(root, "quiz", mirrored)
    write_run(root, "good", 0, 2.1, weights_sha256="new")
    assert "? good has no score for seed 0" in report()[0]
    _, one, two = sorted(root.glob("evaluations/quiz/*/good-*/*.json"))
    two.write_bytes(one.read_bytes())
    with pytest.raises(UserError, match=r"seed2.json belongs to .*seed1"):
        report()


def test_pairs_that_were_scored_on_other_hardware_are_marked(root, report):
    write_scores(root, "quiz", mirrored)
    path = next(root.glob("evaluations/quiz/*/good-*/seed1.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"hardware": "a card"}))
    assert "also differ in the evaluation's hardware" in report()[0]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"precision": "bf16-mixed"}))
    assert read_sheet(report()[1] / "deltas.csv")[1]["seeds"] == "0 2"


def test_a_name_never_means_one_of_its_parts(root, report):
    """As a group of groups was stored when it lost its own score."""
    write_scores(root, "mmlu", mirrored, ("mmlu_abstract_algebra.acc", "acc", "", True))
    with pytest.raises(UserError, match=r"no score of its own.*mmlu\.mmlu_abstract_algebra\.acc"):
        report("mmlu")
    assert "mmlu" not in load_results(root)
    assert "good is better" in report("mmlu.mmlu_abstract_algebra.acc")[0]


@pytest.mark.slow
def test_the_report_on_val_loss_is_not_replaced_unnoticed(root, report, caplog):
    write_scores(root, "quiz", mirrored)
    _, first = report("val_loss")
    before = (first / "deltas.csv").read_bytes()
    assert report()[1] == root / "report-quiz"
    report("quiz.acc", out=str(root / "report-quiz"))
    assert (first / "deltas.csv").read_bytes() == before and "replaces" not in caplog.text
    report(out=str(first))
    assert "this report on quiz.acc replaces one on val_loss" in caplog.text
    assert not list(first.glob("*curves*"))


def test_the_table_of_scores_says_which_variant_a_number_is(root, capsys):
    for tilt in (0.1, 0.2):
        write_run(root, "shape", 0, 10 * tilt, rule={"tilt": tilt})
    write_scores(root, "quiz", mirrored)
    (evaluation,) = find_evaluations(root)
    scores = [(run, read_score(root, evaluation, run)) for run in find_runs(root)]
    print_scores(evaluation, scores)
    text = " ".join(capsys.readouterr().out.split())
    assert "shape #2 1 0.8000" in text and re.search(r"shape #2 is shape-\w+: tilt=0.2", text)


def test_an_unknown_metric_lists_the_known(root, report):
    write_scores(root, "quiz", mirrored)
    with pytest.raises(UserError, match="Choose from val_loss, quiz, or"):
        report("quz")
    with pytest.raises(UserError, match=r"Choose from quiz\.acc, or"):
        report("quiz.f1")
    with pytest.raises(UserError, match="dashboard= is for val_loss"):
        report(dashboard=True)


def test_a_read_only_root_sends_everything_to_out(root, monkeypatch, tmp_path_factory):
    # Permissions do not bind the superuser, so the system's answer is made up.
    access, out = os.access, tmp_path_factory.mktemp("out") / "new"
    barred = lambda path, mode: mode & os.W_OK and Path(path).is_relative_to(root)  # noqa: E731
    assert ReportConfig(str(root), str(out)).logs_path == root / "logs"
    monkeypatch.setattr(os, "access", lambda *asked: not barred(*asked) and access(*asked))
    assert ReportConfig(str(root), str(out)).logs_path == out / "logs"
    with pytest.raises(UserError, match=r"cannot be written\. Give another folder with out="):
        ReportConfig(str(root))


def test_load_results_has_a_row_for_every_run(root):
    write_run(root, "good", 10, "diverged")
    write_run(root, "uniform", 3, "unfinished", settings={"size.tied": False})
    write_scores(root, "quiz", mirrored)
    results = load_results(str(root))
    good = results[results.allocation == "good"]
    assert list(good.seed) == [0, 1, 2, 10]
    assert list(good.val_loss) == pytest.approx([*GOOD, float("nan")], nan_ok=True)
    assert list(good["quiz.acc"]) == pytest.approx(list(1 - good.val_loss / 10), nan_ok=True)
    assert results.status.value_counts().to_dict() == {
        "finished": 6,
        "diverged": 1,
        "unfinished": 1,
    }
    assert results["size.tied"].value_counts().to_dict() == {True: 7, False: 1}
    assert (good["train.lr"].iloc[0], good.widths.iloc[0]) == (0.001, [16, 32])


def test_load_results_of_an_empty_root_has_columns_and_a_missing_root_is_an_error(tmp_path):
    assert load_results(tmp_path).query("seed == 0").val_loss.empty
    with pytest.raises(ValueError, match="is not a folder"):
        load_results(tmp_path / "typo")


@pytest.mark.slow
def test_load_results_reads_the_first_release_without_torch():
    stored = Path(__file__).parents[1] / "release/stored/outputs"
    program = (
        "import sys; from geoalloc import load_results; "
        "print(load_results(sys.argv[1]).val_loss.count(), 'torch' in sys.modules)"
    )
    shown = subprocess.run(
        [sys.executable, "-c", program, stored], capture_output=True, text=True, timeout=120
    )
    assert shown.stdout.split() == ["4", "False"], shown.stderr
