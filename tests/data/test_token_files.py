import io
import json
import pickle
import re
import shutil
import struct

import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer

from geoalloc.data.order import window_order
from geoalloc.data.scoring import first_ids, validation_ids
from geoalloc.data.shards import read_manifest
from geoalloc.data.token_files import TokenFile
from geoalloc.data.tokenizer import Encoder, train_bpe
from geoalloc.errors import UserError
from geoalloc.pinned import pin
from tests.data import corpora
from tests.data.corpora import config_for, decoded, prose, write_jsonl
from tests.resolved import ensure_tokens, probe_documents, text_of, train_now
from tests.running import make_config

TRAIN, VALIDATION = prose(600), prose(40, seed=1)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    train_bpe(TRAIN, 300, folder)
    return folder


@pytest.fixture(scope="module")
def ids(tokenizer):
    """Those of TRAIN, and those of VALIDATION."""
    return [Encoder(tokenizer, 0, "<u2")(texts)[0] for texts in (TRAIN, VALIDATION)]


@pytest.fixture
def config(tmp_path, tokenizer):
    (tmp_path / "in").mkdir()

    def config(path="", *more, kind="tokens"):
        named = f"size.tokenizer={tokenizer}"
        return config_for(tmp_path / "out", tmp_path / "in" / path, named, *more, kind=kind)

    return config


def bare(ids, dtype="<u2"):
    return np.asarray(ids).astype(dtype).tobytes()


def llm_c(ids, magic=20240520, version=1, dtype="<u2"):
    return bare([magic, version, len(ids), *[0] * 253], "<i4") + bare(ids, dtype)


def npy(ids):
    np.save(out := io.BytesIO(), ids)
    return out.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / "in" / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / "in" / name).write_bytes(content)


def shards(form, suffix, train, validation):
    parts = np.array_split(train, 7)
    files = {f"web_train_{n + 1:06d}{suffix}": form(part) for n, part in enumerate(parts)}
    return files | {f"web_val_000000{suffix}": form(validation)}


LAYOUTS = {
    "nanoGPT": lambda train, val: {
        "train.bin": bare(train),
        "val.bin": bare(val),
        "test.bin": bare(val[::-1]),
        "prepare.py": b"import os",
        "readme.md": b"about",
        "._train.bin": b"?",
    },
    "llm.c": lambda *sides: shards(llm_c, ".bin", *sides),
    "llm.c for Llama 3": lambda *sides: shards(
        lambda i: llm_c(i, 20240801, 7, "<u4"), ".bin", *sides
    ),
    "numpy": lambda *sides: shards(npy, ".npy", *sides),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_windows_are_the_files_own_ids_and_nothing_is_copied(
    tmp_path, config, ids, layout, caplog
):
    train, validation = ids
    write(tmp_path, LAYOUTS[layout](train, validation))
    corpus = ensure_tokens(config())
    assert len(corpus.train) == len(train) - int(0.03 * len(train))
    count = corpus.train_windows
    starts = 16 * window_order(5, 0, count, count)
    assert (corpus.training_rows(5, 0, count) == train[starts[:, None] + np.arange(17)]).all()
    rows = corpus.validation_rows()
    assert len(rows) == (len(validation) - 1) // 16
    assert (rows[:, :-1].ravel() == validation[: 16 * len(rows)]).all()
    assert sum(file.stat().st_size for file in (tmp_path / "out").rglob("*.*")) < 30_000
    assert "they begin '0.0 " in caplog.text and "Warning" not in caplog.text


def test_without_a_validation_file_the_end_is_held_out_after_the_probes(tmp_path, config, ids):
    write(tmp_path, {"all.bin": bare(ids[0])})
    corpus, total = ensure_tokens(config("all.bin")), len(ids[0])
    assert len(corpus.train) == total - int(0.05 * total) - int(0.03 * total)
    assert (corpus.validation[:] == ids[0][-int(0.05 * total) :]).all()
    tokenizer = Tokenizer.from_file(str(corpus.tokenizer_folder / "tokenizer.json"))
    others = tokenizer.decode([*corpus.train[:], *corpus.validation[:]])
    whole = [text for text in probe_documents(config("all.bin")) if text in TRAIN]
    assert len(whole) >= 16 and not any(text in others for text in whole)


def names_of(source, folder):
    return " ".join(str(file.path.relative_to(folder)) for file in source.files) if source else ""


def test_held_out_files_alone_are_not_trained_on(tmp_path, config):
    write(tmp_path, {"val.bin": b"00", "test.bin": b"00"})
    with pytest.raises(UserError, match="a validation and a test split, and no training one"):
        text_of(config())


def test_a_validation_set_counts_whole_unless_it_is_a_corpus_with_splits(tmp_path, config):
    write(tmp_path, dict.fromkeys(("train.bin", "val.bin", "sets/code.bin", "sets/dev.bin"), b"00"))
    for given, expected in {"sets": "sets/code.bin sets/dev.bin", "*.bin": "val.bin"}.items():
        setting = f"data.validation_path='{tmp_path}/in/{given}'"
        source = text_of(config("train.bin", setting)).source
        assert names_of(source.validation, tmp_path / "in") == expected
    with pytest.raises(UserError, match=r"data\.validation_share has no effect"):
        text_of(config("*.bin", "data.validation_share=0.2"))


def test_the_characters_in_nanogpts_meta_file_are_the_tokenizer(tmp_path, config, caplog):
    train, validation = "\n\n".join(TRAIN), "\n\n".join(VALIDATION)
    ids = {each: at for at, each in enumerate(sorted(set(train)))}
    meta = {"vocab_size": len(ids), "itos": dict(enumerate(ids)), "stoi": ids}
    files = {"train.bin": train, "val.bin": validation}
    write(tmp_path, {name: bare([ids[each] for each in text]) for name, text in files.items()})
    write(tmp_path, {"meta.pkl": pickle.dumps(meta), "new.txt": b"the zebra " * 9})
    with pytest.raises(UserError, match=f"Set size.tokenizer={tmp_path}/in to use"):
        text_of(config())
    named = f"size.tokenizer={tmp_path}/in"
    corpus = ensure_tokens(config("", named))
    assert "".join(meta["itos"][each] for each in corpus.validation[:]) == validation
    assert TRAIN[-2] in "".join(probe_documents(config("", named)))
    assert "Warning" not in caplog.text
    with pytest.raises(UserError, match="turns some of the text into its end-of-text"):
        ensure_tokens(config("", named, f"data.validation_path={tmp_path}/in/new.txt"))


def test_a_meta_file_runs_no_code(tmp_path, config, ids):
    class Touching:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    write(tmp_path, {"train.bin": bare(ids[0]), "meta.pkl": pickle.dumps({"stoi": Touching()})})
    text_of(config())
    assert not (tmp_path / "touched").exists()


@pytest.mark.slow
def test_text_and_tokens_validate_each_other(tmp_path, config, ids):
    write(tmp_path, {"train.bin": bare(ids[0]), "held.bin": bare(ids[1])})
    write_jsonl(tmp_path / "in/train.jsonl", TRAIN)
    held = write_jsonl(tmp_path / "in/held.jsonl", VALIDATION)
    on_text = ensure_tokens(config("train.bin", f"data.validation_path={held}"))
    assert decoded(on_text, "validation.bin") == VALIDATION
    given = f"data.validation_path={held.with_suffix('.bin')}"
    on_tokens = ensure_tokens(config("train.jsonl", given, kind="files"))
    assert (on_tokens.validation_rows() == on_text.validation_rows()).all()


def spoilt(ids, at, value):
    ids = np.resize(ids, 100_000)
    ids[at] = value
    return ids


FAULTS = {
    "an id past the vocabulary": (lambda i: bare(spoilt(i, 99_999, 300)), "id 300 at token 99,999"),
    "one in a shard": (
        lambda i: llm_c(spoilt(i, 70_000, 999)),
        "id 999 at token 70,000.* of 300 ids",
    ),
    "a negative id": (lambda i: npy(spoilt(i.astype(int), 3, -100)), "id -100 at token 3"),
    "half an id": (lambda i: bare(i)[:-1], "is cut short"),
    "a cut shard": (lambda i: llm_c(i)[:-2], "is cut short"),
    "a cut header": (lambda i: llm_c(i)[:100], "is cut short"),
    "two shards joined": (lambda i: 2 * llm_c(i), "has been added to"),
    "a cut array": (lambda i: npy(i)[:-2], "is cut short"),
    "a cut array header": (lambda i: npy(i)[:30], "is damaged"),
    "never filled": (lambda i: bare(i) + bytes(5000), "ends in at least 1,024 zeros"),
    "filled up": (lambda i: bare(i) + bare([7] * 2000), "ends in at least 1,024 of the id 7"),
    "litdata's": (lambda i: bare([2, 16, 116, 216], "<u4") + bare(i[:100]), "a table of offsets"),
    "a header unknown": (lambda i: llm_c(i[:200], 7), "led by a header"),
    "pickled": (lambda i: pickle.dumps(i), "is a pickle"),
    "safetensors": (lambda i: safetensors.numpy.save({"ids": i}), "is a safetensors file"),
    "empty": (lambda i: b"", "holds no tokens"),
    "32 bits": (lambda i: bare(i, "<u4"), "wrong integer width.*data.dtype=uint32"),
    "64 bits": (lambda i: bare(i, "<i8"), "wrong integer width"),
    "32 bits under a header for 16": (lambda i: llm_c(i, dtype="<u4"), "ids of 2 bytes"),
    "big-endian": (lambda i: bare(i, ">u2"), "past the tokenizer's vocabulary"),
    "floats": (lambda i: npy(i.astype(float)), "holds float64"),
    "llm.c's task file": (lambda i: llm_c(i, 20240522), "magic number is 20240522"),
    "a later version": (lambda i: llm_c(i, version=2), "its version 2"),
    "text": (lambda i: "\n".join(TRAIN).encode()[:5000], "holds text.*data=files"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_file_is_refused_and_leaves_nothing(tmp_path, config, ids, fault):
    form, message = FAULTS[fault]
    write(tmp_path, {"train.bin": form(ids[0]), "val.bin": bare(ids[1])})
    with pytest.raises(UserError, match=rf"train\.bin .*{message}"):
        ensure_tokens(config())
    assert not (tmp_path / "out" / "tokens").exists()


def test_a_packed_file_is_refused_though_its_header_would_pass_for_ids(tmp_path, ids):
    header = b"LITPKDS" + struct.pack("<QBQ", 1, 8, 4096)
    (path := tmp_path / "a.bin").write_bytes(header + bare([*ids[0][:500], *[1] * 3596]))
    with pytest.raises(UserError, match=r"a\.bin is a packed dataset of lit-gpt"):
        TokenFile(pin(tmp_path / "out", [path]).files[0], 32_000, None)


@pytest.mark.slow
def test_the_width_follows_the_tokenizer_unless_it_is_given(tmp_path, config, ids):
    def opened(content, vocab):
        (path := tmp_path / "a.bin").write_bytes(content)
        return TokenFile(pin(tmp_path / "out", [path]).files[0], vocab, None)

    large = ids[0].astype(int) * 400
    assert (opened(bare(large, "<u4"), 128_256)[:] == large).all()
    with pytest.raises(UserError, match="integer width"):
        opened(bare(ids[0][:1000]), 128_256)
    with pytest.raises(UserError, match="integer width"):
        opened(bare(large, "<u4"), 65_536)
    write(tmp_path, {"a.bin": bare(ids[0], "<u4")})
    assert (ensure_tokens(config("", "data.dtype=uint32")).train[:99] == ids[0][:99]).all()


@pytest.mark.slow
def test_the_tokenizer_must_be_named_and_one_too_large_is_refused(tmp_path, config, ids):
    write(tmp_path, {"train.bin": bare(np.random.default_rng(0).integers(1, 65, 20_000))})
    with pytest.raises(UserError, match="need the tokenizer that wrote them"):
        text_of(config_for(tmp_path / "out", tmp_path / "in", kind="tokens"))
    with pytest.raises(UserError, match=r"no id above 64.*has 300.*data\.trust_tokenizer=true"):
        ensure_tokens(config())
    assert len(ensure_tokens(config("", "data.trust_tokenizer=true")).train) == 18_400


@pytest.mark.slow
@pytest.mark.parametrize("inner", ["", "tokenizer"])
def test_the_tokenizer_beside_the_files_is_the_one_that_wrote_them(tmp_path, config, inner):
    (beside := tmp_path / "in" / inner).mkdir(exist_ok=True)
    train_bpe(texts := [text[::-1] for text in TRAIN], 300, beside)
    write(tmp_path, {"train.bin": bare(Encoder(beside, 0, "<u2")(texts)[0])})
    (beside / "tokenizer_config.json").unlink()
    for stored in (False, True):
        with pytest.raises(UserError, match=f"other meanings.*size.tokenizer={beside},"):
            ensure_tokens(config()) if stored else probe_documents(config())
        ensure_tokens(config("", "data.trust_tokenizer=true"))
    corpus = ensure_tokens(config("", f"size.tokenizer={beside}"))
    stored = Tokenizer.from_file(str(corpus.tokenizer_folder / "tokenizer.json"))
    assert stored.decode(corpus.train[:200].tolist()).startswith(texts[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tokenizer.json", "bpe-tokenizer.json", "vocab.json"])
def test_a_tokenizer_in_the_named_folder_counts_under_any_usual_name(tmp_path, config, name):
    (made := tmp_path / "made").mkdir()
    train_bpe(texts := [text[::-1] for text in TRAIN], 300, made)
    (tmp_path / "in/bin").mkdir()
    write(tmp_path, {"bin/train.bin": bare(Encoder(made, 0, "<u2")(texts)[0])})
    theirs = Tokenizer.from_file(str(made / "tokenizer.json"))
    content = json.dumps(theirs.get_vocab()) if name == "vocab.json" else theirs.to_str()
    (tmp_path / "in" / name).write_text(content, encoding="utf-8")
    with pytest.raises(UserError, match=f"{name} lies with the token files"):
        ensure_tokens(config())


@pytest.mark.slow
def test_rows_that_are_padded_are_refused(tmp_path, config, ids):
    rows = np.pad(ids[0][:30_000].reshape(-1, 50), [(0, 0), (0, 14)])
    write(tmp_path, {"train.npy": npy(rows)})
    with pytest.raises(UserError, match="19% of the first tokens of in are padding"):
        ensure_tokens(config())


@pytest.mark.slow
def test_ids_without_an_end_of_text_are_not_validated_on_text_with_one(tmp_path, config, ids):
    write(tmp_path, {"train.bin": bare(ids[0][ids[0] > 0])})
    held = write_jsonl(tmp_path / "held.jsonl", VALIDATION)
    with pytest.raises(UserError, match="holds no end-of-text id"):
        ensure_tokens(config("", f"data.validation_path={held}"))


@pytest.mark.slow
@pytest.mark.parametrize("path", ["train.bin", "*.bin", ""])
def test_token_files_under_data_files_name_data_tokens(tmp_path, config, ids, path):
    write(tmp_path, {"train.bin": bare(ids[0])})
    with pytest.raises(UserError, match="use data=tokens") as refusal:
        ensure_tokens(config(path, kind="files"))
    assert "Save it" not in str(refusal.value)


def test_a_readme_beside_token_files_is_not_trained_on(tmp_path, config, ids):
    write(tmp_path, LAYOUTS["nanoGPT"](*ids))
    with pytest.raises(UserError, match=r"Most of the folder.*use data=tokens"):
        text_of(config(kind="files"))


def test_a_file_may_be_touched_during_a_run_but_not_changed(tmp_path, config, ids):
    write(tmp_path, {"train.bin": bare(ids[0])})
    corpus = ensure_tokens(config())
    before = corpus.training_rows(0, 0, 4)
    (tmp_path / "in/train.bin").touch()
    assert (corpus.training_rows(0, 0, 4) == before).all()
    write(tmp_path, {"train.bin": bare(ids[0][:50])})
    with pytest.raises(UserError, match=r"train\.bin changed while it was read"):
        corpus.training_rows(0, 0, 4)


def test_a_finished_run_can_be_scored_on_the_files_even_after_a_move(
    tmp_path, config, ids, tokenizer
):
    write(tmp_path, LAYOUTS["llm.c"](*ids))
    folder = ensure_tokens(config()).folder
    source = text_of(config()).source
    assert (first_ids(source, config().data, tokenizer, 0, 10**9, [0]) == ids[0]).all()
    assert (first_ids(source, config().data, tokenizer, 0, 99, [0]) == ids[0][:99]).all()
    shutil.move(tmp_path / "in", tmp_path / "moved")
    with pytest.raises(UserError, match="If they have moved"):
        validation_ids(folder, read_manifest(folder), 99)
    assert ensure_tokens(config(tmp_path / "moved")).folder == folder
    assert (validation_ids(folder, read_manifest(folder), 99) == ids[1][:99]).all()


@pytest.mark.slow
def test_neither_memory_nor_open_files_grow_with_the_corpus(tmp_path, config, tokenizer):
    def peak_megabytes(count):
        for n in range(count):
            random = np.random.default_rng(n).integers(1, 300, 1 << 20)
            write(tmp_path, {f"train_{n:03d}.bin": bare(random)})
        write(tmp_path, {"val.bin": bare(random[::-1][:5000])})
        arguments = corpora.overrides(tmp_path / "out", tmp_path / "in", kind="tokens")
        code = """
import resource, sys
from tests.data.corpora import *
resource.setrlimit(resource.RLIMIT_NOFILE, (50, 50))
corpus = ensure_tokens(make_config(*sys.argv[1:]))
for step in range(20):
    corpus.training_rows(0, step, 512)
sys.exit(print(open("/proc/self/status").read()))"""
        output = corpora.finish(corpora.start([*arguments, f"size.tokenizer={tokenizer}"], code))
        return int(re.search(r"VmHWM:\s+(\d+)", output)[1]) / 1024

    small = peak_megabytes(4)
    assert peak_megabytes(80) < small + 30  # the corpus grows by 152 MB


@pytest.mark.slow
def test_a_geometric_rule_trains_on_token_files(tmp_path, tokenizer, ids):
    from tests.references import SMALL_OVERRIDES, save_reference

    (tmp_path / "in").mkdir()
    write(tmp_path, LAYOUTS["llm.c"](*ids))
    arguments = corpora.overrides(tmp_path / "out", tmp_path / "in", kind="tokens")
    arguments += [f"size.tokenizer={tokenizer}", "allocation=topo_hyper", "logger=csv"]
    arguments += [f"reference.source={save_reference(tmp_path / 'model')}", *SMALL_OVERRIDES]
    train_now(make_config(*arguments))
    (result,) = (json.loads(path.read_text()) for path in tmp_path.glob("out/**/result.json"))
    assert result["val_tokens"] == (len(ids[1]) - 1) // 16 * 16 and 4 < result["val_loss"] < 6
    assert result["rule"]["text.fingerprint"] == text_of(make_config(*arguments)).fingerprint
