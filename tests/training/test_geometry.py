import json
import logging
import random
import re
import subprocess
import sys
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, WandbLogger

from geoalloc import GeometryCallback, machine, measure_profile
from geoalloc.allocation.measurements import read_profile
from geoalloc.training import geometry
from tests.plain_models import GPT, Block
from tests.references import SMALL, TEXTS, VOCAB, tiny_model, tiny_tokenizer
from tests.wandb_runs import read_back

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


class SomeoneElses(lightning.LightningModule):
    """GPT-2 with its dropout, nested in a module that knows nothing of geoalloc."""

    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleDict({"student": tiny_model("gpt2", layers=2).train()})
        self.losses = []

    def training_step(self, batch, index):
        loss = self.parts["student"](batch, labels=batch).loss
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def callback(folder=None, every=2, texts=TEXTS, **options):
    return GeometryCallback(
        tiny_tokenizer(), texts, every_n_steps=every, folder=folder, **SMALL, **options
    )


def fit(*callbacks, steps=5, module=None, resume=None, **options):
    torch.manual_seed(0)
    module = module or SomeoneElses()
    rows = torch.utils.data.DataLoader(torch.randint(VOCAB, (12, 16)), batch_size=2, shuffle=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning.Trainer(
        accelerator="cpu",
        max_steps=steps,
        callbacks=list(callbacks),
        enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in callbacks),
        **quiet | options,
    ).fit(module, rows, ckpt_path=resume)
    return module


def written(folder):
    paths = list((folder / "geometry").iterdir())
    profiles = [json.loads(path.read_text()) for path in paths]
    # Each can serve as a reference.
    assert [read_profile(path).work for path in paths] == [each["work"] for each in profiles]
    return {profile["step"]: profile for profile in sorted(profiles, key=lambda p: p["step"])}


@pytest.fixture(autouse=True)
def surveys(monkeypatch):
    """One entry for each measurement that was started."""
    calls, survey = [], geometry.survey
    monkeypatch.setattr(machine, "cores", lambda: 1)
    monkeypatch.setattr(geometry, "survey", lambda *a, **k: calls.append(a) or survey(*a, **k))
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_training_is_bitwise_the_same_with_dropout(tmp_path, monkeypatch, precision):
    if precision == "32-true":
        monkeypatch.setattr(machine, "cores", lambda: 2)  # with worker processes too
    plain = fit(steps=3, precision=precision)
    watched = fit(callback(tmp_path), steps=3, precision=precision)
    assert plain.parts["student"].config.resid_pdrop > 0
    assert list(written(tmp_path)) == [2, 3]
    assert watched.losses == plain.losses
    assert all(map(torch.equal, plain.parameters(), watched.parameters()))


class Restless(Block):
    """It draws from every generator and keeps counts even in eval mode, and training reads them."""

    def __init__(self):
        super().__init__(dropout=0.2)
        self.register_buffer("seen", torch.zeros(()))
        self.calls, self.scales = 0, []

    def forward(self, x):
        self.seen += 1
        self.calls += 1
        self.scales.append(random.random() + np.random.rand() + torch.rand(()))  # noqa: NPY002
        return super().forward(x) * (1 + 0.01 * (self.seen + self.calls + sum(self.scales)))


class Plain(SomeoneElses):
    def __init__(self, block=Restless, compiled=lambda model: model):
        lightning.LightningModule.__init__(self)
        self.gpt, self.losses = compiled(GPT(block)), []

    def training_step(self, batch, index):
        loss = self.gpt(batch[:, :-1], batch[:, 1:])[1]
        self.losses.append(loss.item())
        return loss


def noisy(z, h, activations):
    return np.abs(activations).mean() + 0 * np.random.rand() * torch.rand(())  # noqa: NPY002


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_plain_module_trains_bitwise_the_same_with_its_own_statistics(tmp_path, precision):
    def trained(*callbacks):
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        module = Plain()
        module.gpt.transformer.h[1].mlp.eval()
        return fit(*callbacks, steps=3, module=module, precision=precision)

    plain, watched = trained(), trained(callback(tmp_path, statistics={"mine": noisy}))
    assert watched.losses == plain.losses
    assert all(map(torch.equal, plain.state_dict().values(), watched.state_dict().values()))
    assert [m.training for m in plain.modules()] == [m.training for m in watched.modules()]
    last = written(tmp_path)[3]
    assert last["model"] == "GPT at step 3" and last["drift"]["mine_raw"] > 0
    assert len(last["work"]["mine"]["raw"]) == 2


@pytest.mark.slow
def test_a_compiled_module_trains_the_same_and_is_not_compiled_again(tmp_path):
    graphs = []

    def trained(*callbacks):
        torch.compiler.reset()
        backend = lambda graph, inputs: graphs.append(graph) or graph.forward  # noqa: E731
        module = Plain(lambda: Block(dropout=0.2), lambda m: torch.compile(m, backend=backend))
        return fit(*callbacks, steps=3, module=module).losses

    assert trained() == trained(callback(tmp_path, blocks="gpt.transformer.h", ffn="mlp"))
    assert list(written(tmp_path)) == [2, 3] and len(graphs) == 2


@pytest.mark.slow
def test_a_statistic_added_on_a_resume_drifts_from_its_own_first_curve(tmp_path):
    saver = ModelCheckpoint(tmp_path, filename="saved", every_n_train_steps=3)
    fit(callback(tmp_path), saver, steps=3, module=Plain(Block))
    resumed = callback(tmp_path, statistics={"mine": noisy})
    fit(resumed, steps=5, module=Plain(Block), resume=tmp_path / "saved.ckpt")
    drifts = {step: each["drift"].get("mine_raw") for step, each in written(tmp_path).items()}
    assert drifts[2] is None and drifts[4] == 0 and drifts[5] > 0


@pytest.mark.slow
def test_the_examples_in_the_docs_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/measuring.md").read_text()
    monkeypatch.chdir(tmp_path)
    np.random.default_rng(0).integers(VOCAB, size=600, dtype=np.uint16).tofile("val.bin")
    names = {"model": GPT(layers=1), "tokenizer": tiny_tokenizer(), "texts": TEXTS, "steps": 1}
    rows = torch.utils.data.DataLoader(torch.randint(VOCAB, (2, 16)))
    names |= {"your_module": Plain(Block), "your_data": rows}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert names["profile"]["settings"]["length"] == 64
    assert "largest_shift" in written(tmp_path / "lightning_logs/version_0")[1]["work"]


class Ledger:
    """As mixtures of experts built on nanoGPT keep their auxiliary losses."""

    def __init__(self):
        self.losses = []

    def add(self, loss):
        self.losses.append(loss)


LEDGER, BY_NAME, TOTAL = Ledger(), {"squares": []}, 0.0


class Balanced(Block):
    count = 0

    def forward(self, x):
        global TOTAL
        x = super().forward(x)
        LEDGER.add(x.mean())
        BY_NAME["squares"].append(x.square().mean())
        TOTAL = TOTAL + x.std()
        Balanced.count += 1
        return x


class WithAuxiliaryLosses(Plain):
    def training_step(self, batch, index):
        global TOTAL
        loss = self.gpt(batch[:, :-1], batch[:, 1:])[1]
        loss = loss + (sum(LEDGER.losses) + sum(BY_NAME["squares"]) + TOTAL) / Balanced.count
        LEDGER.losses, TOTAL, Balanced.count = [], 0.0, 0
        BY_NAME["squares"].clear()
        self.losses.append(loss.item())
        return loss


@pytest.mark.slow
def test_auxiliary_losses_kept_outside_the_modules_are_left_alone(tmp_path):
    plain = fit(steps=3, module=WithAuxiliaryLosses(Balanced))
    watched = fit(callback(tmp_path), steps=3, module=WithAuxiliaryLosses(Balanced))
    assert watched.losses == plain.losses and list(written(tmp_path)) == [2, 3]


def test_a_teacher_from_transformers_is_not_taken_for_the_student(tmp_path):
    module = Plain(Block)
    module.teacher = tiny_model()
    with pytest.raises(ValueError, match=r"2 models \['teacher', 'gpt'\].*model="):
        fit(callback(tmp_path), module=module)


def mean_shift(z, h, scale):
    return scale * np.linalg.norm(h - z, axis=1).mean()


OWN = (
    *("train.geometry=true", "train.geometry_every=5", "measure.sequences=2", "measure.points=24"),
    f"+measure.statistics.mine._target_={__name__}.mean_shift",
)


@pytest.mark.slow
def test_the_command_measures_the_users_own_statistics(toy):
    profiles = written(toy.train(*OWN, "+measure.statistics.mine.scale=2").folder)
    assert list(profiles) == [5, 10]
    for work in (profile["work"] for profile in profiles.values()):
        assert work["mine"]["raw"] == pytest.approx(2 * np.array(work["shift"]["raw"]))


@pytest.mark.slow
def test_a_faulty_statistic_fails_the_command_and_costs_no_run(toy):
    with pytest.raises(ValueError, match=r"measure\.statistics\.mine: cannot call"):
        toy.train(*OWN)
    assert not (toy.folder() / "metrics.csv").exists()
    with pytest.raises(ValueError, match=r"finished without all that train\.geometry=true"):
        toy.train(*OWN, "+measure.statistics.mine.scale=-1")
    assert toy.run().outcome == "finished"


def test_two_plain_models_need_model_or_forward(tmp_path):
    module = Plain(Block)
    module.average = GPT(layers=1)
    with pytest.raises(ValueError, match=r"Plain holds 2 models.*model="):
        fit(callback(tmp_path), module=module)
    fit(callback(tmp_path, forward=lambda ids: module.average(ids)), module=module, steps=1)
    assert len(written(tmp_path)[1]["dimension"]) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "expected"), [(5, [2, 4, 5]), (4, [2, 4]), (1, [1])])
def test_each_step_is_measured_once_under_accumulation(tmp_path, surveys, steps, expected):
    module = fit(callback(tmp_path), steps=steps, accumulate_grad_batches=3)
    profiles = written(tmp_path)
    assert list(profiles) == expected and len(surveys) == len(expected)
    final = measure_profile(module.parts["student"], tiny_tokenizer(), TEXTS, **SMALL)
    assert profiles[steps]["work"] == final["work"]


@pytest.mark.slow
@pytest.mark.parametrize("stop", [3, 4])
def test_drift_survives_a_resume_into_a_new_log_folder(tmp_path, surveys, stop):
    saver = ModelCheckpoint(tmp_path, filename="saved", every_n_train_steps=stop)
    fit(callback(), saver, steps=stop, logger=CSVLogger(tmp_path))
    surveys.clear()
    fit(callback(), steps=6, resume=tmp_path / "saved.ckpt", logger=CSVLogger(tmp_path))
    before, after = (written(tmp_path / f"lightning_logs/version_{n}") for n in (0, 1))
    assert list(after) == [step for step in (4, 6) if step > stop] and len(surveys) == len(after)
    first, last = (np.array(each["work"]["topo"]["hyper"]) for each in (before[2], after[6]))
    drift = np.linalg.norm(first / first.mean() - last / last.mean()) / np.sqrt(2)
    assert after[6]["drift_since"] == 2
    assert after[6]["drift"]["topo_hyper"] == pytest.approx(drift) and drift > 0


@pytest.mark.slow
def test_a_resume_makes_up_the_measurement_that_its_checkpoint_missed(tmp_path):
    fit(ModelCheckpoint(tmp_path, filename="saved", every_n_train_steps=2), steps=2)
    fit(callback(tmp_path), steps=3, resume=tmp_path / "saved.ckpt")
    assert list(written(tmp_path)) == [2, 3]


def test_a_cloud_that_cannot_be_measured_warns_once(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("geoalloc"), "propagate", True)
    module = SomeoneElses()
    # Training reads 16 positions, and the probes more.
    module.parts["student"].transformer.wpe.weight.data[20] = torch.nan
    fit(callback(tmp_path), steps=4, module=module)
    assert len(module.losses) == 4 and np.isfinite(module.losses).all()
    assert [message for message in caplog.messages if "No geometry" in message] == [
        f"No geometry at step {step}, and training goes on. Layer 1 of 2 has NaN or infinite "
        "states. Check the weights, or use a wider dtype."
        for step in (2, 4)
    ]
    assert not (tmp_path / "geometry").exists()


def test_faults_of_the_set_up_stop_training_before_its_first_step(tmp_path):
    module = SomeoneElses()
    with pytest.raises(ValueError, match="fills only 0 of 2"):
        fit(callback(tmp_path, texts=["little"]), module=module)
    module.teacher = tiny_model(layers=3).requires_grad_(False).train()
    with pytest.raises(ValueError, match=r"2 models.*model="):
        fit(callback(tmp_path), module=module)
    assert not module.losses
    fit(callback(tmp_path, model=module.teacher), module=module, steps=1)
    assert len(written(tmp_path)[1]["dimension"]) == 3


@pytest.mark.slow
def test_wandb_gets_curves_and_drift(tmp_path, monkeypatch):
    for name in ("CACHE", "DATA", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    logger = WandbLogger(name="curves", save_dir=tmp_path, project="test")
    try:
        fit(callback(tmp_path), steps=3, logger=logger)
    finally:
        logger.experiment.finish()
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    (logged,) = read_back(tmp_path).values()
    rows = logged.history
    profiles = written(tmp_path)
    assert [row["trainer/global_step"] for row in rows] == [2, 3]
    drift = [row["geometry_drift/topo_hyper"] for row in rows]
    assert drift == [0, profiles[3]["drift"]["topo_hyper"]] and drift[1] > 0
    assert rows[1]["geometry_mean/dimension"] == np.mean(profiles[3]["dimension"])
    table = log.parent / "files" / rows[1]["geometry/topo_hyper_table.path"]
    assert json.loads(table.read_text())["data"] == [
        [depth, f"step {step}", work]
        for step in (2, 3)
        for depth, work in zip((0.5, 1), profiles[step]["work"]["topo"]["hyper"], strict=True)
    ]


@pytest.mark.slow
def test_only_rank_zero_measures_and_no_rank_hangs(tmp_path):
    script = [sys.executable, "-m", "tests.training.test_geometry", tmp_path]
    subprocess.run(script, check=True, timeout=300, cwd=Path(__file__).parents[2])
    assert list(written(tmp_path / "lightning_logs" / "version_0")) == [2, 3]
    assert (tmp_path / "ranks").read_text() == "00"


if __name__ == "__main__":
    folder, real_survey = sys.argv[1], geometry.survey

    def noted_survey(*arguments, **options):
        with Path(folder, "ranks").open("a") as ranks:
            ranks.write(str(torch.distributed.get_rank()))
        return real_survey(*arguments, **options)

    geometry.survey = noted_survey
    fit(callback(), steps=3, devices=2, strategy="ddp_fork", logger=CSVLogger(folder))
