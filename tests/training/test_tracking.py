"""Real W&B runs, offline or against a closed local port. None reaches the hosted service."""

import json
import socket
import subprocess
import sys

import pytest
import wandb

from tests.training.test_checkpoints import stop_at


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


def read_back(path):
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", path]
    records = [json.loads(line) for line in subprocess.check_output(command).splitlines()]
    run = next(record["run"] for record in records if record["type"] == "run")
    history = [record["history"]["item"] for record in records if record["type"] == "history"]
    return run, history


def test_each_job_is_one_run_that_holds_the_csvs_numbers(toy, monkeypatch, caplog):
    monkeypatch.delenv("WANDB_MODE")
    trained = [toy.train("logger=wandb", f"allocation={rule}") for rule in ("uniform", "cosine")]
    assert caplog.text.count("W&B logs offline (no API key)") == 2
    logged = {
        run["display_name"]: (run, history)
        for run, history in map(read_back, toy.root.glob("wandb/offline-run-*/*.wandb"))
    }
    assert sorted(logged) == ["tiny-cosine-seed0", "tiny-uniform-seed0"]
    for expected in trained:
        run, history = logged[f"tiny-{expected.identity['allocation']}-seed0"]
        assert run["run_group"] == expected.folder.parts[-3]
        assert run["config"]["update"]["widths"] == expected.identity["widths"]
        for row, written in zip(history, expected.metrics(), strict=True):
            assert {key: row.get(key) for key in written} == written


def test_a_resumed_job_keeps_its_run_id(toy):
    stop_at(toy, 4, "logger=wandb")
    toy.train("logger=wandb")
    assert len({path.name for path in toy.root.glob("wandb/offline-run-*/*.wandb")}) == 1


def test_a_dead_network_leaves_training_alone_and_the_key_unwritten(toy, monkeypatch, caplog):
    key = "0123456789" * 4
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_API_KEY", key)
    monkeypatch.setattr("geoalloc.training.tracking._PATIENCE_SECONDS", 1)
    assert toy.train("logger=wandb").status == "finished"
    assert "W&B logs offline (cannot connect" in caplog.text
    (offline,) = toy.root.glob("wandb/offline-run-*/*.wandb")
    assert len(read_back(offline)[1]) == 10
    assert not any(key.encode() in p.read_bytes() for p in toy.root.rglob("*") if p.is_file())
