"""What the release stored opens whole, is not built again, and resumes where it stopped."""

import json

import pytest

from tests.release import usage
from tests.release.released import GEOMETRY_ROUNDING, RELEASED, ROUNDING, assert_holds, untouched
from tests.release.usage import only, read_json, read_table, run

MODEL = "outputs/runs/*/topo_hyper-*/seed0"


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["prepare", "measure", "diagnose", "calibrate"])
def test_a_stored_result_is_opened_without_a_model(folder, verb):
    with untouched(folder):
        run(folder, verb, *usage.RUN, "allocation=topo_hyper", without_torch=True)


@pytest.mark.slow
def test_finished_runs_are_skipped_and_the_stopped_one_is_found(folder):
    runs = folder / "outputs/runs"
    expected = {
        path.relative_to(runs).as_posix(): "resumable" if path.name == "seed2" else "finished"
        for path in runs.glob("*/*/seed*")
    }
    with untouched(folder):
        run(folder, "train", *usage.FINISHED, without_torch=True)
        found = usage.planned(folder, *usage.FINISHED) | usage.planned(folder, *usage.STOPPED)
    assert found == expected and len(found) == 5


@pytest.mark.slow
def test_allocate_takes_the_released_file_for_its_own_and_writes_the_same(folder):
    path = folder / "widths.json"
    released, written = read_json(path), path.stat().st_mtime_ns
    run(folder, "allocate", *usage.ALLOCATE, without_torch=True)
    assert path.stat().st_mtime_ns != written
    assert_holds(read_json(path), released)


@pytest.mark.slow
def test_every_rule_gives_the_released_widths(folder):
    with untouched(folder):
        assert usage.widths(folder, RELEASED["options"]["allocation"]) == RELEASED["widths"]


@pytest.mark.slow
def test_every_size_names_the_released_folder(folder):
    assert usage.folder_names(folder, RELEASED["options"]["size"]) == RELEASED["folder_names"]


@pytest.mark.slow
def test_the_report_gives_the_released_deltas_in_the_released_columns(folder):
    with untouched(folder):
        rows = usage.deltas(folder)
    columns = list(RELEASED["deltas"][0])
    assert list(rows[0])[: len(columns)] == columns
    assert_holds(rows, RELEASED["deltas"], 1e-9)


@pytest.mark.slow
def test_the_stopped_run_resumes_to_the_end_of_an_unbroken_one(folder):
    stopped = only(folder, "outputs/runs/*/*/seed2")
    done = read_table(stopped / "metrics.csv")
    measured = {path: path.stat().st_mtime_ns for path in stopped.glob("geometry/*")}
    assert 30 <= len(done) < 45 and len(measured) == 2
    with untouched(folder, but="/seed2/"):
        run(folder, "train", *usage.STOPPED)
    assert_holds(usage.outcome(stopped), RELEASED["unbroken_run"], ROUNDING)
    # The rows hold each step's speed, which a run that started again would not repeat.
    assert_holds(read_table(stopped / "metrics.csv")[: len(done)], done)
    assert {path: path.stat().st_mtime_ns for path in measured} == measured
    # Its drift counts from the first measurement, which only the checkpoint carries.
    last = read_json(stopped / "geometry/step-60.json")
    assert_holds(last, RELEASED["unbroken_geometry"], GEOMETRY_ROUNDING)


@pytest.mark.slow
def test_the_unfinished_diagnosis_resumes(folder):
    unfinished = only(folder, "outputs/profiles/*/unfinished-diagnose-*")
    finished = unfinished.with_name(unfinished.name.removeprefix("unfinished-"))
    kept = read_json(unfinished)
    rises = kept["layers"][0]["rises"][0]
    rises[0] += 1e-12  # a mark, which measuring this layer again would erase
    unfinished.write_text(json.dumps(kept))
    with untouched(folder, but=finished.name):
        run(folder, "diagnose", *usage.SECOND_DIAGNOSIS)
    now, released = read_json(finished), RELEASED["unbroken_diagnosis"]
    assert now["layers"][0]["rises"][0] == rises and not unfinished.exists()
    assert now.keys() >= released.keys()
    for key in ("settings", "baseline", "layers", "sets"):
        assert_holds(now[key], released[key], ROUNDING, key)


@pytest.mark.slow
def test_a_run_loads_and_exports_with_the_released_logits(folder):
    from transformers import AutoModelForCausalLM

    from geoalloc import load_run

    with untouched(folder):
        run(folder, "export", f"run='{only(folder, MODEL)}'", "out=exported")
        models = (
            load_run(only(folder, MODEL)),
            AutoModelForCausalLM.from_pretrained(folder / "exported"),
        )
    for model in models:
        assert_holds(usage.logits(model), RELEASED["logits"], ROUNDING)


@pytest.mark.slow
def test_a_pickled_model_loads():
    import torch

    pytest.importorskip("kernels", reason="the pickle names it, and an older transformers lacks it")
    model = torch.load(usage.STORED / "model.pickle", weights_only=False)
    assert_holds(usage.logits(model), RELEASED["logits"], ROUNDING)
