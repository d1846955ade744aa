import pytest
from torch.nn.functional import cross_entropy

from geoalloc.inputs import job_of
from geoalloc.model.loss import SummedLoss
from geoalloc.training.fit import initial_model
from tests.decoders import random_rows
from tests.running import make_config
from tools.benchmarks.contenders import stock
from tools.benchmarks.training import PEERS, on_equal_terms


@pytest.mark.parametrize(
    "overrides", [["recipe=muon", "size.kv_heads=1"], ["size.family=mistral", "size.window=8"]]
)
def test_the_stock_contender_computes_the_runs_own_loss(overrides):
    job = job_of(
        make_config("size=tiny", "train.zero_init=false", "train.init_std=0.2", *overrides)
    )
    rows = random_rows(2, job.size)
    _, logits = stock(job)
    theirs = cross_entropy(logits(rows[:, :-1]).transpose(1, 2), rows[:, 1:], reduction="sum")
    ours = SummedLoss()(initial_model(job, [192] * 4), rows)
    assert theirs.item() == pytest.approx(ours.item(), rel=1e-5)


def test_the_benchmark_leaves_out_a_peer_that_would_train_another_model():
    peers, settings = on_equal_terms(PEERS, ["size=440m", "recipe=muon"])
    assert peers == ["stock eager", "stock compiled"]
    assert make_config(*settings).train.microbatch == 8
    assert on_equal_terms(PEERS, ["size=tiny"])[0] == PEERS
