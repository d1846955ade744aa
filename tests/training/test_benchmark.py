import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from geoalloc.inputs import job_of
from geoalloc.model.loss import SummedLoss
from geoalloc.training import benchmark
from geoalloc.training.benchmark import time_training
from tests.decoders import SIZE, decoder, random_rows
from tests.running import geoalloc


@pytest.mark.slow
def test_bench_times_an_experiment_once_a_size_by_its_most_uneven_rule(toy):
    arguments = toy.arguments("experiment=paper_440m", "allocation=uniform,cosine")
    output = geoalloc("bench", *arguments, "bench.seconds=0").stdout
    assert re.findall(r"allocation=(\w+)", output) == ["cosine"]

    def figure(pattern):
        return float(re.search(pattern, output)[1].replace(",", ""))

    seconds = 2560 / figure(r"tokens a second +(\S+)")
    assert figure(r"one run +(\S+) seconds for 2,560 tokens") == pytest.approx(seconds, rel=0.06)
    assert figure(r"All 10 runs: (\S+) seconds") == pytest.approx(10 * seconds, rel=0.06)
    assert figure(r"optimizer +(\S+)% of a step \(adamw\)") > 0
    assert "microbatch 8 fits" in output
    assert not (toy.root / "runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["adamw", "muon"])
def test_bench_catches_a_wrong_fast_path(toy, monkeypatch, recipe):
    def not_causal(block, states, rotation, mask):
        return block(states, position_embeddings=rotation, is_causal=False)

    monkeypatch.setattr("geoalloc.model.loss.run_block", not_causal)
    with pytest.raises(ValueError, match=r"fast path is wrong.*train\.compile=false"):
        time_training(job_of(toy.config(f"recipe={recipe}")), [64, 64, 64], 0)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(
    ("tensors", "factor"),
    [
        ("q_proj|k_proj|layernorm", -1),
        (r"layers\.1\.self_attn\.k_proj", 0),
        (r"layers\.2\.input_layernorm", 1.25),
        (r"layers\.0\.mlp\.gate_proj", float("nan")),
    ],
)
def test_bench_catches_and_names_a_wrong_gradient(toy, monkeypatch, precision, tensors, factor):
    check, call = benchmark.check_fast_path, SummedLoss.__call__

    def faulty(self, model, rows):
        def spoil_once(weight):  # the plain path's turn comes later
            hook = weight.register_hook(lambda gradient: hook.remove() or factor * gradient)

        for name, weight in model.named_parameters():
            if re.search(tensors, name):
                spoil_once(weight)
        return call(self, model, rows)

    def check_both(module, rows):
        passed.append(check(module, rows))
        monkeypatch.setattr(SummedLoss, "__call__", faulty)
        return check(module, rows)

    passed = []
    monkeypatch.setattr(benchmark, "check_fast_path", check_both)
    with pytest.raises(ValueError, match=rf"fast path is wrong.*gradient of \S*({tensors})"):
        time_training(job_of(toy.config(f"trainer.precision={precision}")), [112, 64, 16], 0)
    assert passed


def test_the_flop_count_is_torchs_own_with_attention_halved():
    model, tokens = decoder(), random_rows(1)[:, :-1]
    model.config._attn_implementation = "eager"
    with FlopCounterMode(display=False) as counter:
        model(tokens).logits.backward(torch.ones(1, SIZE.context, SIZE.vocab))
    masked_half = 6 * SIZE.layers * SIZE.hidden * SIZE.context
    counted = counter.get_total_flops() / SIZE.context - masked_half
    # Older transformers take the rotary angles from a matrix product.
    assert counted == pytest.approx(SIZE.flops_per_token, rel=1e-4)
