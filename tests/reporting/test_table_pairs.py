"""Which rows of a table are paired, and what the verdict says of the rest."""

import re
import shlex

import pandas
import pytest

from geoalloc.errors import UserError
from tests.reporting.sweeps import read_sheet
from tests.running import geoalloc

LOSSES = {"uniform": [3.50, 3.52, 3.49, 3.53], "late": [3.40, 3.43, 3.38, 3.43]}


def frame(seeds=4, **columns):
    """Each of `columns` is (uniform's, late's): one value for all seeds, or a list of them."""
    parts = []
    for side, (rule, widths) in enumerate({"uniform": [128, 128], "late": [96, 160]}.items()):
        own = {"allocation": rule, "seed": range(4), "val_loss": LOSSES[rule]}
        own |= {"widths": [widths] * 4} | {key: pair[side] for key, pair in columns.items()}
        parts.append(pandas.DataFrame(own)[:seeds])
    return pandas.concat(parts, ignore_index=True)


@pytest.fixture
def on(tmp_path, report):
    """The printed report of a frame, as pandas saves it, and the rule's row of deltas.csv."""

    def run(table, **settings):
        table.to_csv(path := tmp_path / "mine.csv")
        text, rows = report(table=str(path), out=str(tmp_path / "report"), **settings)
        return text, rows[-1]

    return run


@pytest.mark.parametrize("column", ["max_lr", "wd", "dropout", "n_embd", "config.lr", "_step"])
def test_a_steady_difference_is_a_second_cause(column, on, tmp_path):
    table = frame(**{column: (0.001, 0.003)})
    with pytest.raises(UserError, match=rf"0\.003 for late.*ignore=\[{column}\]"):
        on(table)
    assert not (tmp_path / "report").exists()
    text, late = on(table, ignore=[column])
    assert late["verdict"] == "better" and f"may differ in {column}" in text


@pytest.mark.parametrize(
    "values",
    [
        ("adamw", "muon"),
        (None, True),
        (None, [f"pre/ckpt_{seed}.pt" for seed in range(4)]),
        (0.95, 0.99),
        (1, [3, 3, 1, 1]),
        (1, [2, 3, 4, 1]),
        ([1, 1, 2, 2], [3, 3, 6, 6]),
        ("out/uniform-lr1", "out/late-lr3"),
    ],
)
def test_a_second_cause_need_not_be_a_number_or_reach_every_pair(values, on):
    with pytest.raises(UserError, match=r"ignore=\[knob\]"):
        on(frame(knob=values))


def test_rules_with_one_seed_each_tell_together_even_without_a_baseline(on):
    table = frame(seeds=1, max_lr=(0.001, 0.003))
    table.loc[2] = ["early", 0, 3.3, [160, 96], 0.003]
    table.loc[0, "allocation"] = "a"
    with pytest.raises(UserError, match=r"ignore=\[max_lr\]"):
        on(table)


@pytest.mark.slow
def test_all_causes_are_named_in_one_setting_that_can_be_pasted(tmp_path):
    odd = ("Peak LR (x1e-3)", "optim/wd", "größe", "a,b")
    frame(host=("a", "b"), **dict.fromkeys(odd, (1, 2))).to_csv(tmp_path / "mine.csv")
    arguments = ("report", "table=mine.csv", "ignore=host")
    said = geoalloc(*arguments, cwd=tmp_path, succeeds=False).stderr
    (setting,) = shlex.split(re.search(r"add ('ignore=.*)", said)[1])
    assert "late is better" in geoalloc(*arguments[:2], setting, cwd=tmp_path).stdout


@pytest.mark.parametrize(("seeds", "rates"), [(1, 0.003), (4, [0.001, 0.003, 0.001, 0.001])])
def test_what_differs_in_one_pair_is_named_in_the_answer(seeds, rates, on):
    text, late = on(frame(seeds, max_lr=(0.001, rates)))
    assert "also differ in max_lr." in text and late["mismatched"] == "max_lr"


@pytest.mark.parametrize(
    "values",
    [
        ([0.0009, 0.0013, 0.001, 0.0011], [0.003, 0.005, 0.004, 0.0035]),
        tuple([f"train.py --seed {seed} --lr {lr}" for seed in range(4)] for lr in (".01", ".03")),
    ],
)
def test_what_varies_by_seed_yet_keeps_the_sides_apart_is_named(values, on):
    assert "also differ in knob." in on(frame(knob=values))[0]


@pytest.mark.parametrize("column", ["model.variant", "optimizer.rule", "format"])
def test_a_name_like_one_of_ours_excuses_nothing(column, on):
    with pytest.raises(UserError, match=rf"ignore=\[{column}\]"):
        on(frame(**{column: ("this", "that")}))


@pytest.mark.parametrize("reached", [[5000, 2000, 5000, 5000], [2700, 4100, 3300, 3800]])
def test_a_run_that_came_less_far_than_its_partner_is_never_counted_unasked(reached, on):
    with pytest.raises(UserError, match=r"ignore=\[global_step\]"):
        on(frame(global_step=(reached, [4990, 5000, 4980, 4970])))


def test_rounded_measurements_that_repeat_stop_nothing(on):
    table = frame(mfu=(0.40, [0.41, 0.41, 0.40, 0.41]), minutes=([42, 42, 43, 41], 43))
    assert on(table)[1]["verdict"] == "better"


def test_a_precision_may_be_spelt_two_ways(on):
    assert on(frame(precision=("torch.bfloat16", "BF16")))[1]["n"] == "4"


def test_a_run_that_failed_at_nan_diverged(on):
    table = frame(State=("finished", ["finished"] * 3 + ["failed"])).astype({"val_loss": object})
    table.loc[7, "val_loss"] = "NaN"
    assert on(table)[1]["verdict"] == "better where neither diverged"


def test_a_wandb_export_of_like_runs_needs_no_setting(on):
    table = frame(
        Name=([f"calm-sun-{n}" for n in range(4)], [f"red-sea-{n}" for n in range(4)]),
        State=("finished", "finished"),
        Notes=("-", "wider late"),
        Created=("2026-03-01", "2026-03-02"),
        Runtime=(3600, 3700),
        ID=(list("abcd"), list("efgh")),
        Group=("gpt-uniform", "gpt-late"),
        max_lr=("1e-3", "0.001"),
        n_params=(124_000_000, 124_100_000),
        d_ff=("128 128", "96 160"),
        _step=(5002, 5012),
        global_step=(5000, 5000),
        train_loss=([3.41, 3.44, 3.40, 3.47], [3.31, 3.36, 3.33, 3.30]),
        **{"allocation.tilt": (None, 0.25), "rule.kind": ("even", "shape")},
    )
    text, late = on(table)
    assert (late["verdict"], late["n"], late["mismatched"]) == ("better", "4", "")
    assert "also differ" not in text


def test_rows_in_other_precisions_are_not_paired(on):
    table = frame(precision=("fp32", "bf16"))
    text, late = on(table)
    assert (late["n"], late["delta"]) == ("0", "")
    assert "the runs of uniform and the rules differ in precision" in text
    assert on(table, ignore=["Precision"])[1]["n"] == "4"


@pytest.mark.parametrize(
    "column", [{"State": ("crashed", "finished")}, {"finished": (False, True)}]
)
def test_a_loss_from_mid_run_does_not_count(column, on):
    text, late = on(frame(**column))
    assert (late["n"], late["verdict"]) == ("0", "not resolved")
    assert "uniform is unfinished in seeds 0, 1, 2, 3" in text


def test_a_crashed_run_gives_way_to_its_second_attempt(on):
    table = frame(State=("finished", "finished"))
    _, late = on(pandas.concat([table[:4].assign(State="crashed", val_loss=4.0), table]))
    assert (late["verdict"], float(late["delta"])) == ("better", pytest.approx(-0.1))


@pytest.mark.parametrize(
    ("column", "diverged"),
    [
        ({"State": ("finished", "finished")}, True),
        ({"status": ("done", "done")}, True),
        ({"diverged": (False, [False, False, False, True])}, True),
        ({"_step": (5000, 5000)}, True),
        ({"seconds": (60, 61)}, True),
        ({}, False),
        ({"steps": (5000, 5000)}, False),
        ({"_step": (5000, [5000, 5000, 5000, 70])}, False),
    ],
)
def test_an_empty_loss_is_a_divergence_only_if_the_run_ended(column, diverged, on):
    table = frame(**column)
    table.loc[7, "val_loss"] = float("nan")
    text, late = on(table)
    condition = " where neither diverged" if diverged else ", leaving out 1 of its 4 runs"
    assert late["diverged" if diverged else "unfinished"] == "3"
    assert late["verdict"] == f"better{condition}"
    assert f"late is better than uniform{condition}: Δ is -0.1000 nats" in text


@pytest.mark.parametrize(
    ("column", "verdict"), [("val_bpb", "worse"), ("Eval/Acc", "better"), ("mauve", "higher")]
)
@pytest.mark.parametrize("dropped", [[], ["val_loss"]])
def test_any_numeric_column_can_be_compared(column, verdict, dropped, on, tmp_path):
    table = frame(**{column: ([1.0, 1.1, 1.2, 1.3], [1.2, 1.31, 1.39, 1.5])})
    text, late = on(table.drop(columns=dropped), metric=column)
    assert (late["verdict"], float(late["delta"])) == (verdict, pytest.approx(0.2))
    assert ("0 is better" in text) == (verdict != "higher")
    first = read_sheet(tmp_path / "report/runs.csv")[0]
    assert (first["val_loss"], first["score"]) == ("" if dropped else "3.5", "1.0")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ignore": ["nope"]}, "cannot take nope. Choose from val_loss, speed"),
        ({"ignore": ["seed"]}, "cannot take seed"),
        ({"metric": "nope"}, "columns nope. Its columns are allocation"),
        ({"metric": "speed"}, "line 6: the comma in speed, 1,020, may mark thousands"),
    ],
)
def test_a_column_that_cannot_be_used_is_named(settings, message, on):
    with pytest.raises(UserError, match=message):
        on(frame(speed=("980", "1,020")), **settings)
