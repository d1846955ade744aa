"""The definitions written out directly, with none of the package's shortcuts."""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import xlogy


def distances(first, second, space):
    """Eq. 3-6 as the paper writes them. They are good to 1e-8 at best for near points."""
    if space == "raw":
        return cdist(first, second)
    u, v = (cloud / np.linalg.norm(cloud, axis=1, keepdims=True) for cloud in (first, second))
    if space == "sphere":
        return np.arccos(np.clip(u @ v.T, -1, 1))
    return np.arccosh(1 + 2 * cdist(0.99 * u, 0.99 * v, "sqeuclidean") / (1 - 0.99**2) ** 2)


def distance_matrix(cloud, space):
    upper = np.triu(distances(cloud, cloud, space), 1)
    return upper + upper.T


def equation_9(a, b, coupling, epsilon):
    """The sum over all four indices, one row of `a` at a time."""
    distortion = sum(
        np.einsum("jkm,k,jm", (row[:, None, None] - b) ** 2, mass, coupling)
        for row, mass in zip(a, coupling, strict=True)
    )
    return distortion + epsilon * xlogy(coupling, coupling.size * coupling).sum()


def cloud_pair(seed, points=30, coordinates=5, noise=0.3):
    random = np.random.default_rng(seed)
    z = random.normal(size=(points, coordinates))
    return z, z + noise * random.normal(size=z.shape)


def rotated(cloud, random):
    return cloud @ np.linalg.qr(random.normal(size=(cloud.shape[1],) * 2))[0]
