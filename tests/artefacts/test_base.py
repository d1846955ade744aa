"""An artefact is published under the identity of what built it, and holds no other's file."""

import os
import shutil

import pytest

from geoalloc import runs
from geoalloc.data import shards, tokenizer
from geoalloc.errors import UserError
from geoalloc.inputs import Inputs, job_of
from geoalloc.train import train
from tests.data import corpora
from tests.data.corpora import TRUST, config_for, prose, word_tokenizer, write_jsonl
from tests.resolved import (
    ensure_tokens,
    in_this_process,
    known_run,
    probe_documents,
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
