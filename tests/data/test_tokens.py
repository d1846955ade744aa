import hashlib
import json
import random
import re
import select
import shutil
import signal
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from geoalloc import hub
from geoalloc.data import text as selection
from geoalloc.data.order import window_order
from geoalloc.data.tokenizer import count_ids
from geoalloc.errors import UserError
from geoalloc.store import locked
from tests.data import corpora
from tests.data.corpora import (
    TRUST,
    config_for,
    decoded,
    finish,
    prose,
    start,
    token_files,
    word_tokenizer,
    write_jsonl,
)
from tests.data.loopback_hub import COMMIT, loopback_hub
from tests.resolved import ensure_tokens, probe_documents, token_settings
from tests.running import make_config

TEXTS = [*prose(1500), "a literal <|endoftext|> stays text"]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    corpora.shrink(monkeypatch.setattr)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A file of `TEXTS`, and a root in which it was prepared without a break."""
    folder = tmp_path_factory.mktemp("built")
    path = write_jsonl(folder / "notes.jsonl", TEXTS)
    with pytest.MonkeyPatch.context() as patch:
        corpora.shrink(patch.setattr)
        ensure_tokens(config_for(folder / "out", path))
    return folder / "out", path


def stream_of(corpus, pattern):
    return np.concatenate([np.fromfile(f, "<u2") for f in sorted(corpus.folder.glob(pattern))])


@pytest.mark.slow
def test_every_document_is_on_exactly_one_side_and_ends_in_one_end_of_text(built):
    config = config_for(*built)
    corpus = ensure_tokens(config)
    train, validation = decoded(corpus, "train-*"), decoded(corpus, "validation.bin")
    assert sorted(train + validation + probe_documents(config)) == sorted(TEXTS)
    assert train == [text for text in TEXTS if text in set(train)]
    assert train[-1] == "a literal <|endoftext|> stays text"


def test_copies_of_a_document_fall_on_one_side(tmp_path):
    texts = prose(300)
    path = write_jsonl(tmp_path / "a.jsonl", texts + [f"\ufeff\r\n{text}\r\n" for text in texts])
    config = config_for(tmp_path / "out", path)
    corpus = ensure_tokens(config)
    train = decoded(corpus, "train-*")
    held = decoded(corpus, "validation.bin") + probe_documents(config)
    assert sorted(train + 2 * held) == sorted(2 * texts)


@pytest.mark.slow
def test_a_file_saved_on_windows_gives_the_same_tokens(tmp_path):
    text = "\n\n".join(prose(1500))
    (tmp_path / "a.txt").write_bytes(text.encode())
    (tmp_path / "b [1].txt").write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode("utf-8-sig"))
    files = []
    for name in ("a", "b [1]"):
        ensure_tokens(config_for(tmp_path / name, tmp_path / f"{name}.txt"))
        files.append({**token_files(tmp_path / name), "manifest.json": None})
    assert files[0] == files[1]


@pytest.mark.slow
def test_settings_and_tokens_are_pinned(built):
    config = config_for(*built)
    corpus = ensure_tokens(config)
    assert corpus.folder.name == "notes-bpe-de781bc4e9"
    assert hashlib.sha256(stream_of(corpus, "*.bin")).hexdigest()[:16] == "bdc33aca73ac37d4"
    settings = token_settings(config)
    assert (settings["size.tokenizer"], settings["data.max_tokens"]) == ("bpe-300", None)
    assert token_settings(config_for(*built, "train.steps=99", "seed=4")) == settings
    for change in ("size.vocab=301", "data.seed=1", "data.max_tokens=1e4"):
        assert token_settings(config_for(*built, change)) != settings


def test_rows_are_the_shuffled_windows_of_the_stream_across_shards(built):
    corpus = ensure_tokens(config_for(*built))
    stream, count = stream_of(corpus, "train-*"), corpus.train_windows
    assert count == (len(stream) - 1) // 16 and len(list(corpus.folder.glob("train-*"))) > 20
    steps = range(count // 500 + 2)
    with ThreadPoolExecutor(4) as threads:
        rows = np.concatenate(list(threads.map(lambda n: corpus.training_rows(7, n, 500), steps)))
    starts = 16 * window_order(7, 0, len(rows), count)
    assert rows.dtype == np.int64 and (rows == stream[starts[:, None] + np.arange(17)]).all()


@pytest.mark.slow
def test_validation_is_a_fixed_prefix_of_the_asked_size(built, caplog):
    corpus = ensure_tokens(config_for(*built, "train.val_tokens=170"))
    rows = corpus.validation_rows()
    assert rows.shape == (10, 17) and (rows[1:, 0] == rows[:-1, -1]).all()
    assert (rows[:, 1:].ravel() == stream_of(corpus, "validation.bin")[1:161]).all()
    assert not caplog.text
    more = ensure_tokens(config_for(*built, "seed=3", "train.val_tokens=1e6")).validation_rows()
    assert (more[:10] == rows).all()
    assert f"all the {len(more) * 16:,} tokens that are held out, fewer than" in caplog.text


@pytest.mark.slow
def test_max_tokens_takes_a_prefix_and_a_repeat_is_announced(built, tmp_path, caplog):
    limited = ("data.max_tokens=321", "train.val_tokens=16")
    from_much = ensure_tokens(config_for(*built, *limited))
    assert "512 tokens repeats the data: it makes 1.60 passes over 320" in caplog.text
    from_little = ensure_tokens(config_for(tmp_path, built[1], *limited))
    assert "Reading stops at about 321 training tokens" in caplog.text
    assert len(list(from_little.folder.glob("train-*"))) == 1
    assert from_much.train_windows == from_little.train_windows == 20
    assert (from_much.training_rows(0, 1, 16) == from_little.training_rows(0, 1, 16)).all()
    ensure_tokens(config_for(tmp_path, built[1]))
    assert token_files(tmp_path) == token_files(built[0])


@pytest.mark.slow
def test_our_bpe_never_sees_held_out_text(built, tmp_path):
    config = config_for(*built)
    train = decoded(ensure_tokens(config), "train-*")
    marked = [f"{n} " + "zq" * 300 for n in range(200)]
    probes = probe_documents(config_for(tmp_path / "a", write_jsonl(tmp_path / "a.jsonl", marked)))
    path = write_jsonl(tmp_path / "b.jsonl", [*TEXTS, *probes])
    corpus = ensure_tokens(config_for(tmp_path / "b", path))
    assert decoded(corpus, "train-*") == train and count_ids(corpus.tokenizer_folder) == 300
    name = "tokenizer/tokenizer.json"
    assert token_files(tmp_path / "b")[name] == token_files(built[0])[name]


def test_transformers_loads_our_bpe(built):
    from transformers import AutoTokenizer

    corpus = ensure_tokens(config_for(*built))
    tokenizer = AutoTokenizer.from_pretrained(corpus.tokenizer_folder)
    ids = [*tokenizer(TEXTS[-1])["input_ids"], tokenizer.eos_token_id]
    assert ids == stream_of(corpus, "train-*")[-len(ids) :].tolist()


@pytest.mark.slow
def test_a_local_tokenizer_counts_by_content_and_its_large_ids_survive(tmp_path):
    folder = word_tokenizer(tmp_path / "words", [f"w{n}" for n in range(1, 70_000)])
    path = write_jsonl(tmp_path / "a.jsonl", [f"w{n} w65536 w69999" for n in range(1, 400)])
    with pytest.raises(UserError, match=r"70,001 ids, more than .*Set size\.vocab=70016"):
        ensure_tokens(config_for(tmp_path / "out", path, f"size.tokenizer={folder}"))
    assert not (tmp_path / "out" / "tokens").exists()

    config = config_for(tmp_path / "out", path, f"size.tokenizer={folder}", "size.vocab=70016")
    corpus = ensure_tokens(config)
    for rows in (corpus.training_rows(0, 0, 8), corpus.validation_rows()):
        assert (rows[:, 1:].reshape(-1, 4)[:, :3] == [65536, 69999, 70000]).all()
    before = token_settings(config)
    (folder / "model.safetensors").write_text("weights do not count")
    assert token_settings(config) == before
    (folder / "tokenizer_config.json").write_text("{}")
    assert token_settings(config) != before


@pytest.mark.slow
def test_an_unfit_tokenizer_is_refused(built, tmp_path):
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare" / "config.json").write_text('{"model_type": "gpt2"}')
    faults = {
        tmp_path / "bare": "a folder with a tokenizer.json",
        word_tokenizer(tmp_path / "endless", ["a"], eos=None): "has no end-of-text token",
        word_tokenizer(tmp_path / "lossy", ["a"], eos="<unk>"): "into its end-of-text token",
    }
    for folder, message in faults.items():
        with pytest.raises(UserError, match=message):
            ensure_tokens(config_for(tmp_path / "out", built[1], f"size.tokenizer={folder}", TRUST))


@pytest.mark.slow
def test_a_hub_tokenizer_is_pinned_and_then_needs_no_network(built, tmp_path):
    repo = word_tokenizer(tmp_path / "repo", corpora.WORDS)
    arguments = corpora.overrides(tmp_path / "out", built[1], "size.tokenizer=owner/words", TRUST)
    with hub.recorded_only(), pytest.raises(hub.NotRecorded):
        token_settings(make_config(*arguments))
    with loopback_hub(repo, tmp_path / "home") as server:
        finish(start(arguments, env=server.env))
        assert all(COMMIT in path for path in server.requests if "/resolve/" in path)
        server.requests = []
        shutil.rmtree(tmp_path / "home")
        assert finish(start(arguments, env=server.env)).endswith("Imported:\n")
        assert server.requests == []
    assert token_settings(make_config(*arguments))["size.tokenizer"] == f"owner/words@{COMMIT}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["train-00003.bin", "validation.bin", "tokenizer/tokenizer.json", "manifest.json"]
)
@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_a_damaged_file_is_named_and_the_advice_works(built, tmp_path, name, damage):
    config = config_for(shutil.copytree(built[0], tmp_path / "out"), built[1])
    folder = ensure_tokens(config).folder
    content = bytearray((folder / name).read_bytes())
    content[content.find(b'"end_of_text": ') + 15] ^= 1
    (folder / name).write_bytes(content if damage == "flip" else content[:-4])
    with pytest.raises(UserError, match=f"{name} is damaged.*delete"):
        ensure_tokens(config)
    if name == "validation.bin":
        shutil.rmtree(folder)
        ensure_tokens(config)
        assert token_files(tmp_path / "out") == token_files(built[0])


@pytest.mark.slow
def test_kills_at_random_times_lose_no_shard_and_change_no_byte(built, tmp_path):
    generator, kept = random.Random(0), {}
    # Slower writes give the kills something to hit, whatever the disk.
    slow = "import os, time; sync = os.fsync; os.fsync = lambda fd: (time.sleep(0.01), sync(fd))"
    for _ in range(3):
        process = start(corpora.overrides(tmp_path, built[1]), slow)
        deadline = time.monotonic() + 120
        while process.poll() is None and len(list(tmp_path.glob("*/*/train-*"))) < len(kept) + 3:
            assert time.monotonic() < deadline
            time.sleep(0.002)
        time.sleep(generator.uniform(0, 0.03))
        process.kill()
        finish(process, succeeds=False)
        assert process.returncode == -signal.SIGKILL
        (manifest,) = tmp_path.glob("tokens/*/manifest.json")
        for shard in json.loads(manifest.read_text())["train"]:
            file = manifest.parent / shard["file"]
            kept.setdefault(file, file.stat().st_mtime_ns)
    ensure_tokens(config_for(tmp_path, built[1]))
    assert token_files(tmp_path) == token_files(built[0])
    assert all(file.stat().st_mtime_ns == written for file, written in kept.items())


@pytest.mark.slow
def test_held_out_text_is_saved_on_the_way_so_a_stop_does_not_start_over(
    built, tmp_path, monkeypatch, caplog
):
    save = selection.Selection.save

    def stop_late(self):
        if self.side != "train" and self.position > (0, 900):
            save(self)
            if self.side == "validation" and self.position > (0, 1100):
                raise KeyboardInterrupt

    config = config_for(tmp_path, built[1])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(selection, "SAVE_SECONDS", 0)
        patch.setattr(selection.Selection, "save", stop_late)
        ensure_tokens(config)
    caplog.set_level("INFO", "geoalloc")
    caplog.clear()
    ensure_tokens(config)
    assert "Continuing notes" in caplog.text and "Reading" not in caplog.text
    assert token_files(tmp_path) == token_files(built[0])


@pytest.mark.slow
def test_a_full_disk_is_an_error_and_what_was_written_survives(built, tmp_path):
    ensure_tokens(config_for(tmp_path, built[1], "data.max_tokens=5000"))
    before = token_files(tmp_path)
    # A limit on file size makes write() fail as a full disk does.
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))"
    output = finish(start(corpora.overrides(tmp_path, built[1]), full), succeeds=False)
    assert re.search(r"OSError: .*File too large: .*train-00003\.bin'\n$", output)
    assert token_files(tmp_path) == before
    ensure_tokens(config_for(tmp_path, built[1]))
    assert token_files(tmp_path) == token_files(built[0])


@pytest.mark.slow
def test_two_processes_build_once_in_one_pass_and_show_progress(built, tmp_path):
    with locked(tmp_path, f"tokens-{next(built[0].glob('tokens/*')).name[-10:]}"):
        processes = [start(corpora.overrides(tmp_path, built[1])) for _ in range(2)]
        for process in processes:
            assert select.select([process.stdout], [], [], 120)[0]
            assert "Waiting for another" in process.stdout.readline()
    output = "".join(map(finish, processes))
    assert output.count("Training a byte-level BPE") == output.count("Writing tokens") == 1
    assert output.count("A document is") == 2  # one pass for the BPE, one for all the rest
    assert re.search(r"File 1/1: [\d.]+kchar", output)
    assert token_files(tmp_path) == token_files(built[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_memory_does_not_grow_with_the_corpus(tmp_path, name):
    peaks = []
    for count in (4000, 12000):  # a smaller corpus does not fill the capped buffers
        path, texts = tmp_path / f"{count}{name}", prose(count)
        write_jsonl(path, texts) if name == "a.jsonl" else path.write_text("\n\n".join(texts))
        config = config_for(tmp_path / "out", path, "data.document_chars=200")
        tracemalloc.start()
        ensure_tokens(config)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < path.stat().st_size / 15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "override", "message"),
    [
        (0, "seed=0", "no document falls on the training side"),
        (9, "data.validation_share=1e-9", r"on the validation side.*data\.validation_share"),
        (100, "size.context=30000", r"too small for size\.context=30000: it has \d+ training"),
        (100, "size.context=3000", "validation side does not fill one window"),
        (100, "data.max_tokens=16", r"data\.max_tokens must be above size\.context"),
        (100, "train.val_tokens=15", r"train\.val_tokens must be at least size\.context"),
    ],
)
def test_too_little_text_names_the_fix(tmp_path, count, override, message):
    config = config_for(tmp_path / "out", write_jsonl(tmp_path / "a.jsonl", prose(count)), override)
    with pytest.raises(UserError, match=message):
        ensure_tokens(config)
    assert not list(tmp_path.glob("**/*.partial"))
