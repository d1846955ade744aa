"""Blocks that are built in other ways. The true Z comes from a copy with those weights at zero."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn

from geoalloc import machine, measure_profile
from geoalloc.errors import UserError
from geoalloc.probes.capture import capture
from geoalloc.probes.sequences import draw_samples
from geoalloc.probes.settings import Measure
from geoalloc.probes.sites import Hints, ffn_sites
from tests.plain_models import GPT, WIDTH, Attention, Block, block_of, dense
from tests.references import SMALL, TEXTS, tiny_tokenizer

IDS = np.random.default_rng(0).permutation(400)[:WIDTH]  # as many tokens as features
SAMPLE = draw_samples(GPT(), None, [IDS], Measure(sequences=1, length=len(IDS)))[0]


def norm():
    return nn.LayerNorm(WIDTH)


def captured(model, further=(), blocks=None, ffn=None, forward=None):
    sites = ffn_sites(model, Hints.checked(blocks, ffn, forward), IDS)
    return capture(model, SAMPLE, further, sites, forward)


@torch.no_grad()
def output_of(model, layer, zeroed=(), stream=lambda output: output):
    model, seen = copy.deepcopy(model).eval(), []
    block = model.transformer.h[layer]
    for name, weight in block.named_parameters():
        if name.startswith(tuple(zeroed)):
            weight.zero_()
    block.register_forward_hook(lambda _, __, output: seen.append(stream(output).clone()))
    model(torch.as_tensor(IDS)[None])
    return seen[0].reshape(len(IDS), -1)[1:].numpy()


def assert_reads(model, zeroed, stream=lambda output: output, **hints):
    layers = captured(model, **hints)
    assert len(layers) == len(model.transformer.h)
    for layer, states in enumerate(layers):
        z, h = output_of(model, layer, zeroed, stream), output_of(model, layer, (), stream)
        assert np.abs(z - h).mean() > 0.01
        np.testing.assert_allclose(states.z, z, atol=1e-5)
        np.testing.assert_allclose(states.h, h, atol=1e-5)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.pick, self.pool = nn.Linear(WIDTH, 3), nn.ModuleList(dense() for _ in range(3))

    def forward(self, x):
        flat = x.flatten(0, 1)
        chosen, result = self.pick(flat).argmax(-1), torch.zeros_like(flat)
        for index, expert in enumerate(self.pool):
            result[chosen == index] = expert(flat[chosen == index])
        return result.view_as(x)


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.norm, self.fn = norm(), inner

    def forward(self, x):
        return x + self.fn(self.norm(x))


def sequential(self, x):
    x = x + self.mix(x)
    return x + self.think(x)


def in_place(self, x):
    x += self.mix(x)
    x += self.think(x)
    return x


def post_norm(self, x):
    x = self.first(x + self.mix(x))
    return self.second(x + self.think(x))


def shared_expert(self, x):
    x = x + self.mix(x)
    return x + self.moe(x) + self.always(self.own_norm(x))


def loose(self, x):
    x = x + self.mix(x)
    return x + self.c(self.a(x).relu() * self.b(x))


def adapted(self, x):
    x = x + self.mix(x)
    x = x + self.mlp(x)
    return x + self.adapter(x)


def macaron(self, x):
    x = x + self.ffn1(x) / 2
    x = x + self.mix(x)
    return x + self.ffn2(x) / 2


def wide():
    return nn.Linear(WIDTH, 48)


def narrow():
    return nn.Linear(48, WIDTH)


PLAIN = {"mix": Attention, "think": dense}
BLOCKS = {
    "nanoGPT": (Block, ["mlp"]),
    "unknown names": (block_of(sequential, **PLAIN), ["think"]),
    "in place": (block_of(in_place, **PLAIN), ["think"]),
    "parallel and scaled": (
        block_of(lambda self, x: 0.9 * x + self.mix(x) + 0.3 * self.think(x), **PLAIN),
        ["think"],
    ),
    "post-norm": (block_of(post_norm, **PLAIN, first=norm, second=norm), ["think"]),
    "no attention": (block_of(lambda self, x: x.cumsum(1) + self.think(x), think=dense), ["think"]),
    "experts": (block_of(sequential, mix=Attention, think=Routed), ["think"]),
    "a shared expert": (
        block_of(shared_expert, mix=Attention, moe=Routed, always=dense, own_norm=norm),
        ["moe", "always"],
    ),
    "loose matrices": (
        block_of(loose, mix=Attention, a=wide, b=wide, c=narrow),
        ["c."],
    ),
    "wrapped residuals": (
        lambda: nn.Sequential(Residual(Attention()), Residual(dense())),
        ["1.fn"],
    ),
    "a wrapped block": (block_of(lambda self, x: self.inner(x), inner=Block), ["inner.mlp"]),
    "an adapter": (block_of(adapted, mix=Attention, mlp=dense, adapter=dense), ["mlp"]),
}


@pytest.mark.parametrize("kind", BLOCKS)
def test_z_is_the_output_with_the_ffn_at_zero(kind):
    block, zeroed = BLOCKS[kind]
    assert_reads(GPT(block), zeroed)


def test_an_ffn_that_starts_at_zero_is_still_found():
    model = GPT(block_of(sequential, **PLAIN))
    for block in model.transformer.h:
        for weight in (*block.mix.out.parameters(), *block.think[2].parameters()):
            weight.data.zero_()
    sites = ffn_sites(model, ids=IDS)
    assert [site.ffn for site in sites] == [(block.think,) for block in model.transformer.h]


def test_an_expert_that_the_first_text_does_not_reach_is_silenced_too():
    def forward(self, x):
        x = x + self.mix(x)
        return x + self.pool[int(x.shape[1] == len(IDS))](x)

    model = GPT(block_of(forward, mix=Attention, pool=lambda: nn.ModuleList([dense(), dense()])))
    states = capture(model, SAMPLE, sites=ffn_sites(model, ids=IDS[:20]))
    np.testing.assert_allclose(states[1].z, output_of(model, 1, ["pool"]), atol=1e-5)


def test_two_loose_ffns_side_by_side_must_be_named():
    def forward(self, x):
        x = x + self.mix(x)
        return x + self.b(self.a(x).relu()) + self.d(self.c(x).relu())

    model = GPT(block_of(forward, mix=Attention, a=wide, b=narrow, c=wide, d=narrow))
    with pytest.raises(UserError, match=r"two linear maps end an FFN \(b, d\)"):
        captured(model)
    assert_reads(model, ["b.", "d."], ffn=["b", "d"])


class SequenceFirst(GPT):
    def through_blocks(self, x):
        x, mask = x.transpose(0, 1), nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        for block in self.transformer.h:
            x = block(x, mask)
        return x.transpose(0, 1)


def test_torch_s_own_layer_is_read_with_tokens_first():
    model = SequenceFirst(lambda: nn.TransformerEncoderLayer(WIDTH, 2, 48))
    assert_reads(model, ["linear2"])
    assert captured(model, ["activations"])[0].further["activations"].shape == (31, 48)


def test_a_model_that_reads_the_tokens_as_a_batch_is_refused_until_told_how():
    class Turned(GPT):
        def forward(self, idx):
            return super().forward(idx.T)

    model = Turned()
    with pytest.raises(UserError, match=r"shape \(1, tokens\)|do not match the tokens"):
        captured(model)
    told = captured(model, forward=lambda ids: model(ids.T))
    np.testing.assert_array_equal(told[1].z, captured(GPT())[1].z)


def test_a_model_that_may_lack_its_causal_mask_needs_forward():
    model = GPT(lambda: nn.TransformerEncoderLayer(WIDTH, 2, 48, batch_first=True))
    with pytest.raises(UserError, match=r"lets a token see those after it.*forward=model"):
        captured(model)
    assert len(captured(model, forward=model)) == len(model.transformer.h)


class Paired(GPT):
    def through_blocks(self, x):
        other = None
        for block in self.transformer.h:
            x, other = block(x, other)
        return x + other


def deferred(self, x, residual):
    residual = x if residual is None else x + residual
    residual = residual + self.mix(residual)
    return self.think(residual), residual


def deferred_parallel(self, x, residual):
    residual = x if residual is None else x + residual
    return self.mix(residual) + self.think(residual), residual


@pytest.mark.parametrize("forward", [deferred, deferred_parallel])
def test_an_update_that_the_next_block_adds_is_added(forward):
    model = Paired(block_of(forward, **PLAIN))
    assert_reads(model, ["think"], stream=sum)
    first, second = captured(model, ["block_input"])
    np.testing.assert_allclose(second.further["block_input"], first.h)


def test_a_second_state_that_is_only_handed_on_is_not_added():
    def forward(self, x, first):
        return sequential(self, x), x if first is None else first

    assert_reads(Paired(block_of(forward, **PLAIN)), ["think"], stream=lambda pair: pair[0])


def test_two_ffns_in_turn_are_refused_unless_one_is_named():
    model = GPT(block_of(macaron, ffn1=dense, mix=Attention, ffn2=dense))
    with pytest.raises(UserError, match=r"Layer 1 of 2 .* two FFNs in turn \(ffn1, ffn2\)"):
        captured(model)
    assert_reads(model, ["ffn2"], ffn="ffn2")


def test_blocks_without_an_ffn_are_left_out_and_named(caplog, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 1)
    model = GPT(layers=3)
    model.transformer.h[1] = block_of(lambda self, x: x + self.mix(x), mix=Attention)()
    profile = measure_profile(model, tiny_tokenizer(), TEXTS, **SMALL, progress=False)
    assert len(profile["dimension"]) == 2 and profile["settings"]["blocks"] == [1, 3]
    assert "2 layers for 3 blocks" in caplog.text
    np.testing.assert_allclose(captured(model)[1].z, output_of(model, 2, ["mlp"]), atol=1e-5)


def test_blocks_can_be_named_or_given():
    model = GPT(layers=3)
    whole = captured(model)
    for blocks in ("transformer.h", "h", model.transformer.h, iter(model.transformer.h)):
        np.testing.assert_array_equal(captured(model, blocks=blocks)[2].z, whole[2].z)
    (last,) = captured(model, blocks=model.transformer.h[2:], ffn="mlp.2")
    np.testing.assert_array_equal(last.z, whole[2].z)


def looped():
    model = GPT()
    model.transformer.h[1] = model.transformer.h[0]
    return model


def raw_experts(self, x):
    x = x + self.mix(x)
    return x + self.shared_mlp(x) + torch.einsum("btd,edf->btf", x.relu(), self.stacked)


def stacked():
    return nn.Parameter(torch.randn(2, WIDTH, WIDTH))


def drifting(self, x, calls=itertools.count()):  # noqa: B008
    return sequential(self, x + next(calls))


REFUSED = {
    "a block runs 2 times": (looped, {}),
    "no FFN of their own": (lambda: GPT(block_of(lambda s, x: x + s.mix(x), mix=Attention)), {}),
    "no residual stream": (lambda: GPT(block_of(lambda s, x: s.think(s.mix(x)), **PLAIN)), {}),
    "Part of its FFN is no module": (
        lambda: GPT(block_of(raw_experts, mix=Attention, shared_mlp=dense, stacked=stacked)),
        {},
    ),
    "keeps a state": (lambda: GPT(block_of(drifting, **PLAIN)), {}),
    "never called": (
        lambda: GPT(block_of(lambda s, x: x + s.mix(x), mix=Attention, mlp=dense)),
        {},
    ),
    "attn mixes tokens": (GPT, {"ffn": "attn"}),
    "attn.out mixes tokens": (GPT, {"ffn": "attn.out"}),
    "mlp.0 is not the end": (GPT, {"ffn": "mlp.0"}),
    r"ffn='mpl' names no module .*'mlp'": (GPT, {"ffn": "mpl"}),
    r"blocks='layers' names 0 .*'transformer.h'": (GPT, {"blocks": "layers"}),
    "or modules of GPT": (GPT, {"blocks": [Block()]}),
    "ffn= takes the name": (GPT, {"ffn": Block()}),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_has_no_z_is_refused_with_the_reason(reason):
    build, hints = REFUSED[reason]
    with pytest.raises(UserError, match=reason):
        captured(build(), **hints)


def test_each_capture_checks_that_the_block_repeats_itself():
    model, calls = GPT(), itertools.count()
    sites = ffn_sites(model, ids=IDS)
    model.transformer.h[1].attn.register_forward_hook(lambda _, __, output: output * next(calls))
    with pytest.raises(UserError, match=r"Layer 2 of 2 .* gave its FFN different states"):
        capture(model, SAMPLE, sites=sites)


def test_experts_have_no_activations_to_give():
    with pytest.raises(UserError, match=r"Layer 1 of 2 has no activations .* experts"):
        captured(GPT(BLOCKS["experts"][0]), ["activations"])


def test_a_token_or_position_past_an_embedding_is_refused_before_it_is_read():
    model = GPT()
    with pytest.raises(UserError, match="400 rows was asked for row 431"):
        ffn_sites(model, ids=np.arange(400, 432))
    with pytest.raises(UserError, match="64 rows was asked for row 99"):
        ffn_sites(model, ids=np.arange(100))


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["nanoGPT", "a shared expert", "wrapped residuals"])
def test_a_gpu_gives_the_same_states(kind):
    on_cpu, on_gpu = (captured(GPT(BLOCKS[kind][0]).to(device)) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(on_gpu[1].z, on_cpu[1].z, atol=1e-3)
