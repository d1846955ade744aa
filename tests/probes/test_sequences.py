import numpy as np
import pytest
import tiktoken
import torch

from geoalloc.errors import UserError
from geoalloc.probes.sequences import draw_samples, token_sequences
from geoalloc.probes.settings import Measure
from tests.references import TEXTS, tiny_model, tiny_tokenizer

BOS, EOS = 0, 1


@pytest.fixture(scope="module")
def model():
    return tiny_model(layers=1)


def sequences(model, texts, *, bos=False, count=4, length=40, seed=0):
    tokenizer = tiny_tokenizer(bos=bos)
    return token_sequences(model, tokenizer, texts, count=count, length=length, seed=seed)


@pytest.mark.parametrize("bos", [False, True])
def test_each_sequence_is_how_the_tokenizer_opens_a_different_document(model, bos):
    texts = [f"{number} {text}" for number, text in enumerate(TEXTS) if len(text) > 500]
    openings = {tuple(tiny_tokenizer(bos=bos)(text)["input_ids"][:40]) for text in texts}
    rows = {tuple(row) for row in sequences(model, texts, bos=bos, count=6)}
    assert len(rows) == 6 and rows <= openings
    assert {row[0] == BOS for row in rows} == {bos}


def test_the_seed_alone_decides_and_a_larger_count_only_appends(model):
    first = sequences(model, TEXTS)
    assert np.array_equal(first, sequences(model, TEXTS, count=9)[:4])
    assert not np.array_equal(first, sequences(model, TEXTS, seed=1))


@pytest.mark.parametrize(("bos", "joint"), [(False, "</s>"), (True, "</s><s>")])
def test_short_documents_are_joined_and_empty_ones_skipped(model, bos, joint):
    row = sequences(model, ["one two", ""] * 100, bos=bos)[0]
    opening = "<s>" if bos else ""
    assert (opening + joint.join(["one two"] * 40)).startswith(tiny_tokenizer().decode(row))


def test_one_long_document_is_cut_without_overlap(model):
    text = max(TEXTS, key=len)
    assert sequences(model, text).ravel().tolist() == tiny_tokenizer()(text)["input_ids"][:160]


def test_a_literal_special_token_stays_text(model):
    tokenizer = tiny_tokenizer()
    row = token_sequences(model, tokenizer, ["a </s> b <s> " * 30], count=1, length=40, seed=0)[0]
    assert BOS not in row and EOS not in row
    assert tokenizer.decode(row).startswith("a </s> b <s> ")
    assert tokenizer("</s>")["input_ids"] == [EOS]  # the caller's tokenizer is as it was


def test_sequences_stop_at_the_context(model):
    assert sequences(model, TEXTS, length=512).shape == (4, 128)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([], "fills only 0 of 4"),
        (["~" * 100], "fills only 2 of 4 sequences of 40 tokens"),
        ([{"text": "a"}], "list of strings"),
    ],
)
def test_unusable_text_is_refused(model, texts, message):
    with pytest.raises(UserError, match=message):
        sequences(model, texts)


def test_ready_ids_serve_as_documents_or_as_one_stream(model, tmp_path):
    documents = [tiny_tokenizer()(text)["input_ids"] for text in TEXTS]
    assert np.array_equal(sequences(model, documents), sequences(model, TEXTS))
    np.arange(399, dtype=np.uint16).tofile(tmp_path / "val.bin")
    stream = np.memmap(tmp_path / "val.bin", dtype=np.uint16, mode="r")
    rows = token_sequences(model, None, stream, count=4, length=40, seed=0)
    assert (np.diff(rows) == 1).all() and len(set(rows[:, 0] // 40)) == 4
    for same in (torch.arange(399), list(range(399))):
        assert np.array_equal(sequences(model, same, count=9)[:4], rows)
    batch = torch.arange(400).view(10, 40)
    assert {*map(tuple, sequences(model, batch, count=10))} == {*map(tuple, batch.tolist())}


def test_other_tokenizers_give_the_same_sequences(model):
    own = tiny_tokenizer()
    text = max(TEXTS, key=len) + " </s> " * 20
    expected = sequences(model, text[-300:], count=1, length=128)
    for other in (own.backend_tokenizer, lambda text: own.encode(text, split_special_tokens=True)):
        found = token_sequences(model, other, text[-300:], count=1, length=128, seed=0)
        assert np.array_equal(found, expected)


def test_tiktoken_joins_documents_and_keeps_its_special_token_out_of_the_cloud(model):
    ranks = {bytes([byte]): byte for byte in range(256)}
    special = {"<|endoftext|>": 256}
    encoding = tiktoken.Encoding(
        "bytes", pat_str=".", mergeable_ranks=ranks, special_tokens=special
    )
    (sample,) = draw_samples(model, encoding, ["a<|endoftext|>"] * 3, Measure(1, 29))
    assert sample.ids.tolist() == [*b"a<|endoftext|>", 256, *b"a<|endoftext|>"]
    assert 14 not in sample.positions and len(sample.positions) == 27


@pytest.mark.parametrize(
    ("tokenizer", "texts", "message"),
    [
        (None, TEXTS, "texts must be token ids"),
        ("gpt2", TEXTS, "tokenizer must be a tokenizer"),
        (str.split, TEXTS, "tokenizer must return token ids"),
        (None, np.ones(500), "whole numbers"),
        (None, -np.arange(500), "start at 0"),
    ],
)
def test_what_gives_no_token_ids_is_refused(model, tokenizer, texts, message):
    with pytest.raises(UserError, match=message):
        token_sequences(model, tokenizer, texts, count=1, length=40, seed=0)


def test_another_models_tokenizer_is_refused():
    with pytest.raises(UserError, match="embeds only 100 tokens"):
        sequences(tiny_model(layers=1, vocab_size=100), TEXTS)


def test_clouds_leave_out_position_zero_and_special_tokens(model):
    texts = [text[:40] for text in TEXTS]
    settings = Measure(sequences=3, length=100, points=30)
    samples = draw_samples(model, tiny_tokenizer(), texts, settings)
    for sample in samples:
        assert EOS in sample.ids
        assert sample.positions.tolist() == [i for i in range(1, 100) if sample.ids[i] != EOS]
        assert len(set(sample.cloud)) == 30
    assert len({tuple(sample.cloud) for sample in samples}) == 3


def test_distinct_tokens_keeps_the_first_of_each_id(model):
    settings = Measure(sequences=1, length=128, distinct_tokens=True)
    (sample,) = draw_samples(model, tiny_tokenizer(), max(TEXTS, key=len), settings)
    ids = sample.ids[1:].tolist()
    assert sample.ids[sample.positions].tolist() == list(dict.fromkeys(ids)) != ids
    assert len(sample.cloud) == len(sample.positions)  # fewer than `points`, so all of them
    with pytest.raises(UserError, match="has 1 tokens to measure"):
        draw_samples(model, tiny_tokenizer(), ["~" * 200], settings)
