import numpy as np
import pytest
from scipy.stats import chisquare

from geoalloc.data.corpus import Corpus, TokenStream
from geoalloc.data.order import window_order


def test_the_order_is_pinned():
    assert window_order(0, 0, 6, 1_000_000).tolist() == [
        559853,
        834309,
        982731,
        9220,
        554525,
        221296,
    ]
    assert window_order(3, 8, 6, 10).tolist() == [3, 8, 5, 8, 1, 3]


@pytest.mark.parametrize("windows", [1, 2, 63, 64, 65, 1000, 100_003])
def test_each_pass_is_a_fresh_shuffle_without_replacement(windows):
    passes = window_order(1, 0, 3 * windows, windows).reshape(3, windows)
    assert (np.sort(passes) == np.arange(windows)).all()
    if windows > 2:
        assert (passes[0] != passes[1]).mean() > 0.8
        assert (passes[0] != window_order(2, 0, windows, windows)).mean() > 0.8


def test_a_draw_does_not_depend_on_those_before_it():
    whole = window_order(5, 0, 250, 100)
    assert (window_order(5, 93, 120, 100) == whole[93:213]).all()
    # No table of this size could be built.
    assert len(set(window_order(5, 10**13, 256, 10**12).tolist())) == 256


def test_place_and_neighbour_say_nothing_about_a_window():
    windows = 100_000
    order = window_order(0, 0, windows, windows)
    for known in (np.arange(windows), np.roll(order, 1)):
        table = np.bincount(known * 20 // windows * 20 + order * 20 // windows)
        assert chisquare(table, ddof=38).pvalue > 0.001


@pytest.mark.parametrize("case", range(40))
def test_batches_depend_on_the_seed_alone_and_not_on_batch_size_shards_or_resuming(case, tmp_path):
    draw = np.random.default_rng(case).integers
    context, windows, batch, seed = map(int, draw(1, [40, 300, 50, 2**31]))
    ids = np.arange(windows * context + 1 + draw(context))  # each id tells its place

    def corpus(shards):
        stream = TokenStream(np.split(ids, np.sort(draw(0, len(ids), shards - 1))))
        return Corpus(tmp_path, tmp_path, 0, stream, stream, context, context)

    steps = -(-2 * windows // batch)
    sharded = corpus(9)
    backwards = [sharded.training_rows(seed, step, batch) for step in reversed(range(steps))]
    rows = np.concatenate(backwards[::-1])
    assert (rows == corpus(1).training_rows(seed, 0, steps * batch)).all()
    assert (np.diff(rows) == 1).all() and rows.shape[1] == context + 1
    for one_pass in rows[: 2 * windows].reshape(2, windows, -1):  # predicts each token once
        assert (np.sort(one_pass[:, 1:], axis=None) == ids[1 : windows * context + 1]).all()
