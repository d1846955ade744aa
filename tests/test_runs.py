import inspect
import shutil
from dataclasses import fields, is_dataclass

import pytest

from geoalloc import runs
from geoalloc.config import Config
from geoalloc.data import shards
from geoalloc.errors import UserError
from geoalloc.inputs import Inputs
from geoalloc.settings import hashed, hashed_settings
from geoalloc.store import locked
from geoalloc.train import train
from geoalloc.training import settings as trainer
from tests.reference.test_stored import before
from tests.resolved import known_run, preview, train_now
from tests.running import make_config
from tests.toy_runs import repeatable
from tests.training.test_checkpoints import stop_at


@pytest.fixture
def folder_of(tmp_path):
    (tmp_path / "corpus.txt").write_text("One document.\n")
    given = ["size=tiny", "data=files", f"data.path={tmp_path}/corpus.txt", f"root={tmp_path}/out"]
    return lambda *overrides: known_run(make_config(*given, *overrides)).folder.parts[-3:]


def test_fingerprints_are_pinned(folder_of):
    # Stored runs are found by these names, so a release must never change them.
    assert folder_of("seed=3") == ("tiny-3735e14d31", "uniform-3d0847a01c", "seed3")
    assert folder_of("allocation=cosine")[1] == "cosine-bc792a20e0"


@pytest.mark.slow
def test_each_setting_that_changes_a_result_opens_a_protocol(folder_of):
    changes = (
        "size.layers=2 size.hidden=32 size.heads=4 size.width=96 size.context=64 size.vocab=512 "
        "size.rope_theta=500 size.norm_eps=1e-6 train.tokens=1e6 train.steps=7 train.lr=0.1 "
        "train.batch_size=4 train.warmup=0.2 train.final_lr=0 train.beta1=0.8 train.beta2=0.9 "
        "train.weight_decay=0 train.clip=2 train.init_std=0.01 train.val_tokens=999 data.seed=1 "
        "data.max_tokens=5000 data.validation_share=0.2 trainer.precision=bf16-mixed"
    )
    protocols = [folder_of()[0], *(folder_of(change)[0] for change in changes.split())]
    assert len(set(protocols)) == len(protocols)


@pytest.mark.slow
def test_settings_that_change_no_result_name_the_same_run(folder_of):
    idle = (
        "train.microbatch=2 train.val_every=3 train.checkpoint_minutes=1 train.compile=true "
        "train.keep_optimizer=true train.geometry=true train.steps=200 train.tokens=5 logger=csv "
        "trainer.devices=2 trainer.strategy=ddp trainer.accelerator=cpu reference=smollm2_135m"
    )
    assert folder_of(*idle.split()) == folder_of()


def test_every_key_says_whether_it_is_hashed():
    def keys(schema):
        for key in fields(schema):
            yield from keys(key.type) if is_dataclass(key.type) else [key]

    assert [key.name for key in keys(Config) if "hashed" not in key.metadata] == []


def test_an_added_key_stays_out_at_its_default():
    from dataclasses import dataclass

    @dataclass
    class Section:
        old: int = hashed(1, "Old.")
        new: int = hashed(0, "New.", added=True)

    assert hashed_settings(Section()) == {"old": 1}
    assert hashed_settings(Section(new=2)) == {"old": 1, "new": 2}


def test_every_trainer_argument_is_passed_or_refused():
    from lightning import Trainer

    ours = {*trainer.PASSED, *trainer.REFUSED, "callbacks", "plugins", "barebones"}
    assert set(inspect.signature(Trainer).parameters) - ours <= {"model_registry"}
    assert set(trainer.PASSED) <= set(inspect.signature(Trainer).parameters)


@pytest.mark.slow
def test_a_dry_run_tells_each_state_and_a_new_protocol(toy, capsys, caplog):
    toy.train("seed=0")
    stop_at(toy, 2, "seed=1")
    stop_at(toy, 2, "seed=2")
    jobs = [toy.config(f"seed={seed}") for seed in range(4)]
    jobs += [toy.config("train.lr=0.01"), toy.config("allocation=topo_hyper")]
    before = sorted(toy.root.glob("runs/**/*"))
    with locked(toy.root, known_run(jobs[2]).lock):
        preview(jobs)
        assert train_now(jobs[2], wait=False) == "running"
    *lines, total = capsys.readouterr().out.splitlines()[-7:]
    states = [line.split()[0] for line in lines]
    assert states == ["finished", "resumable", "running", "new", "new", "new"]
    assert total == "1 finished, 1 resumable, 1 running, 3 new"
    assert sorted(toy.root.glob("runs/**/*")) == before
    assert "train.lr=0.01 (there 0.003)." in caplog.text

    caplog.clear()
    toy.train("train.lr=0.01")
    assert "train.lr=0.01 (there 0.003)." in caplog.text


@pytest.mark.slow
def test_a_file_added_while_tokenising_reaches_no_job_of_that_command(toy, monkeypatch):
    clean, added, inputs = toy.train("replicate=1"), toy.text / "added.txt", Inputs()
    shutil.rmtree(toy.root / "tokens")
    before(
        monkeypatch, shards.Writer, "extend_training", lambda: added.write_text("More text. " * 999)
    )
    for seed in (0, 1):
        train(toy.config(f"seed={seed}"), inputs)
    assert known_run(toy.config()).state == "new"  # a new command sees the new corpus
    added.unlink()
    assert repeatable(toy.run()) == repeatable(clean)
    assert toy.run("seed=1").identity.protocol == clean.identity.protocol


@pytest.mark.slow
@pytest.mark.parametrize("other", ["seed=1", "allocation=cosine", "train.lr=0.01", "replicate=1"])
def test_another_runs_checkpoint_is_refused_and_both_are_named(toy, other):
    own, foreign = stop_at(toy, 2), stop_at(toy, 4, other)
    kept, metrics = own.read_bytes(), (own.parent / runs.METRICS).read_text()
    shutil.copy(foreign, own)
    names = ["/".join(path.parts[-4:-1]) for path in (foreign, own)]
    with pytest.raises(UserError, match="belongs to {}, not to {}".format(*names)):
        toy.train()
    assert (own.parent / runs.METRICS).read_text() == metrics
    own.write_bytes(kept)
    assert toy.train().outcome == "finished"


@pytest.mark.slow
def test_another_runs_result_is_not_taken_for_this_ones(toy):
    shutil.copytree(toy.train().folder, toy.folder("seed=1"))
    with pytest.raises(UserError, match=r"belongs to .*seed0, not to .*seed1"):
        toy.train("seed=1")


@pytest.mark.slow
def test_runs_of_merged_roots_are_found_under_any_size_name(toy, tmp_path):
    first, elsewhere = toy.train("size.name=a"), f"root={tmp_path / 'elsewhere'}"
    toy.train("size.name=b-c", "seed=1", elsewhere)
    stop_at(toy, 4, "size.name=b-c", "seed=2", elsewhere)
    shutil.copytree(tmp_path / "elsewhere", toy.root, dirs_exist_ok=True)
    for name in ("a", "b-c", "new"):
        found = [known_run(toy.config(f"size.name={name}", f"seed={seed}")) for seed in range(4)]
        assert [run.state for run in found] == ["finished", "finished", "stopped", "new"]
    assert toy.train("size.name=a", "seed=2").folder.parts[-3].startswith("b-c-")
    cosine = known_run(toy.config("size.name=a", "seed=1", "allocation=cosine")).identity
    assert runs.uniform_partner(toy.root, cosine) == toy.folder("seed=1")
    assert toy.folder("seed=1").parents[1] != first.folder.parents[1]
