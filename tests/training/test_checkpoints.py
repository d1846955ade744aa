import errno
import os
import pickle
import resource
import signal

import pytest
import torch

from geoalloc import runs
from geoalloc.errors import Stopped
from geoalloc.machine import STOP_SIGNALS
from geoalloc.model.saving import save_model
from geoalloc.runs import checkpoint_step
from geoalloc.training.module import PairedTraining
from tests.toy_runs import repeatable, wait_until


def at_step(monkeypatch, step, action):
    """Do `action` in the middle of one step."""
    accumulate = PairedTraining._accumulate

    def interrupted(self, rows):
        if self.global_step + 1 == step:
            action()
        return accumulate(self, rows)

    monkeypatch.setattr(PairedTraining, "_accumulate", interrupted)


def stop_at(toy, step, *overrides, number=signal.SIGTERM):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped):
        at_step(patch, step, lambda: os.kill(os.getpid(), number))
        toy.train(*overrides)
    return toy.folder(*overrides) / runs.CHECKPOINT


@pytest.mark.slow
def test_resuming_before_at_and_after_a_validation_changes_no_bit(toy):
    unbroken = toy.train("train.val_every=3", "replicate=1")
    for step in (1, 2, 3, 4, 9):
        checkpoint = stop_at(toy, step, "train.val_every=3")
        assert torch.load(checkpoint, weights_only=True)["global_step"] == step
    resumed = toy.train("train.val_every=3")
    assert repeatable(resumed) == repeatable(unbroken)
    assert resumed.result.weights_sha256 == unbroken.result.weights_sha256


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes(byte ^ 1 for byte in data[middle:][:300]) + data[middle + 300 :]


@pytest.mark.slow
@pytest.mark.parametrize("damage", [flip_a_bit, lambda data: data[:-100], lambda data: b""])
def test_a_damaged_checkpoint_is_named_and_kept(toy, damage):
    checkpoint = stop_at(toy, 2)
    checkpoint.write_bytes(damaged := damage(checkpoint.read_bytes()))
    with pytest.raises(ValueError, match=r"checkpoint .*checkpoint\.ckpt is damaged"):
        toy.train()
    assert checkpoint.read_bytes() == damaged


@pytest.mark.slow
def test_a_checkpoint_cannot_run_code(toy, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format": 1, "trap": Trap()}, stop_at(toy, 2), pickle_module=pickle)
    with pytest.raises(ValueError, match="is not geoalloc's"):
        toy.train()
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_failed_write_is_an_error_and_the_last_checkpoint_survives(toy):
    checkpoint = stop_at(toy, 4)
    good, before = checkpoint.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    # The kernel then refuses the write halfway, as on a full disk.
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(good) // 2, before[1]))
    try:
        with pytest.raises(OSError, match=r"checkpoint\.ckpt") as failure:
            toy.train("train.checkpoint_minutes=0")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert failure.value.errno == errno.EFBIG
    assert checkpoint.read_bytes() == good
    assert not list(checkpoint.parent.glob(".*"))
    assert repeatable(toy.train()) == repeatable(toy.train("replicate=1"))


@pytest.mark.slow
def test_an_unwritable_folder_is_an_error(toy, monkeypatch):
    # Permissions do not bind root, who may be running the tests, so the refusal is raised here.
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    good = (checkpoint := stop_at(toy, 4)).read_bytes()
    monkeypatch.setattr(torch, "save", refuse)
    with pytest.raises(PermissionError, match=r"checkpoint\.ckpt"):
        toy.train("train.checkpoint_minutes=0")
    assert checkpoint.read_bytes() == good


@pytest.mark.slow
def test_a_run_resumed_on_other_code_names_both(toy, monkeypatch):
    monkeypatch.setattr("geoalloc.training.provenance.git_commit", lambda: "old")
    stop_at(toy, 4)
    monkeypatch.setattr("geoalloc.training.provenance.git_commit", lambda: "new")
    assert toy.train().result.git_commit == "old + new"


@pytest.mark.slow
def test_the_result_records_each_stretch(toy, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("geoalloc.training.provenance.versions", lambda: {"torch": "2.11"})
        stop_at(toy, 4, "train.microbatch=2")
    stop_at(toy, 6)
    result = toy.train("train.runs_per_card=2").result
    assert [
        (each.first_step, each.last_step, each.microbatch, each.runs_per_card, each.versions)
        for each in result.stretches
    ] == [
        (1, 4, 2, 1, {"torch": "2.11"}),
        (5, 6, 8, 1, result.versions),
        (7, 10, 8, 2, result.versions),
    ]
    assert result.stretches[-1].hardware in result.hardware


@pytest.mark.slow
def test_a_checkpoint_without_stretches_is_one_stretch(toy):
    stop_at(toy, 2)
    checkpoint = torch.load(path := stop_at(toy, 4), weights_only=True)
    state = checkpoint["callbacks"]["Record"]
    state["origins"] = state.pop("stretches")
    state["origins"][0]["hardware"] = "Abacus"
    torch.save(checkpoint, path)
    result = toy.train().result
    old, new = result.stretches
    assert (old.first_step, old.last_step, old.microbatch, new.first_step) == (1, 4, None, 5)
    assert old.hardware == result.hardware == f"Abacus + {new.hardware}"


@pytest.mark.slow
def test_every_stop_signal_saves_and_says_so(toy):
    before = list(map(signal.getsignal, STOP_SIGNALS))
    for step, number in enumerate(STOP_SIGNALS, start=1):
        folder = stop_at(toy, step, number=number).parent
        halt = runs.read_attempt(folder).halt
        assert (halt.status, halt.reason) == ("stopped", f"Stopped by {number.name}.")
        assert checkpoint_step(folder) == step
    assert list(map(signal.getsignal, STOP_SIGNALS)) == before
    assert not (toy.train().folder / runs.HALT).exists()


@pytest.mark.slow
def test_a_signal_while_the_final_model_is_saved_loses_nothing(toy, monkeypatch):
    def interrupted(*arguments):
        os.kill(os.getpid(), signal.SIGINT)
        return save_model(*arguments)

    monkeypatch.setattr("geoalloc.training.fit.save_model", interrupted)
    assert toy.train().outcome == "finished"


@pytest.mark.slow
def test_a_signal_before_the_first_step_stops_at_once(toy, monkeypatch):
    monkeypatch.setattr(
        PairedTraining, "setup", lambda *_, **__: signal.raise_signal(signal.SIGTERM)
    )
    with pytest.raises(Stopped):
        toy.train()
    assert runs.read_attempt(toy.folder()).halt.reason == "Stopped by SIGTERM."


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_compiling_stops_at_once_and_loses_nothing(toy, tmp_path, number):
    good = (checkpoint := stop_at(toy, 4)).read_bytes()
    compiler, called = tmp_path / "g++", tmp_path / "called"
    compiler.write_text(f"#!/bin/sh\ntouch '{called}'\nsleep 600\n")
    compiler.chmod(0o755)
    variables = {"CXX": str(compiler), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    with toy.started("train.compile=true", env=variables) as process:
        wait_until(called.exists, process)
        assert "Compiling the model" in process.log.read_text()
        process.send_signal(number)
        assert process.wait(10) == 128 + number
    assert runs.read_attempt(toy.folder()).state == "stopped"
    assert checkpoint.read_bytes() == good


@pytest.mark.slow
def test_once_it_has_compiled_a_run_saves_before_it_stops(toy, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert checkpoint_step(stop_at(toy, 2, "train.compile=true").parent) == 2
