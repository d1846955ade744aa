"""A setting does what it says in some job of its command, or the command stops."""

import json

import pytest

from tests.allocation.profiles import noisy_profile, stored
from tests.running import geoalloc

pytestmark = pytest.mark.slow

TOPO = "means allocation.statistic=topo"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("allocation=topo_raw allocation.statistic=shift", TOPO),
        ("allocation=topo_raw allocation.space=sphere", "means allocation.space=raw"),
        ("allocation=topo_hyper allocation.statistic=mine", "means allocation.space=hyper"),
        ("allocation=cosine allocation.kind=linear", "means allocation.kind=cosine"),
        ("allocation=anti_topo_raw allocation.reverse_work=false", "reverse_work=True"),
        ("-m allocation=uniform,topo_raw allocation.statistic=topo,shift", TOPO),
        ("-m allocation=topo_raw,proportional allocation.statistic=mine", TOPO),
        ("-m experiment=paper_screen allocation.statistic=shift", TOPO),
        ("-m allocation=topo_hyper,cosine allocation.label=mine", "turns both into mine"),
        ("allocation.tilt=0.2", "allocation.tilt has no effect, since allocation is uniform"),
        ("allocation=uniform allocation.function=a.b", "allocation.function has no effect"),
        ("-m allocation=uniform,cosine allocation.floor=0.9", "allocation.floor has no effect"),
        ("train.decay=0.2", "train.decay has no effect, since train.schedule is cosine"),
        ("-m train.muon_lr_scale=0.5,1,2", "train.muon_lr_scale has no effect"),
        ("train.geometry_every=5", "since train.geometry is false"),
    ],
)
def test_a_setting_that_contradicts_its_rule_or_does_nothing_stops(tmp_path, arguments, message):
    given = [*arguments.split(), "dry_run=true", f"root={tmp_path}"]
    (line,) = geoalloc("train", *given, succeeds=False).output.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("allocation=uniform,cosine,topo_hyper allocation.floor=0.5", "uniform cosine topo_hyper"),
        ("allocation=uniform allocation.floor=0.5", "uniform"),
        ("allocation=uniform,custom allocation.statistic=shift", "uniform shift_raw"),
        ("allocation=uniform,topo_raw allocation.statistic=mine", "uniform mine"),
        ("allocation=shift_raw allocation.statistic=shift", "shift_raw"),
        ("allocation=topo_hyper allocation.order=reversed", "topo_hyper_reversed"),
        ("recipe=adamw,muon train.decay=0.2", "uniform uniform"),
        ("size=study recipe=muon train.optimizer=adamw", "uniform"),
    ],
)
def test_a_setting_that_some_job_uses_or_that_a_preset_left_passes(tmp_path, arguments, names):
    profile = noisy_profile(clouds=1)
    profile.work["mine"] = profile.work["topo"]
    profile.clouds.work["mine"] = profile.clouds.work["topo"]
    given = [f"root={tmp_path}", stored(tmp_path / "profile.json", profile), *arguments.split()]
    name = "widths-${train.optimizer}-${allocation.kind}.json"
    geoalloc("allocate", "-m", *given, f"out={tmp_path / name}")
    written = [json.loads(path.read_text())["allocation"] for path in tmp_path.glob("widths-*")]
    assert sorted(written) == sorted(names.split())
