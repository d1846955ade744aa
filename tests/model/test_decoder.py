import math

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from geoalloc.model.decoder import build_decoder, hidden_states
from geoalloc.model.loss import SummedLoss
from tests.decoders import SIZE, UNEVEN, UNIFORM, decoder, random_rows
from tests.resolved import find_widths
from tests.running import make_config


@pytest.mark.parametrize(
    ("name", "expected"), [("128m", 127_126_272), ("256m", 257_065_984), ("440m", 440_212_608)]
)
def test_paper_sizes_have_their_parameter_counts(name, expected):
    size = make_config(f"size={name}").size
    assert size.parameters([size.width] * size.layers) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny", "small", "128m", "256m", "440m"])
@pytest.mark.parametrize("rule", ["uniform", "cosine"])
def test_the_parameter_formula_counts_the_real_model(name, rule):
    config = make_config(f"size={name}", f"allocation={rule}")
    size, widths = config.size, find_widths(config).values
    with torch.device("meta"):
        model = build_decoder(size, widths)
    assert [block.mlp.up_proj.out_features for block in model.model.layers] == widths
    uniform = size.parameters([size.width] * size.layers)
    assert sum(weight.numel() for weight in model.parameters()) == uniform


def test_at_uniform_width_logits_and_loss_are_stock_llamas():
    ours, rows = decoder(UNIFORM), random_rows(4)
    stock = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=300,
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=3,
            num_attention_heads=2,
            rms_norm_eps=1e-5,
            tie_word_embeddings=True,
            attn_implementation="eager",
        )
    )
    stock.load_state_dict(ours.state_dict())
    expected = stock(rows, labels=rows)
    torch.testing.assert_close(ours.lm_head(hidden_states(ours, rows)), expected.logits)
    torch.testing.assert_close(ours(rows).logits, expected.logits)
    loss = SummedLoss()(ours, rows) / rows[:, 1:].numel()
    assert loss.item() == pytest.approx(expected.loss.item(), abs=1e-6)


def test_a_token_changes_no_earlier_state():
    model, rows = decoder(), random_rows(2)
    changed = rows.clone()
    changed[:, 10] = (changed[:, 10] + 1) % SIZE.vocab
    before, after = hidden_states(model, rows), hidden_states(model, changed)
    assert torch.equal(before[:, :10], after[:, :10])
    assert (before[:, 10:] != after[:, 10:]).any(dim=-1).all()


def test_rules_share_every_weight_that_they_both_have():
    uniform, uneven = decoder(UNIFORM).state_dict(), decoder(UNEVEN).state_dict()
    resized = 0
    for name, weight in uniform.items():
        shared = tuple(
            slice(min(pair)) for pair in zip(weight.shape, uneven[name].shape, strict=True)
        )
        assert torch.equal(weight[shared], uneven[name][shared]), name
        resized += weight.shape != uneven[name].shape
    assert resized == 6


def test_seeds_and_tensors_draw_from_different_streams():
    matrices = [
        weight.flatten()[:8].tolist()
        for seed in (0, 1)
        for weight in decoder(seed=seed).parameters()
        if weight.ndim == 2
    ]
    assert len({tuple(values) for values in matrices}) == len(matrices)


def test_initial_scales():
    for name, weight in decoder(std=0.02).named_parameters():
        if "norm" in name:
            assert (weight == 1).all()
        else:
            std = 0.02 / math.sqrt(6) if "o_proj" in name or "down_proj" in name else 0.02
            assert weight.std().item() == pytest.approx(std, rel=0.1), name


def test_initial_weights_are_pinned():
    # A new NumPy that drew other values would unpair new runs from stored ones.
    weights = decoder(std=1.0).model.embed_tokens.weight[0, :3].tolist()
    assert weights == [0.18099267780780792, 1.31166672706604, -0.6751279234886169]
