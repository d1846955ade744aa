"""Real W&B runs: offline, against a closed local port, or against a local fake of the service."""

import json
import re
import shutil
import socket
import subprocess
import sys

import psutil
import pytest
import wandb

from geoalloc.errors import UserError
from geoalloc.report import report as write_report
from geoalloc.reporting.dashboard import save_dashboard, sections
from geoalloc.reporting.settings import ReportConfig, ReportLogger
from geoalloc.training.record import Record
from geoalloc.wandb_session import wandb_run
from tests.allocation.profiles import noisy_profile, stored
from tests.reporting.sweeps import read_sheet, write_search, write_seeds, write_shape
from tests.toy_runs import metric_rows, wait_until
from tests.training.test_checkpoints import stop_at
from tests.wandb_runs import read_back, service

KEY = "0123456789" * 4
COSINE = ("logger=wandb", "allocation=cosine", "train.val_every=2")


@pytest.fixture(autouse=True)
def fresh_wandb(monkeypatch, tmp_path):
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{unanswered.getsockname()[1]}")
        wandb.teardown()
        yield
        wandb.teardown()


@pytest.fixture
def online(monkeypatch):
    with service() as server:
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        yield server
        wandb.teardown()


def checks(run):
    return {row["tokens"]: row["val_loss"] for row in metric_rows(run) if row["val_loss"]}


@pytest.mark.slow
def test_each_job_is_one_run_that_holds_the_csvs_numbers(toy, monkeypatch, caplog):
    monkeypatch.delenv("WANDB_MODE")
    trained = [toy.train("logger=wandb", f"allocation={rule}") for rule in ("uniform", "cosine")]
    assert caplog.text.count("W&B logs offline (no API key)") == 2
    logged = read_back(toy.root)
    assert sorted(logged) == ["tiny-cosine-seed0", "tiny-uniform-seed0"]
    for expected in trained:
        rule, widths = expected.identity.allocation, expected.identity.widths
        own = logged[f"tiny-{rule}-seed0"]
        assert own.run["run_group"] == expected.folder.parts[-3]
        assert own.run["tags"] == ["tiny", expected.identity.protocol, rule, "seed0"]
        assert own.config["series"] == "/".join(expected.folder.parts[-3:-1])
        assert own.config["widths"] == widths
        assert own.points("layer", "ffn_width") == list(enumerate(widths, start=1))
        steps = [row for row in own.history if "step" in row]
        for row, written in zip(steps, metric_rows(expected), strict=True):
            assert {key: row.get(key) for key in written} == written

    uniform, cosine = map(checks, trained)
    live = logged["tiny-cosine-seed0"]
    assert live.points("tokens", "paired_delta") == [
        (at, cosine[at] - uniform[at]) for at in cosine
    ]
    final = trained[1].result.val_loss - trained[0].result.val_loss
    assert live.points("trainer/global_step", "final_paired_delta") == [(10, final)]
    assert not logged["tiny-uniform-seed0"].points("tokens", "paired_delta")


@pytest.mark.slow
def test_only_the_same_seed_and_protocol_make_a_partner(toy):
    toy.train("seed=1")
    toy.train("train.lr=1e-3")
    toy.train(*COSINE)
    assert not read_back(toy.root)["tiny-cosine-seed0"].points("tokens", "paired_delta")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("finished", "precision", "points"),
    [(True, "bf16-mixed", 0), (False, "bf16-mixed", 0), (False, "32-true", 5)],
)
def test_only_the_same_precision_makes_a_partner(finished, precision, points, toy):
    """Its files are edited, since trainer.precision=auto has only one outcome on one machine."""
    folder = toy.train().folder
    if not finished:
        (folder / "result.json").unlink()
    path = folder / ("result.json" if finished else "run.json")
    path.write_text(path.read_text().replace("32-true", precision))
    toy.train(*COSINE)
    assert len(read_back(toy.root)["tiny-cosine-seed0"].points("tokens", "paired_delta")) == points


@pytest.mark.slow
def test_a_partner_that_is_late_or_damaged_costs_no_check(toy, monkeypatch, caplog):
    uniform = toy.train("train.val_every=4")
    metrics = uniform.folder / "metrics.csv"
    whole = metrics.read_text()
    states = {2: "".join(whole.splitlines(keepends=True)[:2]), 6: "damaged\n", 8: whole}

    def as_if_on_another_card(record, trainer, *_):
        if trainer.global_step + 1 in states:
            metrics.write_text(states[trainer.global_step + 1])
        start(record)

    start = Record.on_train_batch_start
    monkeypatch.setattr(Record, "on_train_batch_start", as_if_on_another_card)
    cosine = checks(toy.train(*COSINE))
    assert "No paired delta at step 6" in caplog.text
    found = read_back(toy.root)["tiny-cosine-seed0"].points("tokens", "paired_delta")
    assert found == [(at, cosine[at] - loss) for at, loss in checks(uniform).items()]
    assert len(found) == 3


@pytest.mark.slow
def test_a_resumed_online_job_asks_for_the_same_run(toy, online, caplog):
    place = ("logger=wandb", "logger.project=tapers", "logger.entity=lab")
    stop_at(toy, 4, *place)
    toy.train(*place)
    assert "offline" not in caplog.text
    opened = [given for name, given in online.calls if name == "UpsertBucket" and given["name"]]
    asked = [given["name"] for name, given in online.calls if name == "RunResumeStatus"]
    assert asked == [asked[0]] * 2
    assert {(each["entity"], each["project"], each["name"]) for each in opened} == {
        ("lab", "tapers", asked[0])
    }


def uploaded(lines, key):
    return [row[key] for row in map(json.loads, lines) if key in row]


@pytest.mark.slow
@pytest.mark.parametrize("second", ["offline", "online"])
def test_an_offline_job_that_resumed_is_one_run_once_synced(
    toy, online, monkeypatch, caplog, second
):
    monkeypatch.setenv("WANDB_MODE", "offline")
    stop_at(toy, 4, "logger=wandb")
    wandb.teardown()
    monkeypatch.setenv("WANDB_MODE", second)
    caplog.clear()
    toy.train("logger=wandb")
    wandb.teardown()
    monkeypatch.delenv("WANDB_MODE")
    (printed,) = re.findall("`(wandb sync .*)`", caplog.text)
    subprocess.run(f"{sys.executable} -m {printed}", shell=True, check=True, timeout=120, cwd="/")
    (lines,) = online.history.values()
    steps = uploaded(lines, "step")
    assert (steps if second == "offline" else sorted(steps)) == list(range(1, 11))
    assert uploaded(lines, "_step") == sorted(set(uploaded(lines, "_step")))


@pytest.mark.slow
def test_a_deleted_run_gets_a_new_id_and_keeps_it(toy, online, caplog):
    stop_at(toy, 4, "logger=wandb")
    (deleted,) = online.history
    online.history.clear()
    gone = (410, f"run {deleted} was previously created and deleted; try a new run id")
    online.refuses = lambda name, given: (
        name == "UpsertBucket" and given["name"] == deleted and gone
    )
    run = toy.train("logger=wandb")
    assert "was deleted" in caplog.text and "offline" not in caplog.text
    lines = online.history[json.loads((run.folder / "wandb.json").read_text())["id"]]
    assert uploaded(lines, "ffn_width") == run.identity.widths
    assert uploaded(lines, "step") == list(range(5, 11))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "said", "advice"),
    [
        (401, "user is not logged in", "rejects the API key"),
        (403, "permission denied", "refuses runs in lab/tapers"),
        (404, "entity lab not found during upsertBucket", "logger.entity"),
        (400, "storage quota exceeded", "it answers"),
    ],
)
def test_a_refusal_gives_its_own_cause(online, tmp_path, caplog, status, said, advice):
    online.refuses = lambda *_: (status, said)
    with wandb_run(tmp_path, entity="lab", project="tapers") as run:
        assert run.offline
    assert said in caplog.text and advice in caplog.text and "cannot connect" not in caplog.text


@pytest.mark.slow
def test_a_dead_network_leaves_training_alone_and_the_key_unwritten(toy, monkeypatch, caplog):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setattr("geoalloc.wandb_session._PATIENCE_SECONDS", 1)
    assert toy.train("logger=wandb").outcome == "finished"
    assert "W&B logs offline (cannot connect" in caplog.text
    (offline,) = read_back(toy.root).values()
    assert len(offline.points("step", "train_loss")) == 10
    assert not any(KEY.encode() in p.read_bytes() for p in toy.root.rglob("*") if p.is_file())


@pytest.mark.slow
def test_training_outlives_wandbs_own_process(toy):
    with toy.started("logger=wandb", "train.steps=200") as process:
        wait_until(lambda: any(toy.root.glob("runs/*/*/*/metrics.csv")), process)
        for child in psutil.Process(process.pid).children(recursive=True):
            if child.name() == "wandb-core":
                child.kill()
        assert process.wait(120) == 0, process.log.read_text()
    assert "W&B failed" in process.log.read_text()
    assert toy.run("train.steps=200").outcome == "finished"


@pytest.mark.slow
def test_the_report_logs_a_summary_and_every_panels_key_is_logged(toy, monkeypatch):
    uniform, cosine = (
        toy.train("logger=wandb", "logger.project=tapers", f"allocation={rule}")
        for rule in ("uniform", "cosine")
    )
    stored(toy.root / "profiles/model/profile.json", noisy_profile(0))
    write_report(ReportConfig(root=str(toy.root)))
    logged = read_back(toy.root)
    (summary,) = (run for name, run in logged.items() if name.startswith("report against uniform"))
    assert summary.run["project"] == "tapers"
    key = "delta/" + "/".join(cosine.folder.parts[-3:-1]) + f"_minus_{uniform.folder.parent.name}"
    assert summary.points("tokens", key) == logged["tiny-cosine-seed0"].points(
        "tokens", "paired_delta"
    )
    (files,) = toy.root.glob(f"wandb/offline-run-*-{summary.run['run_id']}/files")
    media = summary.history[-1]
    table = json.loads((files / media["deltas.path"]).read_text())
    row = dict(zip(table["columns"], table["data"][1], strict=True))
    assert row["delta"] == cosine.result.val_loss - uniform.result.val_loss
    assert (files / media["forest.path"]).read_bytes() == (
        toy.root / "report/forest.png"
    ).read_bytes()

    # The layout that the command itself would save. Only the saving is replaced.
    layouts = []
    monkeypatch.setattr("wandb.Run.offline", False)
    monkeypatch.setattr("wandb.Run.url", "")
    monkeypatch.setattr(
        "geoalloc.reporting.dashboard.save_dashboard", lambda *given: layouts.append(given[2])
    )
    write_report(ReportConfig(root=str(toy.root), dashboard=True))
    (layout,) = layouts
    names = ["Answer", "Paired deltas", "Loss by rule", "Widths", "Work profiles", "Throughput"]
    assert [section.name for section in layout] == names
    answer, *others = (panel for section in layout for panel in section.panels)
    said = json.loads((toy.root / "report/answer.json").read_text())
    assert (media["answer"], media["command"]) == (said["answer"], said["command"])
    assert said["command"] in answer.markdown and "Keep uniform for now" in answer.markdown
    for panel in others:
        assert any(shows(panel, run) for run in logged.values()), panel


@pytest.mark.slow
def test_the_fit_the_series_and_a_searchs_verdict_are_logged(tmp_path):
    write_search(tmp_path, confirmed=True, delta=-0.016, t_low=-0.02, t_high=-0.012, diverged=0)
    write_shape(tmp_path, "uniform", [128] * 6, [0], settings={"train.lr": 0.1})
    write_report(ReportConfig(root=str(tmp_path), logger=ReportLogger("wandb")))
    (summary,) = read_back(tmp_path).values()
    (files,) = tmp_path.glob("wandb/offline-run-*/files")
    media = summary.history[-1]
    for key in ("surface_table", "across_table", "predictions"):
        table = json.loads((files / media[f"{key}.path"]).read_text())
        cells = [["" if cell is None else str(cell) for cell in row] for row in table["data"]]
        sheet = read_sheet(tmp_path / f"report/{key.removesuffix('_table')}.csv")
        assert cells and cells == [list(row.values()) for row in sheet]
    assert media["search/tiny-0123456789"].startswith("Gain confirmed")
    (shape,) = (
        each for each in sections("Use late.", {}, ["surface", "across"]) if "Shape" in each.name
    )
    assert len(shape.panels) == 2 and all(shows(panel, summary) for panel in shape.panels)


def shows(panel, run):
    """Whether the run holds all that the panel reads. wandb-workspaces accepts any name."""
    keys = {key for row in run.history for key in row}
    if getattr(panel, "groupby", None) and panel.groupby.name not in run.config:
        return False
    match type(panel).__name__:
        case "LinePlot":
            return all(run.points(panel.x, y) for y in panel.y)
        case "BarPlot":
            return keys.issuperset(panel.metrics)
        case "MediaBrowser":
            return keys.issuperset(f"{key}.path" for key in panel.media_keys)
        case "WeavePanelSummaryTable":
            return f"{panel.table_name}.path" in keys


@pytest.mark.slow
def test_a_report_uses_wandb_only_if_its_runs_did_or_it_is_told_to(tmp_path):
    write_seeds(tmp_path, "uniform", [3.0])
    write_report(ReportConfig(root=str(tmp_path)))
    assert not (tmp_path / "wandb").exists()
    shutil.rmtree(tmp_path / "report")
    config = ReportConfig(str(tmp_path), logger=ReportLogger(project="other"), dashboard=True)
    with pytest.raises(UserError, match="not the dashboard: it needs W&B online"):
        write_report(config)
    assert read_sheet(tmp_path / "report/deltas.csv")
    assert [each.run["project"] for each in read_back(tmp_path).values()] == ["other"]


def test_the_dashboard_is_created_updated_and_made_again_once_deleted(online, tmp_path):
    def save(*figures):
        return save_dashboard(
            "lab", "tapers", sections("Use late.", {}, figures), tmp_path / "dashboard.json"
        )

    first = save()
    assert save("profiles") == first
    (view,) = online.views.values()
    assert '"Work profiles"' in view["spec"] and "Use late." in view["spec"]
    assert '"groupBy":"series.value"' in view["spec"]
    online.views.clear()
    assert save() != first
    assert len(online.views) == 1
