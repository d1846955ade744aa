"""The statistics of two rival rules. Each array has one row for each token of a cloud."""

from collections.abc import Callable

import numpy as np

from geoalloc.geometry.names import BLOCK_INFLUENCE, EFFECTIVE_RANK


def block_influence(z: np.ndarray, h: np.ndarray, block_input: np.ndarray) -> float:
    """One minus the mean cosine between the block's input and its output, `h`."""
    before, after = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (block_input, h))
    # Half the squared chord is 1 - cos, and stays exact for a block that changes little.
    return float(np.square(after - before).sum(axis=1).mean() / 2)


def effective_rank(z: np.ndarray, h: np.ndarray, activations: np.ndarray) -> float:
    """exp(-Σ p log p), where p holds the eigenvalues of the covariance, scaled to sum to 1."""
    variances = np.linalg.svd(activations - activations.mean(axis=0), compute_uv=False) ** 2
    if not variances.any():
        return 0.0
    shares = variances[variances > 0] / variances.sum()
    return float(np.exp(-shares @ np.log(shares)))


RIVAL_BY_NAME: dict[str, Callable[..., float]] = {
    BLOCK_INFLUENCE: block_influence,
    EFFECTIVE_RANK: effective_rank,
}
