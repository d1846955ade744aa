"""A result is stored only under the identity of what gave it, and no other's file is read."""

import json
import shutil

import pytest

from geoalloc.errors import UserError
from geoalloc.probes import survey
from geoalloc.probes.sensitivity import RankRemoval
from geoalloc.reference.profile import stored_profiles
from tests.references import save_reference
from tests.resolved import (
    calibration_of,
    diagnosis_of,
    ensure_profile,
    find_profile,
    profile_folder,
)

QUICK = ["diagnose.sequences=2", "diagnose.length=16", "diagnose.sets=0", "data.probe_share=0.6"]
QUICK += ["calibrate.sequences=4", "calibrate.length=32"]


@pytest.fixture
def configure(configure, folder):
    return lambda *more: configure(folder, *QUICK, *more)


def before(monkeypatch, owner, name, action):
    """Do `action` once, as the real function is first called."""
    real, waiting = getattr(owner, name), [action]

    def hooked(*arguments, **options):
        while waiting:
            waiting.pop()()
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, hooked)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["weights", "new file"])
def test_a_reference_that_changes_meanwhile_gives_no_profile(
    configure, tmp_path, monkeypatch, change
):
    config, model = configure(), tmp_path / "model"
    folder = profile_folder(config)
    actions = {
        "weights": lambda: save_reference(model, seed=1),
        "new file": lambda: (model / "added_tokens.json").write_text("{}"),
    }
    before(monkeypatch, survey, "survey", actions[change])
    with pytest.raises(UserError, match="changed while it was read"):
        ensure_profile(config)
    assert not list(folder.glob("*"))


@pytest.mark.slow
def test_a_reference_that_changes_meanwhile_gives_no_diagnosis(configure, tmp_path, monkeypatch):
    stored = diagnosis_of(configure())
    before(monkeypatch, RankRemoval, "rises", lambda: save_reference(tmp_path / "model", seed=1))
    with pytest.raises(UserError, match="changed while it was read"):
        stored.ensure()
    assert [path.name for path in stored.path.parent.iterdir()] == ["profile.json"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("resolve", "setting"),
    [(diagnosis_of, "diagnose.seed=1"), (calibration_of, "measure.seed=1")],
)
def test_a_measurement_of_other_settings_is_refused(configure, resolve, setting):
    own, other = resolve(configure()), resolve(configure(setting))
    own.ensure()
    other.profile.ensure()
    shutil.copy(own.path, other.path)
    with pytest.raises(UserError, match=f"{other.path.name} belongs to .*{own.path.name}"):
        other.ensure()


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "released"), [("measure.seed=1", 0), ("data.seed=1", 1)])
def test_another_profile_is_refused(configure, setting, released):
    ensure_profile(configure())
    content = json.loads((profile_folder(configure()) / "profile.json").read_text())
    if released:
        del content["owner"]
    (folder := profile_folder(configure(setting))).mkdir()
    (folder / "profile.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=r"profile\.json belongs to"):
        find_profile(configure(setting))


@pytest.mark.slow
def test_a_report_refuses_a_profile_in_anothers_folder_but_not_a_backup(configure):
    ensure_profile(config := configure())
    folder = profile_folder(config)
    copy = shutil.copytree(folder, f"{folder}.bak")
    assert len(stored_profiles(config.root_path)) == 2
    shutil.move(copy, folder.with_name("model-0123456789"))
    with pytest.raises(UserError, match=r"profile\.json belongs to"):
        stored_profiles(config.root_path)


@pytest.mark.slow
def test_a_build_clears_its_own_partial_files_and_no_others(configure):
    stored = diagnosis_of(configure())
    (folder := stored.path.parent).mkdir(parents=True)
    own = [f".unfinished-{stored.path.name}.0.partial", ".profile.json.0.partial"]
    for name in (*own, ".calibrate-0123456789.json.0.partial"):
        (folder / name).touch()
    stored.ensure()
    assert [path.name for path in folder.glob(".*")] == [".calibrate-0123456789.json.0.partial"]
