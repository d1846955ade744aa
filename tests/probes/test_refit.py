import numpy as np
import pytest
import torch

from geoalloc.probes.narrowing import Moments, Refit


def refit_of(activations, weight, bias=None):
    moments = Moments(activations.shape[1], activations.device)
    for batch in activations.split(97):
        moments.add(batch)
    return Refit(moments, weight, bias, activations.shape[1])


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("offset", [0, 100])
def test_every_width_is_least_squares_with_an_intercept_on_the_strongest_neurons(offset):
    mixing = torch.eye(21) + 0.2 * normal(21, 21, seed=1)
    neurons = (normal(900, 21) @ mixing).relu() * normal(21, seed=2).exp() + offset
    weight, bias = normal(5, 21, seed=3) * normal(21, seed=4).exp(), normal(5, seed=5)
    refit = refit_of(neurons, weight, bias)
    x, w = neurons.double().numpy(), weight.double().numpy()
    y = x @ w.T + bias.numpy()
    strongest = np.argsort(-x.std(axis=0) * np.linalg.norm(w, axis=0))
    for width in (0, 1, 7, 20):
        design = np.column_stack([x[:, strongest[:width]], np.ones(len(x))])
        expected = design @ np.linalg.lstsq(design, y)[0]
        narrowed = refit.narrowed(width)
        assert narrowed.kept.tolist() == strongest[:width].tolist()
        np.testing.assert_allclose(narrowed(neurons), expected, atol=1e-3 * y.std(axis=0).max())


def test_dead_constant_and_duplicate_neurons_cost_nothing():
    useful = normal(1000, 3)
    constants = normal(12, seed=1).expand(1000, -1)
    neurons = torch.cat([useful, 0.01 * useful, torch.zeros(1000, 4), constants], dim=1)
    weight = normal(6, 22, seed=2)
    refit = refit_of(neurons, weight)
    for width in (3, 5, 21):
        torch.testing.assert_close(
            refit.narrowed(width)(neurons), neurons @ weight.T, atol=1e-4, rtol=0
        )
