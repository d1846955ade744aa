import pytest

from tests.running import make_config


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "size.layers=100000",
        "size.hidden=1000000",
        "size.vocab=1000000000",
        "size.width=1073741824",
        "size.context=1000000000",
        "train.tokens=1e18",
        "train.tokens=1e14 size=tiny",
        "train.steps=100000000 train.batch_size=100000",
        "train.batch_size=1000000000",
        "measure.sequences=1000000000",
        "measure.points=100000 measure.length=100000",
        "diagnose.sets=1000000000",
        "calibrate.tokens_per_neuron=1000000000",
        "trainer.devices=100000",
        pytest.param(f"seed={10**400}", id="seed"),
        "bench.seconds=1e18",
    ],
)
def test_a_slip_of_the_hand_is_refused_with_its_limit(overrides):
    with pytest.raises(ValueError, match=r"must be at most \d"):
        make_config(*overrides.split())


def test_a_model_and_run_as_large_as_llama_405b_are_within_the_limits():
    shape = "size.layers=126 size.hidden=16384 size.heads=128 size.width=53248 size.vocab=128256"
    config = make_config(*shape.split(), "size.context=131072", "train.tokens=15.6e12")
    assert config.size.parameters([53248] * 126) > 4e11
