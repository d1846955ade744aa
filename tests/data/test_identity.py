"""Text and tokens are stored only under the identity of what they were made from."""

import os
import shutil

import pytest

from geoalloc.data import tokenizer
from geoalloc.errors import UserError
from geoalloc.inputs import Inputs, job_of
from tests.data import corpora
from tests.data.corpora import TRUST, config_for, prose, word_tokenizer, write_jsonl
from tests.resolved import ensure_tokens, probe_documents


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
    real = tokenizer.copy_pretrained
    monkeypatch.setattr(
        tokenizer, "copy_pretrained", lambda *given: shutil.copy(other, folder) and real(*given)
    )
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
