import re

import pytest
import torch

from geoalloc.inputs import job_of
from geoalloc.processes import in_subprocess
from geoalloc.training.benchmark import time_training
from geoalloc.training.module import PairedTraining
from tests.running import make_config
from tests.training.test_checkpoints import stop_at
from tests.training.test_memory import limit_rows

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("whole_card")]


@pytest.fixture
def whole_card():
    """A run that shares the card caps the whole process, and later tests run in the same one."""
    yield
    if torch.backends.cuda.is_built():
        torch.cuda.set_per_process_memory_fraction(1.0)


GPU = ("trainer.accelerator=auto", "allocation=cosine", "replicate=1")
RECIPES = [(), ("recipe=muon", "size.kv_heads=1", "train.width_scaling=fan_in")]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("precision", "tolerance"), [("auto", 1e-2), ("32-true", 1e-4)])
def test_a_resumed_gpu_run_matches_the_cpu(toy, precision, tolerance, recipe):
    overrides = (*GPU, *recipe, f"trainer.precision={precision}")
    stop_at(toy, 4, *overrides)
    on_gpu, on_cpu = toy.train(*overrides).result, toy.train("allocation=cosine", *recipe).result
    assert on_gpu.compiled
    assert on_gpu.val_loss == pytest.approx(on_cpu.val_loss, abs=tolerance)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_never_waits_for_the_gpu_and_batches_are_pinned(toy, monkeypatch, recipe):
    step, pinned = PairedTraining.training_step, []

    def strict_step(self, rows):
        torch.cuda.set_sync_debug_mode("error" if self.global_step >= 2 else "default")
        try:
            return step(self, rows)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def note_pinning(self, rows, dataloader_idx):
        pinned.append(rows.is_pinned())
        return rows

    monkeypatch.setattr(PairedTraining, "training_step", strict_step)
    monkeypatch.setattr(PairedTraining, "on_before_batch_transfer", note_pinning)
    assert toy.train(*GPU, *recipe, "train.microbatch=4").outcome == "finished"
    assert pinned == [True] * 10


def test_a_model_too_large_for_the_card_is_refused_before_any_work(toy):
    with pytest.raises(ValueError, match=f"the {re.escape(torch.cuda.get_device_name())} leaves"):
        toy.train(*GPU, "size.layers=200", "size.hidden=16384")
    assert not (toy.root / "tokens").exists()


@pytest.mark.parametrize("recipe", RECIPES)
def test_auto_takes_what_fits_and_trains_as_a_fixed_microbatch_does(toy, monkeypatch, recipe):
    common = (*GPU, *recipe, "trainer.precision=32-true", "train.compile=false")
    fixed = toy.train(*common).result
    limit_rows(monkeypatch, 3, when="backward")
    auto = toy.train(
        *common, "train.microbatch=auto", "train.runs_per_card=2", "replicate=2"
    ).result
    assert [each.microbatch for each in auto.stretches] == [3]
    assert auto.val_loss == pytest.approx(fixed.val_loss, abs=1e-4)


def test_440m_at_auto_fills_its_share_of_the_card_and_no_more():
    card = torch.cuda.get_device_properties(0).total_memory / 2**30
    sharers = max(1, int(card // 20))
    config = make_config("size=440m", "train.batch_size=64", f"train.runs_per_card={sharers}")
    figures = in_subprocess(time_training, job_of(config), [3072] * 24, 0)
    # The next candidate is twice as large, and did not fit.
    assert 0.4 * card / sharers < figures.peak_memory_gib < card / sharers


def test_440m_fits_26_gib_at_the_most_uneven_widths():
    widths = [768] * 23 + [24 * 3072 - 23 * 768]  # every layer but one at the floor
    config = make_config("size=440m", "train.batch_size=16", "train.microbatch=8")
    figures = in_subprocess(time_training, job_of(config), widths, 0)
    assert figures.microbatch == config.train.microbatch
    assert figures.peak_memory_gib < 26
