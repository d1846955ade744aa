"""No GPU is to be had, so one test exhausts a CPU's memory and the others raise CUDA's error."""

import resource

import psutil
import pytest
import torch

from geoalloc.machine import host_room
from geoalloc.model.loss import SummedLoss
from geoalloc.training.module import PairedTraining
from tests.toy_runs import repeatable


def limit_rows(monkeypatch, most, *, when):
    """Run out of memory on more than `most` rows, in training's backward or in validation."""
    compute = SummedLoss.__call__

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def limited(self, model, rows):
        if len(rows) <= most or torch.is_grad_enabled() != (when == "backward"):
            return compute(self, model, rows)
        if when == "validation":
            fail()
        # The first block fails last, when the later ones already hold gradients.
        with model.model.layers[0].mlp.register_full_backward_hook(fail):
            return compute(self, model, rows)

    monkeypatch.setattr(SummedLoss, "__call__", limited)


def assert_same_training(run, other):
    for row, other_row in zip(repeatable(run), repeatable(other), strict=True):
        assert row == pytest.approx(other_row, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("when", ["backward", "validation"])
def test_out_of_memory_halves_the_microbatch_and_keeps_the_gradient(toy, monkeypatch, when):
    gradients, clip = [], torch.nn.utils.clip_grad_norm_

    def spy(weights, limit):
        weights = list(weights)
        gradients.append(torch.cat([weight.grad.flatten() for weight in weights]))
        return clip(weights, limit)

    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", spy)
    roomy = toy.train()
    limit_rows(monkeypatch, 3, when=when)
    cramped = toy.train("replicate=1")
    assert (roomy.result.microbatch, cramped.result.microbatch) == (8, 2)
    assert cramped.result.stretches[-1].first_step == (1 if when == "backward" else 2)
    assert_same_training(roomy, cramped)
    assert (gradients[0] - gradients[10]).norm() / gradients[0].norm() < 1e-5


@pytest.mark.slow
def test_a_real_failure_to_allocate_is_survived(toy, monkeypatch):
    large = ("train.steps=1", "train.batch_size=2048", "size.layers=4")
    roomy = toy.train(*large, "train.microbatch=64")
    before, step = resource.getrlimit(resource.RLIMIT_AS), PairedTraining.training_step

    def cramped_step(self, rows):
        limit = psutil.Process().memory_info().vms + 150 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
        try:
            return step(self, rows)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, before)

    monkeypatch.setattr(PairedTraining, "training_step", cramped_step)
    cramped = toy.train(*large, "train.microbatch=2048", "replicate=1")
    assert cramped.result.microbatch < 2048
    assert_same_training(roomy, cramped)


@pytest.mark.slow
def test_out_of_memory_at_microbatch_one_gives_advice(toy, monkeypatch):
    limit_rows(monkeypatch, 0, when="backward")
    with pytest.raises(ValueError, match=r"train\.microbatch=1.*smaller size"):
        toy.train()


@pytest.mark.slow
def test_out_of_memory_under_ddp_gives_advice(toy, monkeypatch):
    limit_rows(monkeypatch, 3, when="backward")
    monkeypatch.setattr("lightning.Trainer.world_size", 2)
    with pytest.raises(ValueError, match=r"DDP.*train\.microbatch=4"):
        toy.train("train.batch_size=16")


@pytest.mark.parametrize("rule", ["uniform", "topo_hyper"])
def test_a_model_too_large_for_the_host_is_refused_before_any_work(toy, rule):
    huge = ("size.layers=200", "size.hidden=32768", "size.width=131072")
    with pytest.raises(ValueError, match=r"does not fit in memory.*at least [\d,.]+ GiB"):
        toy.train(*huge, f"allocation={rule}")
    assert not any((toy.root / kind).exists() for kind in ("text", "tokens", "profiles"))


def test_a_ulimit_counts_and_is_named(toy):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, before[1]))
    try:
        with pytest.raises(ValueError, match=r"at least 1\.[5-9] GiB, and `ulimit -v` leaves"):
            toy.train("size.layers=24", "size.hidden=1024")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/job/step", "job/memory.max"),
        ("0::/", "memory.max"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_the_cap_of_any_cgroup_above_the_process_counts(tmp_path, monkeypatch, line, file):
    status = "VmRSS:\t 9024 kB\nRssFile:\t 8000 kB"
    files = {"cgroup": f"3:cpu:/other\n{line}", "status": status, file: str(2**28)}
    for name, text in {"job/step/memory.max": "max", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    for place in ("_PROC", "_CGROUPS"):
        monkeypatch.setattr(f"geoalloc.machine.{place}", tmp_path)
    assert (host_room().size, host_room(2).size) == (2**28 - 2**20, 2**27 - 2**20)
    assert "job or container" in host_room().source
