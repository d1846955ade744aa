import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import torch

from tests.running import make_config
from tests.toy_runs import all_gone, wait_until
from tools.machine import check
from tools.machine.check import FAILED, LATE, NOT_RUN, PASSED, Check, Runner

CHECKOUT = Path(__file__).parents[2]


def shell(name, script, proof=""):
    return Check(name, ["bash", "-c", script], proof)


def command(*arguments, **env):
    program = check.module("tools.machine.check", *map(str, arguments))
    options = {"cwd": CHECKOUT, "env": {**os.environ, **env}, "text": True}
    return subprocess.Popen(program, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)


@pytest.mark.slow
def test_the_plan_for_a_gpu_has_valid_settings_at_every_size_and_recipe():
    planned = check.plan(check.SIZES, "cuda", "unused", ["size.context=512"])
    stepped = set()
    for each in planned.checks:
        if each.command[3] in ("geoalloc.bench", "tools.benchmarks.training"):
            settings = [word for word in each.command[4:] if not word.startswith("--")]
            config = make_config(*settings)
            assert (config.train.compile, config.size.context) == (True, 512)
            assert config.trainer["accelerator"] == "cuda"
            stepped.add((config.size.name, config.train.optimizer, config.allocation.kind))
    assert ("440m", "adamw", "uniform") in stepped
    assert stepped >= {
        (size, optimizer, "cosine")
        for size in ("tiny", "small", "128m", "256m", "440m")
        for optimizer in ("adamw", "muon")
    }
    assert [each.command[-1] for each in planned.checks if "pytest" in each.command] == [
        "not 440m",
        "440m",
    ]


@pytest.mark.slow
def test_checks_go_on_past_a_failure_and_a_hang_until_time_is_up(tmp_path):
    checks = [
        shell("machine", "true"),
        shell("fails", "echo the cause; exit 3"),
        shell("hangs", f"sleep 100 & echo $! > {tmp_path}/child; wait"),
        shell("skips all", "echo 9 skipped", proof="passed"),
        shell("works", "echo 9 passed", proof="passed"),
        *(shell("hangs too", "sleep 100") for _ in range(2)),
        shell("comes too late", "true"),
    ]
    runner = Runner(checks, 6, tmp_path / "report")
    planned = check.Plan(checks[0], checks[1:3], [checks[3:-1]], checks[-1:])
    check.carry_out(planned, runner, lanes_at_once=1)
    expected = [PASSED, FAILED, LATE, FAILED, PASSED, LATE]
    assert [each.status for each in checks[:6]] == expected
    assert checks[-1].status == NOT_RUN
    child = int((tmp_path / "child").read_text())
    wait_until(lambda: not psutil.pid_exists(child) or all_gone([psutil.Process(child)]))
    assert "the cause\n\nExit status 3." in runner.report.read_text()


def test_the_report_holds_no_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "a-made-up-key")
    monkeypatch.setenv("HOME", "/home/someone")
    leak = shell("leaks", f"echo $WANDB_API_KEY http://me:word@proxy/x hf_{'x' * 34} $HOME/a")
    runner = Runner([leak], 60, tmp_path / "report")
    runner.run(leak, 1)
    report = runner.report.read_text()
    assert "<WANDB_API_KEY> http://<credentials>@proxy/x <token> ~/a" in report
    assert not any(secret in report for secret in ("made-up", "word", "xxx", "someone"))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a usable GPU")
def test_a_card_that_torch_cannot_use_fails_and_is_described(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA RTX A6000, 470.256.02\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    process = command("--out", tmp_path / "report", PATH=f"{tmp_path}:{os.environ['PATH']}")
    said = process.communicate()[0]
    assert process.returncode == 1
    assert "RTX A6000" in said and "470.256.02" in said
    report = (tmp_path / "report").read_text()
    assert "FAILED" in report and "not run" in report and "passed" not in report
    assert "Cards: NVIDIA RTX A6000, 470.256.02" in report and " transformers==" in report


@pytest.mark.slow
def test_a_signal_ends_the_checks_and_leaves_the_report(tmp_path):
    process = command("--cpu", "--out", tmp_path / "report")
    wait_until(lambda: psutil.Process(process.pid).children())
    family = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGTERM)
    assert "0 of 6 passed" in process.communicate()[0]
    assert all_gone(family)
    assert (tmp_path / "report").read_text().count(NOT_RUN) == 5


@pytest.mark.slow
def test_the_kill_and_resume_passes_on_a_cpu(tmp_path):
    options = ("--cpu", "--only", "kill", "--out", tmp_path / "report", "train.compile=false")
    process = command(*options)
    assert "2 of 2 passed" in process.communicate()[0], (tmp_path / "report").read_text()
    assert process.returncode == 0
