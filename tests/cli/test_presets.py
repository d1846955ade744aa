import json

import pytest

from tests.allocation.profiles import noisy_profile, stored
from tests.running import geoalloc


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        "allocation=topo_hyper,custom allocation.statistic=bi",
        "allocation=custom,topo_hyper allocation.statistic=shift",
        "allocation=topo_hyper,proportional allocation.statistic=shift",
        "allocation=topo_hyper,cosine allocation.label=mine",
        "allocation=topo_raw,topo_hyper allocation.space=sphere seed=0,1",
        "experiment=paper_screen allocation.statistic=shift dry_run=true",
    ],
)
def test_a_key_that_would_replace_a_rule_stops_the_sweep_before_it_starts(tmp_path, arguments):
    process = geoalloc("train", "-m", *arguments.split(), f"root={tmp_path}", succeeds=False)
    (line,) = process.output.splitlines()
    assert "reaches both" in line and "topo_" in line
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_key_that_only_one_rule_reads_is_allowed_and_its_effect_is_told(tmp_path):
    given = [f"root={tmp_path}", stored(tmp_path / "profile.json", noisy_profile())]
    rules = ["allocation=uniform,topo_raw", "allocation.statistic=shift"]
    process = geoalloc("allocate", "-m", *given, *rules, f"out={tmp_path}/${{hydra:job.num}}.json")
    names = [json.loads((tmp_path / f"{n}.json").read_text())["allocation"] for n in (0, 1)]
    assert names == ["uniform", "shift_raw"]
    process = geoalloc("allocate", "-m", *given, *rules)
    assert "allocation=topo_raw runs as shift_raw" in process.stderr
