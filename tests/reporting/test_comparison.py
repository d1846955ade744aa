"""Which runs are paired, their verdicts, and the files that the command leaves."""

import json
import math
import re
import shutil

import pytest

from geoalloc import load_results
from geoalloc.data.scoring import RUN_WARNINGS
from geoalloc.errors import UserError
from geoalloc.reporting.settings import Filters, ReportConfig
from geoalloc.store import write_json
from tests.allocation.profiles import noisy_profile, stored
from tests.reporting.sweeps import read_sheet, write_run, write_seeds
from tests.running import geoalloc

UNIFORM = [3.1, 5.1, 4.2]


@pytest.fixture
def root(tmp_path):
    write_seeds(tmp_path, "uniform", UNIFORM)
    return tmp_path


def cells(row, names):
    return [row[name] for name in names.split()]


def test_a_warning_about_the_corpus_reaches_every_format(root, report):
    stored = next(root.glob("runs/*/*/seed1")) / RUN_WARNINGS
    write_json(stored, {"warnings": ["It holds <|endoftext|>."]}, format=1)
    assert "It holds <|endoftext|>." in report()[0]
    for name in ("report.html", "deltas.md", "deltas.tex"):
        written = (root / "report" / name).read_text()
        assert "endoftext" in written and "<|endoftext|>" not in written


def test_every_column(root, report):
    write_seeds(root, "cosine", [3.0, 4.9, 3.6])
    write_seeds(root, "linear", [3.2, 5.0, 4.3])
    text, (uniform, cosine, linear) = report()
    # By the closed form of the t distribution with two degrees of freedom.
    expected = {"n": 3, "loss": 3.833333, "loss_sd": 0.971253, "perplexity": math.exp(11.5 / 3)}
    expected |= {"delta": -0.3, "delta_sd": 0.264575, "p_value": 0.188497, "p_holm": 0.376995}
    expected |= {"normal_low": -0.599395, "normal_high": -0.000605}
    expected |= {"t_low": -0.957241, "t_high": 0.357241}
    assert {key: float(cosine[key]) for key in expected} == pytest.approx(expected, abs=2e-6)
    assert cells(cosine, "size allocation baseline") == ["tiny", "cosine", "uniform"]
    assert linear["p_holm"] == linear["p_value"]
    assert cells(uniform, "allocation n delta p_value") == ["uniform", "3", "", ""]
    assert "cosine 3 3.8333 ± 0.9713 46.22 -0.3000 -0.5994 to -0.0006" in text
    assert "cosine 0.2646 -0.9572 to +0.3572 0.19 0.25 0.38 1,524 (1,846) not resolved" in text
    assert cells(cosine, "p_sign_flip effect verdict") == ["0.25", "0.019", "not resolved"]
    assert cells(report(effect=0.3)[1][1], "seeds_needed seeds_needed_holm") == ["9", "11"]


@pytest.mark.slow
def test_the_verdict_is_holms_and_not_the_intervals(root, report):
    write_seeds(root, "good", [2.1, 4.11, 3.19])
    write_seeds(root, "bad", [4.1, 6.11, 5.19])
    write_seeds(root, "lucky", [2.8, 4.7, 3.7])  # p = 0.02 alone
    write_seeds(root, "other", [3.2, 5.0, 4.3])
    write_seeds(root, "same", [3.0, 5.2, 4.2])
    text, rows = report()
    found = {row["allocation"]: row for row in rows}
    assert float(found["lucky"]["t_high"]) < 0
    assert {name: row["verdict"] for name, row in found.items()} == {
        **{"uniform": "", "good": "better", "bad": "worse"},
        **dict.fromkeys(["lucky", "other", "same"], "not resolved"),
    }
    assert "good is better than uniform: Δ is -1.0000 nats (95% interval -1.0248 to -0.9752" in text
    assert "bad 3 +1.0000 +0.9752 to +1.0248 worse" in text
    assert "uniform 3 +1.0000 +0.9752 to +1.0248 worse" in report(baseline="good")[0]
    assert "lucky is better than uniform" in report(only=Filters(allocation="lucky"))[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("who", "where"),
    [("good", {"seed": 3}), ("good", {"seed": 0, "replicate": 1}), ("uniform", {"seed": 3})],
)
def test_a_diverged_run_qualifies_the_verdict(who, where, root, report):
    write_seeds(root, "good", [2.1, 4.11, 3.19])
    write_run(root, who, loss="diverged", **where)
    text, (_, good) = report()
    assert good["verdict"] == "better where neither diverged"
    assert "good is better than uniform where neither diverged: Δ is -1.0000" in text
    assert f"† {who} diverged in seed {where['seed']}." in text
    text, (_, good) = report(only=Filters(seed="1,2"))
    assert good["verdict"] == "better where neither diverged"
    assert f"† {who} diverged in seed {where['seed']}" in text


def test_a_verdict_says_when_other_rules_have_no_test_to_correct_for(root, report):
    write_seeds(root, "good", [2.1, 4.11, 3.19])
    write_seeds(root, "late", [3.0])
    assert "The correction covers only 1 of 2 rules" in report()[0]
    with pytest.raises(UserError, match="has allocation=late"):
        report(only=Filters(allocation="late", seed="1"))


@pytest.mark.slow
def test_filters_keep_the_baseline_and_are_stated(root, report):
    write_seeds(root, "cosine", [3.0, 4.9, 3.6])
    write_seeds(root, "linear", [3.2, 5.0, 4.3])
    write_seeds(root, "cosine", [2.0], size="small", parameters=2000)
    text, rows = report(only=Filters(size="tiny", allocation="cosine", seed="[0, 2]"))
    assert [cells(row, "allocation seeds missing") for row in rows] == [
        ["uniform", "0 2", ""],
        ["cosine", "0 2", ""],
    ]
    assert float(rows[1]["delta"]) == pytest.approx(-0.35)
    assert "Only runs with size=tiny seed=0,2 allocation=cosine are reported" in text
    assert rows[1]["filters"] == "size=tiny seed=0,2 allocation=cosine"
    assert len(report(only=Filters(protocol=rows[0]["protocol"]))[1]) == 3
    with pytest.raises(UserError, match=r"has allocation=cosin\. Choose from: cosine, linear"):
        report(only=Filters(allocation="linear,cosin"))
    with pytest.raises(UserError, match=r"has seed=1\. Choose from: 0"):
        report(only=Filters(size="small", seed="1"))
    with pytest.raises(UserError, match="seed= has an empty value"):
        Filters(seed="0,")


def test_gaps_are_listed_and_only_whole_pairs_count(root, report):
    write_run(root, "uniform", 3, "diverged")
    write_seeds(root, "cosine", [3.0, None, 4.0, 9.0, "unfinished", "diverged"])
    text, (uniform, cosine) = report()
    assert cells(cosine, "n loss seeds missing unfinished diverged") == [
        "2",
        "3.5",
        "0 2",
        "1",
        "4",
        "5",
    ]
    assert float(cosine["delta"]) == pytest.approx(3.5 - 3.65)
    assert cells(uniform, "n diverged missing") == ["3", "3", "4 5"]
    for expected in (
        "uniform † 3",
        "cosine † 2",
        "cosine diverged in seed 5",
        "cosine is unfinished in seed 4",
        "cosine is missing seed 1",
        "cosine has no baseline to pair with for seed 3",
        "paired in seeds 0, 2, where the baseline's loss is 3.6500",
    ):
        assert expected in text
    runs = [run for run in read_sheet(root / "report/runs.csv") if run["allocation"] == "cosine"]
    assert [cells(run, "seed status val_loss") for run in runs] == [
        ["0", "finished", "3.0"],
        ["2", "finished", "4.0"],
        ["3", "finished", "9.0"],
        ["4", "unfinished", ""],
        ["5", "diverged", ""],
        ["1", "missing", ""],
    ]


def test_protocols_are_labelled_and_neither_paired_nor_corrected_together(root, report):
    write_seeds(root, "cosine", [3.0, 4.9, 3.6])
    other = {"settings": {"train.lr": 0.5}}
    write_seeds(root, "uniform", [7.0, 8.0], **other)
    write_seeds(root, "cosine", [8.0, 10.0], **other)
    write_seeds(root, "cosine", [2.0], size="small", parameters=2000)
    text, rows = report()
    found = {row["protocol_label"]: row for row in rows if row["allocation"] == "cosine"}
    assert float(found["train.lr=0.001"]["delta"]) == pytest.approx(-0.3)
    assert float(found["train.lr=0.5"]["delta"]) == 1.5
    assert all(row["p_holm"] == row["p_value"] for row in rows)
    assert cells(found[""], "size baseline n loss delta") == ["small", "", "1", "2.0", ""]
    assert "the baseline, uniform, has no run under this protocol" in text
    assert "train.lr=0.5" in text


def test_the_first_screen_counts_the_rows_and_notes_that_it_leaves_out(root, report):
    for rule in range(18):
        write_seeds(root, f"rule{rule}", [3.0 - rule / 10, "diverged"])
    text, rows = report()
    screen = text.partition("such notes")[0]
    assert "have 2 more rows" in screen and "The details have 12 more" in screen
    assert "rule17 † 1" in screen and "rule0 † 1" not in screen
    assert len(rows) == 19


def test_a_variants_number_means_the_same_settings_at_every_size(tmp_path, report):
    for size, fingerprints in (("tiny", "ab"), ("small", "dc")):
        for reference, variant in zip(("gpt2", "smol"), fingerprints, strict=True):
            rule = {"reference": reference, "size.multiple": len(size)}
            write_run(tmp_path, "topo", 0, 3.0, size=size, rule=rule, variant=variant)
    write_run(tmp_path, "topo", 0, 3.0, size="wide", rule={"reference": "smol"})
    legends = re.findall(r"topo #(\d) is topo-\w+: reference=(\w+)", report()[0])
    assert sorted(legends) == [("1", "gpt2")] * 2 + [("2", "smol")] * 3


def test_a_rule_that_has_only_replicates_has_no_row_of_seeds(tmp_path, report):
    write_run(tmp_path, "uniform", 0, 3.0, replicate=1)
    assert cells(report()[1][0], "n loss") == ["0", ""]


def test_seeds_may_be_larger_than_a_machine_integer(tmp_path, report):
    for rule, loss in (("uniform", 3.0), ("late", 2.5)):
        write_run(tmp_path, rule, 2**100, loss)
    assert cells(report()[1][1], "seeds delta") == [str(2**100), "-0.5"]


@pytest.mark.slow
def test_variants_get_their_own_rows_and_either_can_be_the_baseline(root, report):
    write_seeds(root, "topo", [3.0, 5.0], rule={"reference": "gpt2", "smoothing": 0.08})
    write_seeds(root, "topo", [4.0, 7.0], rule={"reference": "gpt2", "smoothing": 0})
    text, rows = report()
    topo = {row["variant_label"]: row for row in rows[1:]}
    assert cells(topo["smoothing=0.08"], "loss") + cells(topo["smoothing=0"], "loss") == [
        "4.0",
        "5.5",
    ]
    name = f"topo-{topo['smoothing=0']['variant']}"
    assert re.search(rf"topo #\d is {name}: smoothing=0 ", text)
    assert "The reference is gpt2." in text

    text, rows = report(baseline="topo")
    assert "topo has several variants" in text
    assert not any(row["delta"] for row in rows)
    _, rows = report(baseline=name)
    assert cells(rows[1], "variant_label baseline delta") == ["smoothing=0.08", "topo", "-1.5"]


def test_the_baseline_may_be_spelt_as_in_the_paper(root, report):
    write_seeds(root, "anti_topo_raw", [4.1, 6.1, 6.2])
    _, (_, uniform) = report(baseline="anti-topo-raw")
    assert float(uniform["delta"]) == pytest.approx(-4 / 3)


def test_replicates_are_noise_and_never_seeds(root, report):
    write_run(root, "cosine", 0, 3.0)
    write_run(root, "cosine", 0, 3.002, replicate=1)
    write_run(root, "cosine", 0, 3.004, replicate=2)
    write_run(root, "cosine", 0, "diverged", replicate=3)
    write_run(root, "cosine", 1, 5.0, replicate=1)
    write_run(root, "uniform", 0, 3.2, replicate=1, hardware="A100")
    text, (uniform, cosine) = report()
    assert cells(cosine, "n loss loss_sd t_low p_value") == ["1", "3.0", "", "", ""]
    assert uniform["n"] == "3"
    assert "Hardware noise: 3 replicates of cosine, seed 0, have sd 0.002 and range 0.004" in text
    assert "Spread across hardware: 2 replicates of uniform" in text
    assert "cosine, seed 0, replicate 3: diverged" in text
    assert "seed 1, finished only as a replicate" in text
    assert "one seed gives no interval" in text


@pytest.mark.parametrize("key", ["git_commit", "versions", "hardware"])
def test_what_changes_only_rounding_is_named_in_the_verdict(key, root, report):
    write_run(root, "cosine", 0, 3.0)
    write_run(
        root, "cosine", 1, 5.05, **{key: {"torch": "other"} if key == "versions" else "other"}
    )
    text, rows = report()
    assert [row["mismatched"] for row in rows] == ["", key]
    assert "cosine * 2" in text
    assert f"* cosine and the baseline also differ in {key}." in text


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-mixed + 32-true"])
def test_runs_in_other_precisions_are_not_paired(precision, root, report):
    write_seeds(root, "good", [2.1, 4.11, 3.19])
    write_run(root, "uniform", 3, 4.0)
    write_run(root, "good", 3, 1.0, precision=precision)
    for rule, loss in (("uniform", 4.0), ("good", 3.0)):
        write_run(root, rule, 4, loss, precision=precision)
    expected = ["0 1 2", "3 4"] if "+" in precision else ["0 1 2 4", "3"]
    for settings in ({}, {"table": str(root / "report/runs.csv")}):
        text, (_, good) = report(**settings)
        assert float(good["delta"]) == pytest.approx(-1)
        assert cells(good, "seeds unpaired") == expected
        assert good["verdict"] == f"better, leaving out {len(expected[1].split())} of its 5 runs"
        assert "differ in precision, so they are not paired in seed" in text


def test_no_spread_and_no_pairs(root, report):
    write_seeds(root, "cosine", UNIFORM)
    write_seeds(root, "linear", ["diverged"] * 3)
    text, (_, cosine, linear) = report()
    assert cells(cosine, "delta delta_sd t_low p_value p_holm") == ["0.0", "0.0", "", "", ""]
    assert cells(linear, "n loss delta") == ["0", "", ""]
    assert "same Δ in every seed" in text
    assert "linear † 0 - - not resolved" in text


def test_rules_with_equal_widths_are_named(root, report):
    folder = write_run(root, "cosine", 0, 3.0, variant="same")
    folder.parent.rename(folder.parent.with_name("cosine-same"))
    write_run(root, "linear", 0, 3.0, variant="same")
    assert "cosine and linear have the same widths" in report()[0]


@pytest.mark.parametrize(
    "damage",
    [
        None,
        {"val_loss": None},
        {"val_loss": math.nan},
        {"status": "ok"},
        {"seed": "0"},
        {"rule": 1},
    ],
)
def test_a_damaged_result_is_named_and_nothing_is_written(damage, root, report):
    path = write_run(root, "cosine", 0, 3.0) / "result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | damage) if damage else '{"forma')
    with pytest.raises(UserError, match=f"{re.escape(str(path))} is damaged"):
        report()
    assert not (root / "report").exists()


def test_a_copied_run_is_not_counted_twice(root, report):
    folder = write_run(root, "cosine", 0, 3.0)
    shutil.copytree(folder, folder.with_name("seed0-copy"))
    with pytest.raises(UserError, match="seed0-copy hold the same run"):
        report()


def test_profiles_without_runs(tmp_path, report):
    with pytest.raises(UserError, match="no runs and no profiles"):
        report()
    for seed in range(2):
        stored(tmp_path / f"profiles/model-{seed}/profile.json", noisy_profile(seed))
    text, rows = report()
    assert "There are no runs yet, only profiles." in text and not rows
    assert (tmp_path / "report/profiles.png").exists()


def test_no_file_outlives_its_sources(root, report):
    def files():
        always = ("deltas.", "runs.", "report.", "widths.", "loss_curves.", "predictions.")
        always += ("surface.csv", "across.csv", "answer.json")
        names = (path.name for path in (root / "report").iterdir())
        return {name for name in names if not name.startswith(always)}

    stored(root / "profiles/model/profile.json", noisy_profile(0))
    (root / "report").mkdir()
    for name in ("diagnostics.png", "diagnostics.pdf", "diagnostics.csv", "diagnostics.md"):
        (root / "report" / name).write_text("older")
    for name in ("forest.png", "forest.pdf", "delta_curves.png", "surface.png", "across.pdf"):
        (root / "report" / name).write_text("older")
    report()
    assert files() == {"profiles.png", "profiles.pdf", "diagnostics.md"}
    shutil.rmtree(root / "profiles")
    report()
    assert files() == {"diagnostics.md"}


@pytest.mark.slow
def test_the_command_at_80_columns(root):
    write_seeds(root, "[bold]a_rule_with_a_long_name_of_its_own", [13.0, 4.0, "diverged"])
    out = root / "elsewhere"
    write_seeds(root, "uniform", UNIFORM, size="other")
    # Hydra alone would read these as a config group and a sweep, and the protocol as a number.
    filters = (
        "size=tiny,other",
        "seed=0,1",
        "only.allocation='[bold]a_rule_with_a_long_name_of_its_own'",
    )
    write_seeds(root, "left_out", UNIFORM)
    text = geoalloc("report", f"root={root}", f"out={out}", *filters, env={"COLUMNS": "80"}).stdout
    assert "left_out" not in text
    assert "12e3456789" in geoalloc("report", "protocol=12e3456789", "--cfg", "job").stdout
    (row,) = (row for row in read_sheet(out / "deltas.csv") if row["delta"])
    assert f"{float(row['t_low']):+.4f} to {float(row['t_high']):+.4f}" in text
    assert "[bold]a_rule" in text
    assert "…" not in text
    assert max(len(line) for line in text.splitlines() if "geoalloc" not in line) <= 80
    assert len(text.splitlines()) < 30


@pytest.mark.slow
def test_bad_paths_create_nothing(tmp_path):
    process = geoalloc("report", f"root={tmp_path / 'typo'}", succeeds=False)
    assert "is not a folder" in process.stderr
    assert not list(tmp_path.iterdir())
    with pytest.raises(UserError, match="is a file"):
        ReportConfig(root=str(tmp_path), out=__file__)


def cut(keep):
    return lambda text: "".join(text.splitlines(keepends=True)[keep])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("result.json", lambda text: text.replace(": 4.11,", ": 4.12,"), "has val_loss 4.12"),
        ("result.json", lambda text: text.replace("  16,", "  17,"), "differ in widths"),
        ("metrics.csv", cut(slice(7)), "has 10 steps, and metrics.csv has 6"),
        ("metrics.csv", lambda text: text[:-5], "has 10 steps, and metrics.csv has 9"),
        ("metrics.csv", lambda text: "", "cannot be read"),
    ],
)
def test_a_run_whose_files_disagree_is_left_out_and_named(name, edit, cause, root, report):
    write_seeds(root, "good", [2.1, None, 3.19])
    folder = write_run(root, "good", 1, 4.11)
    assert "disagree" not in report()[0]
    (folder / name).write_text(edit((folder / name).read_text()))
    text, (_, good) = report()
    assert f"Thefilesof{folder}disagree" in text.replace(" ", "")
    assert cause in text
    assert cells(good, "seeds damaged verdict") == [
        "0 2",
        "1",
        "better, leaving out 1 of its 3 runs",
    ]
    assert float(good["delta"]) == pytest.approx(-1.005)
    assert f"{folder} disagree" in (root / "report/report.html").read_text()
    assert load_results(root).val_loss.count() == 5
    assert report(table=str(root / "report/runs.csv"))[1][1]["seeds"] == "0 2"


def test_a_run_that_was_copied_without_its_curve_counts(root, report):
    (write_run(root, "good", 0, 2.1) / "metrics.csv").unlink()
    assert cells(report()[1][1], "seeds damaged") == ["0", ""]


@pytest.mark.slow
@pytest.mark.parametrize("locale", [{"LC_ALL": "C"}, {"PYTHONIOENCODING": "ascii"}])
def test_the_page_is_written_whatever_the_terminal_can_show(locale, tmp_path):
    write_seeds(root := tmp_path / "données", "uniform", UNIFORM)
    write_seeds(root, "laté", [3.0, 4.9, 3.6])
    arguments = (f"root={root}", "allocation=laté")
    shown = geoalloc("report", *arguments, env={**locale, "PYTHONUTF8": "0"}).stdout
    assert "is not resolved against uniform" in shown
    assert "laté is not resolved against uniform: Δ" in (root / "report/report.html").read_text()
    assert "données" in read_sheet(root / "report/runs.csv")[0]["folder"]


@pytest.mark.parametrize(
    ("paths", "names", "label"),
    [
        (["/data/stories", "/data/wiki"], ["stories", "wiki"], "data.path=/data/stories"),
        (["old/text", "new/text"], ["old/text", "new/text"], "data.path=old/text"),
        (["text", "text"], ["text aaa", "text bbb"], "data.source=aaa"),
    ],
)
def test_corpora_are_told_apart_by_name(paths, names, label, tmp_path, report):
    for source, path in zip(("aaa", "bbb"), paths, strict=True):
        folder = write_run(tmp_path, "uniform", 0, 3.0, settings={"data.source": source})
        (folder / "config.yaml").write_text(f"data:\n  path: {path}\n")
    text, rows = report()
    assert all(f"Size tiny, corpus {name}, protocol" in text for name in names)
    assert label in [row["protocol_label"] for row in rows]
    assert "measured on different tokens" in text


def test_the_protocol_is_shown_as_its_user_knows_it(tmp_path, report):
    settings = {"recipe": 1, "data.text_recipe": 1, "train.optimizer": "muon"}
    settings["train.val_tokens"] = 5e6
    write_run(tmp_path, "uniform", 0, 3.0, settings=settings, val_tokens=4096)
    report()
    page = (tmp_path / "report/report.html").read_text()
    assert "train.val_tokens=4096 (of 5000000 asked for)" in page
    assert "recipe=muon" in page and "recipe=1" not in page
    assert read_sheet(tmp_path / "report/runs.csv")[0]["val_tokens"] == "4096"
