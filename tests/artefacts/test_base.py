"""An artefact is published under the identity of what built it, and holds no other's file."""

import json
import os
import shutil

import pytest

from geoalloc import machine, runs
from geoalloc.data import shards, tokenizer
from geoalloc.errors import UserError
from geoalloc.inputs import Inputs, job_of
from geoalloc.probes import survey
from geoalloc.probes.sensitivity import RankRemoval
from geoalloc.reference.profile import stored_profiles
from geoalloc.train import train
from tests.data import corpora
from tests.data.corpora import TRUST, config_for, prose, word_tokenizer, write_jsonl
from tests.references import measuring, save_reference
from tests.resolved import (
    calibration_of,
    diagnosis_of,
    ensure_profile,
    ensure_tokens,
    find_profile,
    in_this_process,
    known_run,
    probe_documents,
    profile_folder,
)
from tests.running import make_config
from tests.toy_runs import repeatable
from tests.training.test_checkpoints import stop_at

QUICK = ["diagnose.sequences=2", "diagnose.length=16", "diagnose.sets=0", "data.probe_share=0.6"]
QUICK += ["calibrate.sequences=4", "calibrate.length=32", "reference.device=cpu"]


@pytest.fixture
def configure(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 1)
    model = save_reference(tmp_path / "model")
    return lambda *more: make_config(*measuring(tmp_path, model, *QUICK, *more))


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
@pytest.mark.parametrize("kind", ["files", "hub"])
@pytest.mark.parametrize("change", ["edit", "remove"])
def test_a_corpus_that_changes_after_it_was_pinned_gives_no_tokens(tmp_path, kind, change):
    first, _ = (write_jsonl(tmp_path / "in" / f"{n}.jsonl", prose(300, n)) for n in range(2))
    config = config_for(tmp_path / "out", first.parent, kind=kind)
    tokens, stat = Inputs().tokens(config), first.stat()
    if change == "edit":  # to the same size and time
        first.write_text(first.read_text().replace("width", "depth"))
        os.utime(first, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    else:
        first.unlink()
    with pytest.raises(UserError, match=r"0\.jsonl changed"):
        tokens.ensure()
    assert not list(tmp_path.glob("out/tokens/*/*"))


@pytest.mark.slow
def test_a_file_that_was_only_touched_is_still_read(tmp_path):
    config = config_for(tmp_path / "out", path := write_jsonl(tmp_path / "a.jsonl", prose(300)))
    tokens = Inputs().tokens(config)
    os.utime(path, (0, 0))
    assert tokens.corpus(job_of(config)).folder == ensure_tokens(config).folder


@pytest.mark.slow
def test_a_tokenizer_that_changes_while_it_is_copied_gives_no_tokens(tmp_path, monkeypatch):
    folder = word_tokenizer(tmp_path / "words", corpora.WORDS)
    other = word_tokenizer(tmp_path / "other", corpora.WORDS[::-1]) / "tokenizer.json"
    before(monkeypatch, tokenizer, "copy_pretrained", lambda: shutil.copy(other, folder))
    path = write_jsonl(tmp_path / "a.jsonl", prose(300))
    with pytest.raises(UserError, match=r"tokenizer\.json changed"):
        ensure_tokens(config_for(tmp_path / "out", path, f"size.tokenizer={folder}", TRUST))
    assert not list(tmp_path.glob("out/tokens/*/manifest.json"))


@pytest.mark.slow
@pytest.mark.parametrize("change", ["weights", "new file"])
def test_a_reference_that_changes_meanwhile_gives_no_profile(
    configure, tmp_path, monkeypatch, change
):
    config, model = configure(), tmp_path / "model"
    folder = profile_folder(config)
    actions = {
        "weights": lambda: save_reference(model, seed=1),
        "new file": lambda: (model / "added_tokens.json").write_text("{}"),
    }
    before(monkeypatch, survey, "survey", actions[change])
    with pytest.raises(UserError, match="changed while it was read"):
        ensure_profile(config)
    assert not list(folder.glob("*"))


@pytest.mark.slow
def test_a_reference_that_changes_meanwhile_gives_no_diagnosis(configure, tmp_path, monkeypatch):
    stored = diagnosis_of(configure())
    before(monkeypatch, RankRemoval, "rises", lambda: save_reference(tmp_path / "model", seed=1))
    with pytest.raises(UserError, match="changed while it was read"):
        stored.ensure()
    assert [path.name for path in stored.path.parent.iterdir()] == ["profile.json"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("resolve", "setting"),
    [(diagnosis_of, "diagnose.seed=1"), (calibration_of, "measure.seed=1")],
)
def test_a_measurement_of_other_settings_is_refused(configure, resolve, setting):
    own, other = resolve(configure()), resolve(configure(setting))
    own.ensure()
    other.profile.ensure()
    shutil.copy(own.path, other.path)
    with pytest.raises(UserError, match=f"{other.path.name} belongs to .*{own.path.name}"):
        other.ensure()


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "released"), [("measure.seed=1", 0), ("data.seed=1", 1)])
def test_another_profile_is_refused(configure, setting, released):
    ensure_profile(configure())
    content = json.loads((profile_folder(configure()) / "profile.json").read_text())
    if released:
        del content["owner"]
    (folder := profile_folder(configure(setting))).mkdir()
    (folder / "profile.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=r"profile\.json belongs to"):
        find_profile(configure(setting))


@pytest.mark.slow
def test_a_report_refuses_a_profile_in_anothers_folder_but_not_a_backup(configure):
    ensure_profile(config := configure())
    folder = profile_folder(config)
    copy = shutil.copytree(folder, f"{folder}.bak")
    assert len(stored_profiles(config.root_path)) == 2
    shutil.move(copy, folder.with_name("model-0123456789"))
    with pytest.raises(UserError, match=r"profile\.json belongs to"):
        stored_profiles(config.root_path)


@pytest.mark.parametrize(("kind", "read"), [("tokens", ensure_tokens), ("text", probe_documents)])
def test_the_text_or_tokens_of_another_corpus_are_refused(tmp_path, kind, read):
    configs = [
        config_for(tmp_path / "out", write_jsonl(tmp_path / f"{n}.jsonl", prose(300, n)))
        for n in range(2)
    ]
    for config in configs:
        read(config)
    shutil.copytree(*sorted(tmp_path.glob(f"out/{kind}/*")), dirs_exist_ok=True)
    with pytest.raises(UserError, match=r"/1-.* belongs to"):
        read(configs[1])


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


@pytest.mark.slow
def test_a_build_clears_its_own_partial_files_and_no_others(configure):
    stored = diagnosis_of(configure())
    (folder := stored.path.parent).mkdir(parents=True)
    own = [f".unfinished-{stored.name}.0.partial", ".profile.json.0.partial"]
    for name in (*own, ".calibrate-0123456789.json.0.partial"):
        (folder / name).touch()
    stored.ensure()
    assert [path.name for path in folder.glob(".*")] == [".calibrate-0123456789.json.0.partial"]
