import pickle
from dataclasses import replace

import pytest
import torch
import transformers

from geoalloc.errors import UserError
from geoalloc.model.loss import SummedLoss
from geoalloc.model.size import FAMILIES
from geoalloc.settings import hashed_settings
from tests.decoders import (
    SIZE,
    UNEVEN,
    UNIFORM,
    decoder,
    flat_gradient,
    random_rows,
    relative_error,
)
from tests.running import make_config

# Six layers, since Gemma's sixth is its first global one.
DEEP = replace(SIZE, layers=6)
GEMMA = {"query_pre_attn_scalar": 16}  # the rotary bases and the window are the class's own
# One key-value head for both query heads, and an output layer of its own.
GROUPED = {"kv_heads": 1, "tied": False}, {"num_key_value_heads": 1, "tie_word_embeddings": False}
# Our settings, and those that give the same model in transformers. A new family joins by itself.
CASES = {
    **dict.fromkeys(FAMILIES, ({}, {})),
    "llama grouped": GROUPED,
    "qwen3 grouped": GROUPED,
    "olmo2 grouped": GROUPED,
    "mistral grouped": (GROUPED[0] | {"window": 7}, GROUPED[1] | {"sliding_window": 7}),
    "gemma3 grouped": (GROUPED[0], GROUPED[1] | GEMMA),
    "gelu": ({}, {"hidden_act": "gelu"}),
    "mistral window": ({"window": 7}, {"sliding_window": 7}),
    "mistral window one short": ({"window": 23}, {"sliding_window": 23}),
    "gemma3": ({}, GEMMA),
    "gemma3 window and cap": (
        {"window": 7, "logit_cap": 1.5},
        {**GEMMA, "sliding_window": 7, "final_logit_softcapping": 1.5},
    ),
}


def size_of(case):
    return replace(DEEP, family=case.split()[0], **CASES[case][0])


def stock_model(case):
    _, settings = CASES[case]
    config = transformers.AutoConfig.for_model(
        FAMILIES[case.split()[0]].model_type,
        vocab_size=300,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=6,
        num_attention_heads=2,
        head_dim=16,
        rms_norm_eps=1e-5,
        pad_token_id=None,
        eos_token_id=None,
        **{"num_key_value_heads": 2, "tie_word_embeddings": True, **settings},
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_at_uniform_width_norms_loss_and_gradients_are_the_stock_classs(case):
    ours, stock = decoder([64] * 6, size=size_of(case)), stock_model(case)
    for name, weight in stock.named_parameters():
        assert weight.ndim > 1 or torch.equal(weight, ours.get_parameter(name)), name
    stock.load_state_dict(ours.state_dict())
    rows = random_rows(24)  # more than one chunk
    rows[0, :2] = torch.tensor([0, 1])  # the padding ids of Gemma's and OLMo's default configs
    expected = stock(rows, labels=rows).loss
    expected_gradient = flat_gradient(expected, stock)
    for bfloat16, limit, gradient_limit in ((False, 2e-6, 2e-5), (True, 1e-2, 8e-2)):
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            loss = SummedLoss()(ours, rows) / rows[:, 1:].numel()
        assert loss.item() == pytest.approx(expected.item(), abs=limit)
        assert relative_error(flat_gradient(loss, ours), expected_gradient) < gradient_limit


@pytest.mark.parametrize("shape", [{}, GROUPED[0]])
@pytest.mark.parametrize("family", FAMILIES)
def test_rules_have_equal_parameter_counts_and_share_their_weights(family, shape):
    size = replace(SIZE, family=family, **shape)
    uniform, uneven = decoder(UNIFORM, size=size), decoder(UNEVEN, size=size)
    assert [block.mlp.up_proj.out_features for block in uneven.model.layers] == UNEVEN
    assert uniform.num_parameters() == uneven.num_parameters() == size.parameters(UNEVEN)
    for weight, other in zip(uniform.parameters(), uneven.parameters(), strict=True):
        shared = tuple(slice(min(pair)) for pair in zip(weight.shape, other.shape, strict=True))
        assert torch.equal(weight[shared], other[shared])
    assert type(pickle.loads(pickle.dumps(uneven))) is type(uneven)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "masked"),
    [
        ("mistral", [False]),
        ("mistral window", [True]),
        ("qwen3", [False]),
        ("qwen3 grouped", [False]),
        ("gelu", [False]),
        ("olmo2", [False]),
        ("gemma3", [False]),
        ("gemma3 window and cap", [True, False]),
    ],
)
def test_all_widths_share_a_graph_with_a_mask_only_where_a_window_needs_one(case, masked):
    graphs = []
    model, rows = decoder([32, 16, 48, 64, 80, 96], size=size_of(case)), random_rows(2)
    try:
        compiled = SummedLoss(compile=True, backend=lambda graph, _: graphs.append(graph) or graph)
        loss = compiled(model, rows) / rows[:, 1:].numel()
    finally:
        torch.compiler.reset()
    plain = model(rows, labels=rows).loss
    assert loss.item() == pytest.approx(plain.item(), abs=2e-6)
    assert relative_error(flat_gradient(loss, model), flat_gradient(plain, model)) < 2e-5
    assert len(graphs) == len(masked) + 1  # each kind of block, and the softmax
    attention = [
        (node.kwargs["attn_mask"] is not None, node.kwargs["is_causal"])
        for graph in graphs
        for node in graph.graph.nodes
        if "scaled_dot_product_attention" in str(node.target)
    ]
    assert attention == [(mask, not mask) for mask in masked]


@pytest.mark.parametrize("case", ["qwen3", "qwen3 grouped", "gelu"])
def test_the_flop_count_is_six_for_each_weight_of_a_product_plus_attention(case):
    size = size_of(case)
    layers = [each for each in stock_model(case).modules() if isinstance(each, torch.nn.Linear)]
    attention = size.layers * size.context * size.hidden
    assert size.flops_per_token == 6 * (sum(each.weight.numel() for each in layers) + attention)


@pytest.mark.slow
def test_as_many_key_value_heads_as_heads_is_the_default_protocol():
    default = hashed_settings(make_config().size)
    assert hashed_settings(make_config("size.kv_heads=12", "size.tied=true").size) == default
    grouped = make_config("size.kv_heads=4", "size.tied=false").size
    assert hashed_settings(grouped) == {**default, "kv_heads": 4, "tied": False}
    assert not default.keys() & {"kv_heads", "tied"}


def test_only_a_family_other_than_llama_enters_the_protocol():
    llama = hashed_settings(make_config().size)
    assert not llama.keys() & {"family", "window", "logit_cap", "like"}
    gemma = make_config("size.family=gemma3", "size.window=64", "size.logit_cap=30").size
    assert hashed_settings(gemma) == {**llama, "family": "gemma3", "window": 64, "logit_cap": 30}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"heads": 4, "kv_heads": 3}, "size.kv_heads=3 must divide size.heads=4"),
        ({"kv_heads": 0}, "size.kv_heads must be at least 1"),
        ({"family": "qwen3", "window": 8}, "qwen3 has no sliding window"),
        ({"family": "mistral", "logit_cap": 30}, "mistral cannot cap"),
        ({"family": "mistral", "window": 0}, "size.window must be at least 2"),
        ({"family": "gemma3", "logit_cap": 0}, "size.logit_cap must be above 0"),
    ],
)
def test_a_setting_that_the_family_would_ignore_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        replace(SIZE, **settings)


def test_an_unsupported_family_is_refused_with_the_choices():
    with pytest.raises(UserError, match=f"{', '.join(FAMILIES)}, not 'gpt2'"):
        make_config("size.family=gpt2")
