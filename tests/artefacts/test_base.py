"""An artefact is published under the identity of what built it, and holds no other's file."""

import shutil

import pytest

from geoalloc import runs
from geoalloc.data import shards
from geoalloc.errors import UserError
from geoalloc.inputs import Inputs
from geoalloc.train import train
from tests.resolved import (
    in_this_process,
    known_run,
)
from tests.toy_runs import repeatable
from tests.training.test_checkpoints import stop_at


def before(monkeypatch, owner, name, action):
    """Do `action` once, as the real function is first called."""
    real, waiting = getattr(owner, name), [action]

    def hooked(*arguments, **options):
        while waiting:
            waiting.pop()()
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, hooked)


@pytest.mark.slow
def test_a_file_added_while_tokenising_reaches_no_job_of_that_command(toy, monkeypatch):
    clean, added, inputs = toy.train("replicate=1"), toy.text / "added.txt", Inputs()
    shutil.rmtree(toy.root / "tokens")
    before(
        monkeypatch, shards.Writer, "extend_training", lambda: added.write_text("More text. " * 999)
    )
    for seed in (0, 1):
        train(toy.config(f"seed={seed}"), inputs, in_this_process)
    assert known_run(toy.config()).status() == "new"  # a new command sees the new corpus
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
    assert toy.train().status == "finished"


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
        assert [run.status() for run in found] == ["finished", "finished", "resumable", "new"]
    assert toy.train("size.name=a", "seed=2").folder.parts[-3].startswith("b-c-")
    cosine = known_run(toy.config("size.name=a", "seed=1", "allocation=cosine")).identity
    assert runs.uniform_partner(toy.root, cosine) == toy.folder("seed=1")
    assert toy.folder("seed=1").parents[1] != first.folder.parents[1]
