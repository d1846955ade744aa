import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from geoalloc.allocation.measurements import Curves
from geoalloc.errors import UserError
from geoalloc.probes.narrowing import (
    Moments,
    Narrowing,
    Refit,
    WidthCurves,
    schedule_losses,
    split_documents,
)
from geoalloc.probes.sites import ffn_sites
from geoalloc.reference.calibration import fit_layers
from geoalloc.reference.settings import Calibrate
from tests.references import FAMILIES, TEXTS, tiny_model, tiny_tokenizer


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


SETTINGS = Calibrate(sequences=4, length=32, check_sequences=4)
TOKENIZER = tiny_tokenizer()
SHORT = [text[:60] for text in TEXTS] + [text[100:160] for text in TEXTS]  # so sequences hold </s>


def fitted(model, settings):
    curves = WidthCurves(model, TOKENIZER, TEXTS, settings)
    rows = [curves.measure(layer) for layer in range(len(curves.widths))]
    return rows, fit_layers(Curves(curves.ran, [], rows))


def by_surgery(model, ids, projections, layer):
    """The losses, and `layer`'s input and output, of a copy with other projections as weights."""
    model, seen = copy.deepcopy(model), []
    ids = torch.as_tensor(ids)
    sinks = ids[:, :-1] <= 1
    sinks[:, 0] = True
    sites = ffn_sites(model)
    for index, narrowed in projections.items():
        site = sites[index]
        whole = copy.deepcopy(site.projection)
        site.weight.detach().zero_()[:, narrowed.kept] = narrowed.weight.T
        site.projection.bias = torch.nn.Parameter(narrowed.intercept)
        site.projection.register_forward_hook(
            lambda _, args, out, whole=whole: torch.where(sinks[..., None], whole(*args), out)
        )
    sites[layer].block.register_forward_hook(lambda _, x, y: seen.extend([x[0], y]))
    with torch.no_grad():
        logits = model(ids[:, :-1]).logits
    losses = torch.nn.functional.cross_entropy(logits.mT, ids[:, 1:], reduction="none").mean(dim=1)
    return losses, *seen, ~sinks / (~sinks).sum(dim=1, keepdim=True)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_errors_are_those_of_the_residual_stream_and_weights_stay(family):
    model = tiny_model(family)
    before = copy.deepcopy(model.state_dict())
    row = WidthCurves(model, TOKENIZER, SHORT, SETTINGS).measure(1)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())

    narrowing = Narrowing(model, TOKENIZER, SHORT, SETTINGS, widest=24, for_check=False)
    assert (narrowing.scored == 1).any()
    intact, entering, h, mean = by_surgery(model, narrowing.scored, {}, 1)
    narrowed = {1: narrowing.refit(1, 24).narrowed(6)}
    loss, _, narrow_h, _ = by_surgery(model, narrowing.scored, narrowed, 1)
    assert row.kept == [2, 3, 6, 12, 24]
    error = ((narrow_h - h).square().sum(dim=-1) * mean).sum(dim=1)
    np.testing.assert_allclose(row.errors[2], error, rtol=1e-4)
    np.testing.assert_allclose(row.rises[0], loss - intact, atol=1e-5)
    cosine = (torch.cosine_similarity(entering, h, dim=-1) * mean).sum(dim=1)
    np.testing.assert_allclose(row.cosine, cosine, atol=1e-5)


class Scrambled(torch.nn.Module):
    """Stands in for an activation function: it makes neurons uncorrelated, of unit variance."""

    def forward(self, x):
        return 2**0.5 * torch.sin(300 * x)


def test_a_planted_decay_is_recovered():
    planted = [(3.0, 1.0), (0.2, 1.6)]
    model = tiny_model("gpt2", layers=2, n_inner=128)
    for site, (c, a) in zip(ffn_sites(model), planted, strict=True):
        site.block.mlp.act = Scrambled()
        # Dropping all but the first w neurons costs c (w/128)^-a, for w from 1 to 64.
        tail = c * (torch.arange(1, 65) / 128) ** -a
        power = torch.cat([tail[:1], -tail.diff(), tail[-1].expand(64) / 64])
        shuffle = torch.randperm(128, generator=torch.Generator().manual_seed(0))
        site.weight.detach().mul_(power[shuffle].sqrt() / site.weight.detach().norm(dim=0))
    _, fit = fitted(model, replace(SETTINGS, sequences=8, length=128, tokens_per_neuron=100))
    assert fit["C"] == pytest.approx([c for c, _ in planted], rel=0.04)
    assert fit["a"] == pytest.approx([a for _, a in planted], abs=0.02)
    assert min(fit["r2"]) > 0.999


def test_a_planted_count_of_useful_neurons_is_where_the_error_ends():
    model = tiny_model()
    for site, useful in zip(ffn_sites(model), (6, 12, 2), strict=True):
        site.weight.detach()[:, :-useful] = 0
    rows, fit = fitted(model, SETTINGS)
    errs = [np.mean(row.errors, axis=1) > 1e-10 * np.mean(row.error_at_zero) for row in rows]
    assert np.array(errs).tolist() == [[1, 1, 0, 0, 0], [1, 1, 1, 0, 0], [0] * 5]
    assert np.abs(rows[0].rises).max() < 1e-5
    assert [a is None for a in fit["a"]] == [a is None for a in fit["lambda"]] == [1, 0, 1]


def test_a_schedule_narrows_all_layers_at_once_and_leaves_full_ones_alone():
    model, schedules = tiny_model("gemma2"), [[10, 10, 10], [48, 5, 20], [48, 48, 48], [7, 48, 48]]
    check = schedule_losses(model, TOKENIZER, TEXTS, SETTINGS, schedules)
    narrowing = Narrowing(model, TOKENIZER, TEXTS, SETTINGS, widest=20, for_check=True)
    refits = [narrowing.refit(layer, 20) for layer in range(3)]
    for schedule, losses in zip(schedules, check.losses, strict=True):
        narrowed = {i: refits[i].narrowed(w) for i, w in enumerate(schedule) if w < 48}
        expected = by_surgery(model, narrowing.scored, narrowed, 0)[0]
        np.testing.assert_allclose(losses, expected, atol=1e-4)
    assert check.losses[2] == check.baseline != check.losses[3]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma2", "olmo2", "gpt2"])
def test_bfloat16_weights_are_read_in_float32(family):
    narrow, wide = tiny_model(family), tiny_model(family)
    for low, high in zip(narrow.parameters(), wide.parameters(), strict=True):
        low.data = low.data.bfloat16()
        high.data = low.data.float()
    rows = [WidthCurves(model, TOKENIZER, TEXTS, SETTINGS).measure(1) for model in (narrow, wide)]
    np.testing.assert_allclose(rows[0].errors, rows[1].errors, rtol=2e-3)
    np.testing.assert_allclose(rows[0].rises, rows[1].rises, atol=1e-3)


def test_no_scored_text_reaches_the_fit():
    fit, scored = split_documents(TEXTS + TEXTS, seed=0, for_check=False)
    assert (len(fit), len(scored)) == (30, 10) and sorted(fit + scored) == sorted(TEXTS)
    check_fit, checked = split_documents(TEXTS, seed=0, for_check=True)
    assert len(checked) == 10 and not set(checked) & {*scored, *check_fit}
    model = tiny_model()
    first, second = (
        Narrowing(model, TOKENIZER, texts, SETTINGS, widest=24, for_check=False)
        for texts in (TEXTS, [text.upper() if text in scored else text for text in TEXTS])
    )
    assert not np.array_equal(first.scored, second.scored)
    assert torch.equal(*(each.refit(0, 24).narrowed(24).weight for each in (first, second)))


def test_only_ordinary_tokens_count_and_too_few_are_refused():
    model = tiny_model()
    assert 480 <= WidthCurves(model, TOKENIZER, SHORT, SETTINGS).ran.fit_tokens < 480 + 30
    with pytest.raises(UserError, match="Too few tokens: refitting 24 neurons takes 4,800"):
        WidthCurves(model, TOKENIZER, SHORT, replace(SETTINGS, tokens_per_neuron=200))
    with pytest.raises(UserError, match="only one is held out"):
        WidthCurves(model, TOKENIZER, [TEXTS[0]] * 5, SETTINGS)


@pytest.mark.cuda
def test_a_gpu_gives_the_same_curves():
    rows = [fitted(tiny_model("gemma2").to(device), SETTINGS)[0] for device in ("cpu", "cuda")]
    for cpu, gpu in zip(*rows, strict=True):
        np.testing.assert_allclose(cpu.errors, gpu.errors, rtol=1e-3)
        np.testing.assert_allclose(cpu.rises, gpu.rises, atol=1e-4)
