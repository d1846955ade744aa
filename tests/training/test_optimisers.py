import copy
import math
from dataclasses import replace

import pytest
import torch

from geoalloc.model import muon
from geoalloc.training.optimisers import build_optimiser
from geoalloc.training.settings import Train
from tests.decoders import SIZE, UNEVEN, UNIFORM, decoder, relative_error

UNTIED = replace(SIZE, family="qwen3", tied=False, kv_heads=1)
MUON = Train(optimizer="muon", lr=0.02, muon_lr_scale=0.5)


def changes(model, optimisers, steps=3):
    """How far each weight moves under gradients that depend on nothing but the step."""
    before = copy.deepcopy(model.state_dict())
    for step in range(steps):
        generator = torch.Generator().manual_seed(step)
        for weight in model.parameters():
            weight.grad = torch.randn(weight.shape, generator=generator)
        for optimiser in optimisers:
            optimiser.step()
    return {name: weight.detach() - before[name] for name, weight in model.named_parameters()}


def group_of(optimiser, weight):
    (group,) = (g for g in optimiser.param_groups if any(weight is each for each in g["params"]))
    return group


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_muon_is_torchs_muon_for_the_blocks_and_torchs_adamw_for_the_rest(dtype):
    ours, theirs = decoder(size=UNTIED, std=0.5), decoder(size=UNTIED, std=0.5)
    found = changes(ours, [build_optimiser(ours, MUON, dtype)])
    matrices = [weight for weight in theirs.model.layers.parameters() if weight.ndim == 2]
    groups = [
        {"params": [theirs.model.embed_tokens.weight, theirs.lm_head.weight]},
        {"params": [w for w in theirs.parameters() if w.ndim == 1], "weight_decay": 0},
    ]
    stock = [
        torch.optim.Muon(matrices, lr=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, lr=0.02, betas=(0.9, 0.95), weight_decay=0.1, fused=True),
    ]
    for name, expected in changes(theirs, stock).items():
        if "_proj" in name:  # torch's iteration always runs in bfloat16
            assert relative_error(found[name], expected) < 0.03, name
        else:
            assert torch.equal(found[name], expected), name


def test_orthogonalising_keeps_singular_vectors_and_brings_values_near_one():
    stack = torch.randn(3, 8, 20, generator=torch.Generator().manual_seed(0))
    stack *= torch.tensor([1e-3, 1e3, 0])[:, None, None]  # each is normalised by itself
    found = muon.orthogonalise(stack)
    left, _, right = torch.linalg.svd(stack[:2], full_matrices=False)
    core = left.mT @ found[:2] @ right.mT
    values = core.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(core, values.diag_embed(), atol=1e-4, rtol=0)
    assert 0.65 < values.min() < values.max() < 1.25
    assert not found[2].any()  # the first gradient behind a projection that starts at zero


@pytest.mark.parametrize(("widths", "ffns"), [(UNIFORM, [9]), (UNEVEN, [3, 3])])
def test_matrices_of_one_shape_are_orthogonalised_together(widths, ffns, monkeypatch):
    counts, model = [], decoder(widths, size=UNTIED)
    monkeypatch.setattr(muon, "orthogonalise", lambda stack: counts.append(len(stack)) or stack)
    changes(
        model, [build_optimiser(model, replace(MUON, width_scaling="fan_in"), torch.float32)], 1
    )
    # Queries and outputs, then keys and values, whose shape the FFN of width 16 shares.
    assert counts == [6, 9 if 16 in widths else 6, *ffns]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_fan_in_makes_the_output_projections_step_inverse_to_its_width(optimizer, monkeypatch):
    def exactly(stack):
        left, _, right = torch.linalg.svd(stack, full_matrices=False)
        return left @ right

    monkeypatch.setattr(muon, "orthogonalise", exactly)
    moved = {}
    for scaling in ("none", "fan_in"):
        model = decoder([112, 48, 32])
        train = Train(optimizer=optimizer, weight_decay=0, width_scaling=scaling)
        moved[scaling] = changes(model, [build_optimiser(model, train, torch.float32)], 1)
    for name, plain in moved["none"].items():
        factor = 64 / plain.shape[1] if "down_proj" in name else 1
        assert relative_error(moved["fan_in"][name], plain * factor) < 1e-3, name


def test_fan_in_holds_rate_times_decay_and_takes_the_uniform_width_in_muons_scale():
    model = decoder(UNEVEN)
    optimiser = build_optimiser(model, replace(MUON, width_scaling="fan_in"), torch.float32)
    for block, width in zip(model.model.layers, UNEVEN, strict=True):
        group = group_of(optimiser, block.mlp.down_proj.weight)
        assert group["lr"] * group["weight_decay"] == pytest.approx(0.01 * 0.1)
        step = group["lr"] * muon.update_scale((32, width))
        assert step == pytest.approx(0.01 * math.sqrt(64 / width) * 0.2 * math.sqrt(64))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_fan_in_changes_no_bit_at_uniform_width(optimizer):
    ends = []
    for scaling in ("none", "fan_in"):
        model = decoder(UNIFORM, fan_in=scaling == "fan_in")
        train = Train(optimizer=optimizer, width_scaling=scaling)
        changes(model, [build_optimiser(model, train, torch.float32)])
        ends.append(model.state_dict())
    torch.testing.assert_close(*ends, atol=0, rtol=0)


def test_adamw_keeps_the_two_groups_of_released_checkpoints_even_without_decay():
    optimiser = build_optimiser(decoder(), Train(weight_decay=0), torch.float32)
    assert [{w.ndim for w in group["params"]} for group in optimiser.param_groups] == [{2}, {1}]
