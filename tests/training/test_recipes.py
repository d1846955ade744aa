"""Every guarantee of training, under the recipes other than the default."""

import pytest
import torch

import geoalloc
from geoalloc import runs
from geoalloc.inputs import job_of
from geoalloc.training.benchmark import time_training
from geoalloc.training.fit import initial_model
from geoalloc.training.module import PairedTraining
from tests.decoders import decoder
from tests.resolved import ensure_tokens
from tests.running import geoalloc as command
from tests.toy_runs import metric_rows, repeatable
from tests.training.test_checkpoints import at_step, stop_at

pytestmark = pytest.mark.slow

MUON = (
    *("recipe=muon", "train.muon_lr_scale=0.5", "size.kv_heads=1"),
    *("allocation=cosine", "train.width_scaling=fan_in"),
)
OWN = ("train.optimizer=tests.optimisers.noisy", "train.schedule=wsd", "allocation=cosine")


def assert_close(run, other):
    for row, expected in zip(repeatable(run), repeatable(other), strict=True):
        assert row == pytest.approx(expected, rel=1e-4)


def test_the_muon_loop_is_the_textbook_one(toy):
    overrides = ("recipe=muon", "train.lr=0.02", "train.muon_lr_scale=0.5", "train.warmup=0.2")
    run, config = toy.train(*overrides), toy.config(*overrides)
    corpus, model = ensure_tokens(config), decoder([64] * 3, size=config.size, std=0.02, zero=True)
    weights = dict(model.named_parameters())
    matrices, norms = ([weights[k] for k in weights if part in k] for part in ("_proj", "norm"))
    ends = [model.model.embed_tokens.weight, model.lm_head.weight]
    groups = [{"params": ends, "weight_decay": 0.1}, {"params": norms, "weight_decay": 0.0}]
    optimisers = {
        torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw"): 0.01,
        torch.optim.AdamW(groups, betas=(0.9, 0.95)): 0.02,
    }
    shares = [1 / 2, 1, 1, 1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6, 0]
    for step, (share, row) in enumerate(zip(shares, metric_rows(run), strict=True)):
        rows = torch.from_numpy(corpus.training_rows(0, step, 8))
        loss = model(rows, labels=rows).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimiser, peak in optimisers.items():
            for group in optimiser.param_groups:
                group["lr"] = peak * share
            optimiser.step()
        model.zero_grad()
        # torch's Muon orthogonalises in bfloat16.
        assert row["train_loss"] == pytest.approx(loss.item(), abs=2e-3)
        assert row["lr"] == pytest.approx(0.02 * share)
    assert run.result.parameters == model.num_parameters()


@pytest.mark.parametrize("recipe", [MUON, OWN, (*MUON, "trainer.precision=bf16-mixed")])
def test_resuming_changes_no_bit(toy, recipe):
    unbroken = toy.train(*recipe, "replicate=1")
    for step in (1, 6):  # the second is on the fall, where a stored rate is no longer the peak
        stop_at(toy, step, *recipe)
    resumed = toy.train(*recipe)
    assert repeatable(resumed) == repeatable(unbroken)
    assert resumed.result.weights_sha256 == unbroken.result.weights_sha256


def test_a_muon_run_that_dies_in_mid_step_resumes_to_the_same_bits(toy):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_step(patch, 4, lambda: 1 / 0)
        toy.train(*MUON, "train.checkpoint_minutes=0")
    checkpoint = torch.load(toy.folder(*MUON) / runs.CHECKPOINT, weights_only=True)
    assert checkpoint["global_step"] == 3
    resumed, unbroken = toy.train(*MUON), toy.train(*MUON, "replicate=1")
    assert resumed.result.weights_sha256 == unbroken.result.weights_sha256


@pytest.mark.parametrize("recipe", [MUON, OWN])
def test_microbatch_and_device_count_change_only_rounding(toy, recipe):
    recipe = (*recipe, "train.batch_size=7")
    whole = toy.train(*recipe)
    assert_close(toy.train(*recipe, "replicate=1", "train.microbatch=3"), whole)
    command("train", *toy.arguments(*recipe, "replicate=2", "trainer.devices=2"))
    assert_close(toy.run(*recipe, "replicate=2"), whole)


def test_rules_share_their_weights_and_their_first_loss(toy):
    job = job_of(toy.config(*MUON))
    uniform, uneven = initial_model(job, [64] * 3), initial_model(job, [96, 64, 32])
    for weight, other in zip(uniform.parameters(), uneven.parameters(), strict=True):
        shared = tuple(slice(min(pair)) for pair in zip(weight.shape, other.shape, strict=True))
        assert torch.equal(weight[shared], other[shared])
    # Blocks that start at zero add nothing, so only another batch could change the first loss.
    even, tapered = (repeatable(toy.train(*MUON, f"allocation={r}")) for r in ("uniform", "cosine"))
    assert even[0]["train_loss"] == tapered[0]["train_loss"]
    assert even[-1]["train_loss"] != tapered[-1]["train_loss"]


def test_the_schedule_multiplies_each_of_the_users_groups_also_after_a_resume(toy, monkeypatch):
    lion = ("train.optimizer=examples.lion.build", "train.lr=0.003", "train.schedule=wsd")
    rates, step = [], PairedTraining.training_step

    def noting(self, rows):
        outputs = step(self, rows)
        rates.append([group["lr"] for group in self.trainer.optimizers[0].param_groups])
        return outputs

    monkeypatch.setattr(PairedTraining, "training_step", noting)
    stop_at(toy, 7, *lion)
    losses = [row["val_loss"] for row in repeatable(toy.train(*lion))]
    shares = [1, 1, 1, 1, 0.85, 0.7, 0.55, 0.4, 0.25, 0.1]
    assert rates == [pytest.approx([0.001 * share, 0.003 * share]) for share in shares]
    assert losses[-1] < losses[0]


def test_an_optimiser_that_could_not_resume_stops_at_its_first_step(toy):
    with pytest.raises(ValueError, match=r"optimisers\.with_an_object could not resume .fractions"):
        toy.train("train.optimizer=tests.optimisers.with_an_object")


def test_geometry_is_measured_from_the_first_step_after_a_start_at_zero(toy):
    small = ("measure.sequences=2", "measure.points=24", "train.geometry_every=1")
    run = toy.train(*MUON, *small, "train.steps=3", "train.warmup=0.3", "train.geometry=true")
    assert len(list(run.folder.glob("geometry/step-*.json"))) == 3
    assert geoalloc.load_run(run.folder).lm_head.weight.shape == (400, 32)


def test_bench_times_muon_and_finds_its_fast_path_right(toy):
    timing = time_training(job_of(toy.config(*MUON)), [96, 64, 32], 0)
    assert timing.optimizer_share > 0
    assert 0 < timing.gradient_error < 1e-4
