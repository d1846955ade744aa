"""The order of training windows: our own keyed permutation, so no library version can move it."""

import hashlib

import numpy as np


def window_order(seed: int, start: int, count: int, windows: int) -> np.ndarray:
    """Draws `start` to `start + count` of an endless series of shuffles of `range(windows)`."""
    passes, places = np.divmod(np.arange(start, start + count), windows)
    order = np.empty(count, np.int64)
    for number in np.unique(passes):
        key = hashlib.sha512(f"geoalloc order {seed} {number}".encode()).digest()
        within = passes == number
        order[within] = _permuted(places[within], windows, np.frombuffer(key, "<u8"))
    return order


def _permuted(places: np.ndarray, size: int, round_keys: np.ndarray) -> np.ndarray:
    """A Feistel network permutes a power of four; walking its cycles restricts it to `size`."""
    half = max(3, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    values = places.astype(np.uint64)
    outside = np.ones(len(values), bool)
    while outside.any():
        left, right = values[outside] >> half, values[outside] & mask
        for key in round_keys:
            left, right = right, left ^ (_mixed(right + key) & mask)
        values[outside] = (left << half) | right
        outside = values >= size
    return values


def _mixed(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)
