import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from geoalloc import load_run, measure_profile
from geoalloc.errors import UserError
from geoalloc.inputs import Inputs
from geoalloc.measure import measure
from geoalloc.probes.settings import Measure
from geoalloc.reference.loading import loaded
from geoalloc.reference.model_files import ModelFiles
from geoalloc.reference.profile import MeasuredProfile
from geoalloc.reference.settings import Reference
from geoalloc.reference.source import ReferenceModel
from geoalloc.runs import find_runs
from tests.references import (
    SMALL,
    SMALL_OVERRIDES,
    measuring,
    tiny_model,
    tiny_tokenizer,
)
from tests.resolved import (
    ensure_profile,
    ensure_tokens,
    find_profile,
    find_widths,
    probe_documents,
    profile_folder,
    reference_of,
)
from tests.running import geoalloc, make_config

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture
def configure(configure, folder):
    return lambda *more: configure(folder, *more)


@pytest.mark.slow
def test_it_is_measured_once_and_equals_the_public_function(configure):
    config = configure()
    assert find_profile(config) is None
    profile = ensure_profile(config)
    live = measure_profile(tiny_model(), tiny_tokenizer(), probe_documents(config), **SMALL)
    assert profile.as_dict()["clouds"] == live["clouds"]
    path = profile_folder(config) / "profile.json"
    stamp = path.stat().st_mtime_ns
    assert ensure_profile(config) == find_profile(config) == profile
    assert path.stat().st_mtime_ns == stamp
    assert not (config.root_path / "tokens").exists()


@pytest.mark.slow
def test_only_the_text_the_reference_and_measure_settings_name_it(configure):
    idle = (
        "size=tiny seed=4 train.steps=3 allocation=cosine reference.purge=true data.max_tokens=9e5"
    )
    assert profile_folder(configure(*idle.split())) == profile_folder(configure())
    values = {"sequences": 3, "length": 40, "points": 20, "epsilon": 0.1, "distinct_tokens": True}
    changes = [f"measure.{key}={value}" for key, value in values.items()]
    changes += ["measure.seed=1", "data.seed=1", "reference.dtype=float32"]
    folders = {profile_folder(configure(change)) for change in changes}
    assert len(folders - {profile_folder(configure())}) == len(changes)


@pytest.mark.slow
@pytest.mark.parametrize("dtypes", [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_a_precision_is_measured_as_asked_and_auto_keeps_to_the_first(configure, dtypes):
    for dtype in dtypes:
        assert ensure_profile(configure(f"reference.dtype={dtype}")).settings["dtype"] == dtype
        assert ensure_profile(configure()).settings["dtype"] == dtypes[0]


@pytest.mark.slow
def test_a_profiles_file_does_not_stand_for_other_settings(configure):
    profile = ensure_profile(measured := configure("reference.dtype=bfloat16"))
    file = f"reference.source='{profile_folder(measured) / 'profile.json'}'"
    assert find_profile(configure(file)) == profile
    assert find_profile(configure(file, "reference.dtype=bfloat16")) == profile
    for setting in ("reference.dtype=float32", "measure.points=20", "measure.length=64"):
        with pytest.raises(UserError, match=f"was measured with {setting.partition('=')[0]}="):
            find_profile(configure(file, setting))


def test_the_fingerprint_is_pinned(tmp_path):
    text = SimpleNamespace(
        root=tmp_path, fingerprint="0123456789", source=SimpleNamespace(label="")
    )
    model = ReferenceModel("a/b", "c" * 40, ModelFiles("a/b", {}), Reference())
    assert MeasuredProfile(text, model, Measure(), {}).file("x").parent.name == "a_b-697e9ce0ce"


@pytest.mark.slow
def test_the_label_follows_the_source(configure, tmp_path):
    ensure_profile(configure())
    renamed = shutil.copytree(tmp_path / "model", tmp_path / "renamed")
    assert find_profile(configure(f"reference.source='{renamed}'")).model == "renamed"


def test_a_failure_leaves_no_profile(configure):
    config = configure("measure.sequences=5000")
    with pytest.raises(UserError, match="of 5000 sequences"):
        ensure_profile(config)
    assert not profile_folder(config).exists()


@pytest.mark.slow
def test_a_profile_file_needs_neither_text_nor_model(configure, tmp_path, capsys):
    path = tmp_path / "[mine].json"
    curves = {"work": {"topo": {"raw": [3, 1]}}, "dimension": [4, 5], "residual_norm": [1, 2]}
    path.write_text(json.dumps({"format": 1, **curves}))
    config = configure(f"reference.source='{path}'", "data=openwebtext")
    assert find_profile(config).work == curves["work"]
    measure(config, Inputs())
    assert capsys.readouterr().out.startswith("[mine]\n")
    with pytest.raises(UserError, match="only its profile"):
        reference_of(config)


@pytest.mark.slow
def test_the_tables_show_each_mean_with_its_error(configure, capsys):
    config = configure("reference.dtype=bfloat16")
    measure(config, Inputs())
    output, profile = capsys.readouterr().out, find_profile(config)
    assert "2 × 24 tokens, from sequences of 48, in bfloat16" in output
    rows = [line.replace("±", "").split() for line in output.splitlines() if line.count("±") == 3]
    for name, shown in zip(profile.work, np.array(rows, float).reshape(3, 3, 7), strict=True):
        means = np.transpose(list(profile.work[name].values()))
        errors = np.transpose(list(profile.standard_error.work[name].values()))
        assert np.allclose(shown[:, 1::2], means, rtol=0.005, atol=0)
        assert (abs(shown[:, 2::2] - errors) <= 0.005 * means).all()
    for name in ("profile.json", "profile.png"):
        assert str(profile_folder(config) / name) in output
        assert (profile_folder(config) / name).exists()


@pytest.mark.slow
def test_the_example_statistic_trains_a_run_that_is_then_the_reference(
    folder, tmp_path, report, capsys
):
    shared = [f"root={tmp_path}", "size=tiny", "data=sample", "data.max_tokens=2e4"]
    shared += ["trainer.accelerator=cpu", *SMALL_OVERRIDES]
    rule = [f"reference.source={folder}", "allocation=topo_raw", "allocation.statistic=turnover"]
    training = ["train.steps=2", "train.val_tokens=2048", "train.geometry=true", "logger=csv"]
    example = ["--config-dir", "examples/conf", "+statistic=neighbours"]
    geoalloc("train", *example, *shared, *rule, *training, cwd=REPOSITORY)
    (run,) = find_runs(tmp_path)
    assert run.result.allocation == "turnover" and len(set(run.result.widths)) > 1
    assert "turnover" in report()[0]

    entry = "+measure.statistics.turnover={_target_:examples.neighbours.turnover,k:10}"
    config = make_config(*shared, *rule, entry)
    assert find_widths(config).values == run.result.widths
    measure(config, Inputs())
    assert "Statistic turnover" in capsys.readouterr().out

    config = make_config(*shared, f"reference.source={run.folder}", "allocation=topo_hyper")
    profile = ensure_profile(config)
    assert profile.model == find_widths(config).rule["reference"] == "tiny-turnover-seed0"
    last = json.loads((run.folder / "geometry" / "step-2.json").read_text())
    assert profile.work["shift"]["raw"] == pytest.approx(last["work"]["shift"]["raw"], rel=1e-5)

    config.reference.dtype = "bfloat16"
    with loaded(reference_of(config)) as (rounded, tokenizer):
        assert rounded.dtype == torch.bfloat16
        exact = load_run(run.folder).model.rotary_emb.inv_freq
        assert torch.equal(rounded.model.rotary_emb.inv_freq, exact)
        trained_with = AutoTokenizer.from_pretrained(ensure_tokens(config).tokenizer_folder)
        text = probe_documents(config)[0]
        assert tokenizer(text)["input_ids"] == trained_with(text)["input_ids"]

    result = run.folder / "result.json"
    result.write_text(json.dumps(json.loads(result.read_text()) | {"status": "diverged"}))
    with pytest.raises(UserError, match="is diverged, and only a finished run"):
        find_profile(config)
    result.unlink()
    with pytest.raises(UserError, match="is unfinished"):
        find_profile(config)


@pytest.mark.slow
@pytest.mark.network
def test_the_real_gpt2(tmp_path):
    small = ["measure.length=128", "measure.points=32", "measure.sequences=1"]
    profile = ensure_profile(make_config(*measuring(tmp_path, "openai-community/gpt2"), *small))
    norm, shift = profile.residual_norm, profile.work["shift"]
    # The first token's norm is about 3,000 in mid-stack, and would show in the mean of 32.
    assert len(norm) == 12 and norm == sorted(norm) and 60 < norm[5] < 110
    assert np.argmax(shift["raw"]) == 11 and np.argmax(shift["sphere"]) == 0
    assert all(1 < dimension < 20 for dimension in profile.dimension)
