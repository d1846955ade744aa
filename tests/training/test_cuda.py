import pytest
import torch

from geoalloc.artefacts.inputs import job_of
from geoalloc.cli.isolation import run_isolated
from geoalloc.training.benchmark import time_training
from geoalloc.training.module import PairedTraining
from tests.running import make_config
from tests.training.test_checkpoints import stop_at

pytestmark = pytest.mark.cuda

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
    assert toy.train(*GPU, *recipe, "train.microbatch=4").status == "finished"
    assert pinned == [True] * 10


def test_440m_fits_26_gib_at_the_most_uneven_widths():
    widths = [768] * 23 + [24 * 3072 - 23 * 768]  # every layer but one at the floor
    config = make_config("size=440m", "train.batch_size=16")
    figures = run_isolated(time_training, job_of(config), widths, 0)
    assert figures.microbatch == config.train.microbatch
    assert figures.peak_memory_gib < 26
