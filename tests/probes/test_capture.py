import copy
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch

from geoalloc.errors import UserError
from geoalloc.probes import layouts
from geoalloc.probes.capture import capture
from geoalloc.probes.sequences import draw_samples
from geoalloc.probes.settings import Measure
from geoalloc.probes.sites import ffn_sites
from tests.references import FAMILIES, SMALL, TEXTS, tiny_model, tiny_tokenizer
from tools.census.building import build

every_family = pytest.mark.parametrize("family", FAMILIES)


def sample_for(model):
    return draw_samples(model, tiny_tokenizer(), TEXTS, Measure(**SMALL))[0]


@torch.no_grad()
def block_output(model, ids, layer, *, silence_ffn=False):
    """From transformers' own hidden states. With its FFN silenced, a block's output is Z."""
    base = copy.deepcopy(model).base_model
    for final_norm in ("norm", "ln_f", "final_layer_norm", "final_layernorm"):
        if hasattr(base, final_norm):
            setattr(base, final_norm, torch.nn.Identity())
    if silence_ffn:
        for name, parameter in base.named_parameters():
            if f".{layer}.mlp." in name:
                parameter.zero_()
    output = base(torch.as_tensor(ids)[None], output_hidden_states=True)
    return output.hidden_states[layer + 1][0].numpy()


@pytest.mark.parametrize("family", [*FAMILIES, "smollm3"])  # the last has no row of its own
def test_z_and_h_equal_an_independent_computation(family):
    model = tiny_model(family)
    sample = sample_for(model)
    layers = capture(model, sample)
    assert len(layers) == 3
    for layer, states in enumerate(layers):
        z = block_output(model, sample.ids, layer, silence_ffn=True)[sample.positions]
        h = block_output(model, sample.ids, layer)[sample.positions]
        assert np.abs(z - h).mean() > 0.05
        np.testing.assert_allclose(states.all_z, z, atol=1e-5)
        np.testing.assert_allclose(states.z, z[sample.cloud], atol=1e-5)
        np.testing.assert_allclose(states.h, h[sample.cloud], atol=1e-5)


@every_family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_passes_the_check(family, dtype):
    model = tiny_model(family)
    sample = sample_for(model)
    exact = capture(model, sample)[0].h
    rounded = capture(model.to(dtype), sample)[0].h
    assert 0 < np.linalg.norm(rounded - exact) < 0.05 * np.linalg.norm(exact)


@every_family
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fast_path_checks_each_capture(family, dtype):
    model = tiny_model(family).to(dtype)
    found = ffn_sites(model)
    found[1].block.register_forward_hook(lambda module, args, output: output + 0.05)
    with pytest.raises(UserError, match=r"Layer 2 of 3 cannot be read: Z .* plus the update"):
        capture(model, sample_for(model), sites=found)


@pytest.mark.slow
@every_family
def test_the_definition_gives_what_the_fast_path_does(family, monkeypatch):
    model = tiny_model(family)
    further = ["block_input", "activations"]
    fast = capture(model, sample_for(model), further)
    assert ffn_sites(model)[0].layout
    monkeypatch.setattr(layouts, "LAYOUTS", ())
    for slow, expected in zip(capture(model, sample_for(model), further), fast, strict=True):
        np.testing.assert_allclose(slow.all_z, expected.all_z, atol=1e-6)
        np.testing.assert_equal([slow.h, slow.further], [expected.h, expected.further])


@pytest.mark.parametrize("family", ["gemma2", "gemma3", "olmo2", "gpt_neox"])
def test_the_norm_that_shares_llamas_name_is_not_taken_for_z(family, monkeypatch):
    model = tiny_model(family).to(torch.bfloat16)
    wrong = replace(ffn_sites(model)[0].layout, z="post_attention_layernorm", attention=None)
    monkeypatch.setattr(layouts, "LAYOUTS", (wrong,))
    assert ffn_sites(model)[0].layout is None


@pytest.mark.slow
@pytest.mark.parametrize("family", ["granite", "opt", "falcon", "mixtral"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_definition_holds_in_half_precision(family, dtype):
    model = build(family, **{"granite": {"residual_multiplier": 0.5}}.get(family, {}))
    sample = sample_for(model)
    exact = capture(model, sample)[0].z
    rounded = capture(model.to(dtype), sample)[0].z
    assert ffn_sites(model)[0].layout is None
    assert 0 < np.linalg.norm(rounded - exact) < 0.05 * np.linalg.norm(exact)


class Packed(torch.nn.Module):
    """Stands in for a quantiser's linear map, which keeps integers in a buffer."""

    def __init__(self, linear):
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.register_buffer("qweight", (100 * linear.weight.detach()).round().to(torch.int8))

    def forward(self, x):
        return x @ self.qweight.T.float() / 100


def packed(model):
    for owner in [*model.base_model.modules()]:
        for name, child in owner.named_children():
            if isinstance(child, torch.nn.Linear):
                setattr(owner, name, Packed(child))
    return model


def test_packed_weights_are_read_by_the_fast_path_and_refused_by_the_other():
    model = tiny_model()
    exact, rounded = (capture(m, sample_for(model))[0].h for m in (model, packed(tiny_model())))
    assert 0 < np.linalg.norm(rounded - exact) < 0.1 * np.linalg.norm(exact)
    with pytest.raises(UserError, match="packed, quantised weights"):
        ffn_sites(packed(tiny_model("opt", ffn_dim=48, word_embed_proj_dim=32)))


def test_a_model_with_an_unmerged_adapter_is_read_as_the_merged_one():
    options = {"r": 2, "target_modules": ["q_proj", "fc2"], "init_lora_weights": False}
    model = peft.get_peft_model(build("opt"), peft.LoraConfig(**options))
    sample = sample_for(model)
    found = capture(model, sample, ["activations"])
    for states, merged in zip(found, capture(model.merge_and_unload(), sample), strict=True):
        np.testing.assert_allclose(states.z, merged.z, atol=1e-4)
        assert states.further["activations"].shape == (24, 48)


def test_nan_states_name_their_layer():
    model = tiny_model()
    ffn_sites(model)[1].weight.data[0, 0] = torch.nan
    with pytest.raises(UserError, match="Layer 2 of 3 has NaN"):
        capture(model, sample_for(model))


@every_family
def test_the_projection_is_a_writable_hidden_by_width_matrix(family):
    model = tiny_model(family)
    site = ffn_sites(model)[0]
    assert site.weight.shape == (32, 48)
    with torch.no_grad():
        site.weight.zero_()
    states = capture(model, sample_for(model))[0]
    assert (states.h - states.z).std(axis=0).max() < 1e-5  # only a bias is left


@every_family
def test_the_further_states_are_the_block_s_input_and_what_the_projection_reads(family):
    model = tiny_model(family)
    sample = sample_for(model)
    first, second, _ = capture(model, sample, ["block_input", "activations"])
    np.testing.assert_array_equal(second.further["block_input"], first.h)
    site, activations = ffn_sites(model)[1], torch.as_tensor(second.further["activations"])
    update = site.projection(activations)
    if "norm" in site.layout.update:
        update = site.ffn[0](update)
    np.testing.assert_allclose(update.detach(), second.h - second.z, atol=1e-4)
    assert not capture(model, sample)[0].further
