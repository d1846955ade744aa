"""Profiles as earlier releases stored them: with no check of the weights behind them."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants

from geoalloc.errors import UserError
from geoalloc.inputs import Inputs
from geoalloc.reference import loading
from geoalloc.reference.profile import CHECKED, stored_profiles
from geoalloc.store import file_digest, fingerprint
from tests.allocation.profiles import noisy_profile
from tests.reference.checkpoints import (
    BIAS,
    MERGE,
    adapted,
    edit_config,
    edit_weights,
)
from tests.references import FAMILIES, save_reference, tiny_model
from tests.resolved import calibration_of, diagnosis_of, ensure_profile, find_profile


@pytest.fixture
def loads(monkeypatch):
    labels, load = [], loading.load_model

    def counted(reference, *arguments, **options):
        labels.append(reference.label)
        return load(reference, *arguments, **options)

    monkeypatch.setattr(loading, "load_model", counted)
    return labels


def store_unchecked(config):
    """Made-up curves, which no measurement would repeat."""
    measured = Inputs().profile(config)
    (path := measured.file("profile.json")).parent.mkdir(parents=True)
    path.write_text(json.dumps(noisy_profile().as_dict() | measured.about))
    return path


def is_reused(config):
    return find_profile(config).work == noisy_profile().work


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_sound_profile_is_reused_after_one_load_at_most(family, configure, tmp_path, loads):
    store_unchecked(config := configure(save_reference(tmp_path / "model", family)))
    assert is_reused(config) and is_reused(config)
    assert len(loads) == (family.startswith(("olmo", "gpt_neox", "phi")))


@pytest.mark.slow
@pytest.mark.parametrize(("bias", "options"), [(0.0, {}), (1.0, {"mlp_bias": True})])
def test_a_bias_that_was_zero_or_read_spoils_nothing(configure, tmp_path, loads, bias, options):
    folder = save_reference(tmp_path / "model", **options)
    edit_weights(folder, {BIAS: torch.full([32], bias)})
    store_unchecked(config := configure(folder))
    assert is_reused(config) and is_reused(config) and len(loads) == 1


@pytest.mark.slow
@pytest.mark.parametrize("place", ["folder", "purged from the cache"])
def test_nothing_is_reused_of_a_model_that_lost_a_tensor(folder, configure, hub, loads, place):
    edit_weights(folder, {BIAS: torch.ones(32)})
    config = configure(folder if place == "folder" else "owner/name")
    before = (path := store_unchecked(config)).read_bytes()
    reads = (
        Inputs().profile(config).find,
        diagnosis_of(config).ensure,
        calibration_of(config).find,
    )
    for read in reads:
        with pytest.raises(UserError, match=f"{BIAS}.* is not used"):
            read()
    assert len(loads) == 1 and path.read_bytes() == before
    assert not stored_profiles(config.root_path)


@pytest.mark.slow
def test_the_check_reads_the_weights_that_the_config_names(folder, configure):
    shutil.copy(folder / "model.safetensors", folder / "mine.safetensors")
    edit_weights(folder, {BIAS: torch.ones(32)}, "mine.safetensors")
    edit_config(folder, transformers_weights="mine.safetensors")
    store_unchecked(config := configure(folder))
    with pytest.raises(UserError, match=f"{BIAS}.* is not used"):
        find_profile(config)


@pytest.mark.slow
def test_weights_that_were_purged_are_cleared_by_their_headers(hub, configure, loads):
    store_unchecked(config := configure("owner/name"))
    assert is_reused(config)
    assert not loads and not list(hub.cache.glob("**/model.safetensors"))
    hub.requests.clear()
    assert is_reused(config) and not hub.requests


@pytest.mark.slow
def test_a_profile_that_cannot_be_checked_is_used_only_by_name(hub, configure, monkeypatch):
    path = store_unchecked(config := configure("owner/name"))
    for record in config.root_path.glob("revisions/*"):
        if "files" in json.loads(record.read_text()):  # earlier releases kept no list
            record.unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"cannot be read now.*profile\.json as reference\.source"):
        find_profile(config)
    assert is_reused(configure(path))


@pytest.mark.slow
def test_a_profile_that_ignored_an_adapter_gives_way(folder, configure, tmp_path, loads):
    adapted(tiny_model(), folder)
    read = "config.json model.safetensors adapter_model.safetensors tokenizer.json"
    names = [*read.split(), "tokenizer_config.json"]
    released = fingerprint({name: file_digest(folder / name) for name in names})
    config = configure(folder, MERGE)
    old = config.root_path / "profiles/model-0123456789/profile.json"
    old.parent.mkdir(parents=True)
    old.write_text(json.dumps(noisy_profile().as_dict() | {"revision": released}))
    profile = ensure_profile(config)
    assert profile.revision != released
    assert list(stored_profiles(config.root_path).values()) == [profile]
    shutil.rmtree(config.root_path / "cache")
    assert find_profile(config) == profile and len(loads) == 1
    assert json.loads(Inputs().profile(config).file("profile.json").read_text())[CHECKED]
