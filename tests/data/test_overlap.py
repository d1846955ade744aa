import numpy as np
import pytest

from geoalloc.data import overlap
from geoalloc.data.overlap import PASSAGE, STRIDE, leaked

END = 0


def joined(documents, opening=False):
    return np.concatenate([[END, *each] if opening else [*each, END] for each in documents])


def random_documents(seed, count, length):
    return list(np.random.default_rng(seed).integers(1, 50_000, (count, length)))


@pytest.fixture(autouse=True, params=[1 << 20, 1000], ids=["one chunk", "many"])
def chunk(request, monkeypatch):
    overlap._powers.cache_clear()
    monkeypatch.setattr(overlap, "CHUNK_TOKENS", request.param)
    yield
    overlap._powers.cache_clear()


@pytest.mark.parametrize("length", [3, 200])
@pytest.mark.parametrize("opening", [False, True])
def test_shared_documents_are_counted_exactly(length, opening):
    train, own = random_documents(0, 500, length), random_documents(1, 30, length)
    assert not leaked([joined(train)], joined(own), [END]).any()
    validation = joined([train[0], *own[:9], train[499], train[77], *own[9:], train[77]])
    found = leaked([joined(train, opening)], validation, [END]).reshape(34, -1)
    assert np.flatnonzero(found[:, :-1].all(1)).tolist() == [0, 10, 11, 33]
    assert 4 * length <= found.sum() <= 4 * (length + 2)  # a passage may hold an END


def test_a_run_a_little_longer_than_a_passage_is_found_wherever_it_starts():
    (train,), (own,) = random_documents(0, 1, 900), random_documents(1, 1, 300)
    for start in range(100, 100 + STRIDE):
        validation = np.concatenate([own[:7], train[start : start + PASSAGE + STRIDE - 1], own[7:]])
        assert leaked([train], validation, [END]).sum() == PASSAGE
    assert not leaked([train], train[: PASSAGE - 1], [END]).any()


def test_repeating_trained_text_in_the_validation_set_does_not_excuse_it():
    train = random_documents(0, 50, 200)
    assert leaked([np.concatenate(train)], np.concatenate(train[:5] * 3), [END]).mean() > 0.9


def test_what_recurs_on_both_sides_is_boilerplate():
    (header,), train = random_documents(2, 1, 120), random_documents(0, 200, 77)
    own = [
        np.append(each[0], rest)
        for each, rest in zip(train, random_documents(1, 5, 77), strict=False)
    ]
    train, own = (
        [*(np.append(header, each) for each in its), *[[5, 6]] * 3] for its in (train, own)
    )
    assert leaked([joined(train)], joined(own), [END]).sum() <= 2 * len(own)
