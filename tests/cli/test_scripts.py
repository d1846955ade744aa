"""The scripts in launch/, from a copy whose .venv installs nothing and leads to this one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.allocation.profiles import noisy_profile, stored
from tests.references import SMALL_OVERRIDES
from tests.reporting.sweeps import read_sheet
from tests.running import copy_of_scripts, geoalloc
from tests.searching.test_processes import SMALL, InThisProcess


@pytest.fixture
def launch(tmp_path):
    copy = copy_of_scripts(tmp_path / "checkout")

    def run(script, *arguments):
        command = [copy / "launch" / script, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=600)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "jobs", "rules"),
    [
        ("paper_440m", 25, 5),
        ("paper_screen", 36, 12),
        ("controls", 35, 7),
        ("study", 48, 8),
        ("lr_sweep", 10, 1),
    ],
)
def test_an_experiment_takes_a_size_and_runs_seed_by_seed(toy, launch, experiment, jobs, rules):
    arguments = toy.arguments("dry_run=list")
    Path(f"{toy.root}-text").mkdir()  # the study's own text, which the toy's replaces
    if experiment == "lr_sweep":
        process = geoalloc("train", "-m", "experiment=lr_sweep", *arguments)
    else:
        process = launch(f"{experiment}.sh", *arguments)
    assert process.returncode == 0, process.stderr
    *lines, total = process.stdout.rpartition("\n\n")[2].splitlines()
    assert total == f"{jobs} new"
    sizes, names, seeds = zip(*(line.split()[1:4] for line in lines), strict=True)
    assert set(sizes) == {"size=tiny"}
    assert len(set(names)) == rules
    assert set(names[::rules]) == {"allocation=uniform"}
    assert list(seeds) == sorted(seeds)


@pytest.mark.slow
def test_a_script_ends_in_its_reports_even_if_a_job_fails(toy, launch, tmp_path):
    stored(tmp_path / "profile.json", noisy_profile(0))
    reference = f"reference.source={tmp_path / 'profile.json'}"
    uniform, measured = toy.train(), toy.train(reference, "allocation=topo_hyper")
    jobs = ("seed=0", "allocation=uniform,topo_hyper,manual")  # manual has no widths
    process = launch("controls.sh", *toy.arguments(reference, *jobs))
    assert process.returncode == 1
    delta = measured.result.val_loss - uniform.result.val_loss
    assert delta
    for folder, expected in (("report", delta), ("report-topo_hyper", -delta)):
        assert float(read_sheet(toy.root / folder / "deltas.csv")[1]["delta"]) == expected


@pytest.mark.slow
def test_the_diagnostics_try_all_seven_models(toy, launch, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(toy.root / "empty"))
    process = launch("paper_diagnostics.sh", *toy.arguments())
    assert process.returncode == 1
    assert "Sweep of 7 jobs: 7 failed" in process.stderr
    assert all(family in process.stderr for family in ("gemma-2-9b", "Llama-3.1-8B", "Mistral-7B"))


@pytest.mark.slow
def test_the_search_study_follows_a_confirmed_gain_to_its_reports(
    toy, launch, tmp_path, monkeypatch
):
    stored(tmp_path / "profile.json", noisy_profile(0))
    own = ("recipe=muon", "seed=300", f"reference.source={tmp_path / 'profile.json'}")
    settings = (*SMALL, *own, *SMALL_OVERRIDES, "measure.length=32", "train.runs_per_card=1")
    InThisProcess(toy.arguments(*settings)).search()
    # Two seeds of ten steps confirm nothing, so the verdict is made up. The runs are real.
    (verdict,) = toy.root.glob("searches/*/search.json")
    verdict.write_text(json.dumps(json.loads(verdict.read_text()) | {"confirmed": True}))
    launch("install.sh")
    (python := tmp_path / "checkout/.venv/bin/python").unlink()
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"')
    python.chmod(0o755)
    (second := tmp_path / "second.txt").write_text(" ".join(map(str, range(500))))
    monkeypatch.setenv("SECOND", f"data=files data.path={second}")
    process = launch("search.sh", *toy.arguments(*settings))
    assert process.returncode == 0, process.stderr
    report = (toy.root / "report/deltas.md").read_text()
    assert report.count("On 2 of those seeds") == 2  # topo_hyper, and the scaled choice
    assert any(
        "seed300" in row["reference"] for row in read_sheet(toy.root / "report/predictions.csv")
    )
    assert [row["n"] for row in read_sheet(toy.root / "report-second/deltas.csv")] == ["2"] * 3
