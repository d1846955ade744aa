import numpy as np
import pytest

from geoalloc.data import overlap
from geoalloc.data.overlap import PASSAGE, Overlap, find_overlap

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
    assert find_overlap(joined(train), joined(own), [END]).shared_tokens == 0
    validation = joined([train[0], *own[:9], train[499], train[77], *own[9:], train[77]])
    found = find_overlap(joined(train, opening), validation, [END])
    assert (found.documents, found.shared_documents) == (34, 4)
    assert 4 * length <= found.shared_tokens <= 4 * (length + 2)  # a passage may hold an END


def test_a_run_of_twice_a_passage_is_found_wherever_it_starts():
    (train,), (own,) = random_documents(0, 1, 900), random_documents(1, 1, 300)
    for start in range(100, 100 + PASSAGE):
        validation = np.concatenate([own[:7], train[start : start + 2 * PASSAGE - 1], own[7:]])
        assert find_overlap(train, validation, [END]) == Overlap(399, PASSAGE, 1, 0)
    assert not find_overlap(train, train[: PASSAGE - 1], [END]).shared_tokens
