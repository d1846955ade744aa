import copy

import numpy as np
import pytest
import torch

from geoalloc.errors import UserError
from geoalloc.probes import sensitivity
from geoalloc.probes.sensitivity import RankRemoval, Replay, layer_sets
from geoalloc.probes.sites import ffn_sites
from tests.decoders import decoder
from tests.references import FAMILIES, tiny_model

IDS = np.random.default_rng(0).integers(2, 300, (3, 20))

# Caps and windows that bite, so that leaving one out would show.
OPTIONS = {
    "gemma2": {"final_logit_softcapping": 1.0, "sliding_window": 4},
    "gemma3": {"sliding_window": 4},
    "mistral": {"sliding_window": 4},
}


@pytest.fixture(autouse=True)
def uneven_batches(monkeypatch):
    monkeypatch.setattr(sensitivity, "BATCH_TOKENS", 40)


def build(family):
    """Our own decoder's last FFN is narrower than the model."""
    return decoder().eval() if family == "own" else tiny_model(family, **OPTIONS.get(family, {}))


@torch.no_grad()
def plain_losses(model, layers=(), fraction=0):
    """Overwrite a copy's weights with their truncated SVD, and take transformers' own loss."""
    model = copy.deepcopy(model)
    for layer in layers:
        weight = ffn_sites(model)[layer].weight
        u, s, vh = torch.linalg.svd(weight.double(), full_matrices=False)
        s[len(s) - round(fraction * len(s)) :] = 0
        weight.copy_(u * s @ vh)
    return np.array([model(ids[None], labels=ids[None]).loss for ids in torch.as_tensor(IDS)])


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "own"])
def test_rises_equal_a_plain_truncation_of_the_weights(family):
    model = build(family)
    removal, baseline = RankRemoval(model, IDS), plain_losses(model)
    np.testing.assert_allclose(removal.baseline, baseline, atol=3e-6)
    for layers, fraction in [([1], 0.25), ([2], 0.5), ([0, 2], 0.25), ([1, 2], 0.75)]:
        expected = plain_losses(model, layers, fraction) - baseline
        assert np.abs(expected).max() > 1e-4
        np.testing.assert_allclose(removal.rises(layers, fraction), expected, atol=5e-6)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "own"])
def test_replay_is_the_plain_pass_without_the_earlier_blocks(family):
    model = build(family)
    replayed, ran = Replay(model, IDS), set()
    plain = replayed.losses()
    for layer, site in enumerate(ffn_sites(model)):
        site.projection.register_forward_hook(lambda *_, layer=layer: ran.add(layer))
    for layer in (1, 2, 1, 0):
        replayed.skip_to(layer)
        ran.clear()
        np.testing.assert_array_equal(replayed.losses(), plain)
        assert ran == set(range(layer, 3))


def test_a_skipped_block_gets_back_the_forward_that_it_had():
    model = tiny_model()
    wrapped, plain, _ = (site.block for site in ffn_sites(model))
    wrapped.forward = own = wrapped.forward
    replayed = Replay(model, IDS)
    replayed.skip_to(2)
    replayed.losses()
    assert wrapped.forward is own and "forward" not in vars(plain)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_ffn_of_known_rank_loses_nothing_until_that_rank(family):
    model = tiny_model(family)
    weight = ffn_sites(model)[1].weight.detach()
    weight.copy_(weight[:, :24] @ weight[:24])
    removal = RankRemoval(model, IDS)
    assert np.abs(removal.rises([1], 8 / 32)).max() < 2e-6
    assert np.abs(removal.rises([1], 9 / 32)).max() > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("family", [*FAMILIES, "own"])
def test_bfloat16_weights_are_computed_in_float32(family, device):
    narrow = build(family).to(device, torch.bfloat16)
    found, expected = (RankRemoval(model, IDS) for model in (narrow, copy.deepcopy(narrow).float()))
    np.testing.assert_allclose(found.baseline, expected.baseline, rtol=0, atol=1e-6)
    np.testing.assert_allclose(found.rises([1], 0.1), expected.rises([1], 0.1), atol=1e-6)
    assert {weight.dtype for weight in narrow.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_interrupted_pass_leaves_the_model_as_it_was(error):
    model = tiny_model("gpt2")
    ids = torch.as_tensor(IDS)
    weights, logits = copy.deepcopy(model.state_dict()), model(ids).logits
    removal = RankRemoval(model.train(), IDS)
    rises = removal.rises([1, 2], 0.5)

    def interrupt(*_):
        raise error

    with model.lm_head.register_forward_hook(interrupt), pytest.raises(error):
        removal.rises([1, 2], 0.5)
    assert model.training
    assert all(torch.equal(weights[name], now) for name, now in model.state_dict().items())
    assert torch.equal(model.eval()(ids).logits, logits)
    np.testing.assert_array_equal(removal.rises([1, 2], 0.5), rises)


def test_blocks_that_share_state_are_run_whole():
    model, shared = tiny_model(), []
    first, _, last = ffn_sites(model)
    first.ffn[0].register_forward_hook(lambda _, __, output: shared.append(output))
    last.ffn[0].register_forward_hook(lambda _, __, output: output + (shared or [0]).pop())
    model.register_forward_pre_hook(lambda *_: shared.clear())
    removal = RankRemoval(model, IDS)
    expected = plain_losses(model, [2], 0.5) - plain_losses(model)
    np.testing.assert_allclose(removal.rises([2], 0.5), expected, atol=5e-6)


def test_a_loss_that_is_no_number_is_refused():
    model = tiny_model()
    ffn_sites(model)[0].weight.detach().fill_(torch.nan)
    with pytest.raises(UserError, match="NaN"):
        RankRemoval(model, IDS)


def test_sets_are_seeded_distinct_and_no_more_than_exist():
    sets = layer_sets(12, 24, 4, seed=0)
    assert sets == layer_sets(12, 24, 4, seed=0) != layer_sets(12, 24, 4, seed=1)
    assert len({frozenset(members) for members in sets}) == 24
    assert {len(set(members)) for members in sets} == {2, 3, 4}
    assert layer_sets(3, 24, 4, seed=0) == [[0, 1], [0, 1, 2], [0, 2], [1, 2]]
    assert layer_sets(1, 24, 4, seed=0) == []
