"""Naming a reference, fetching it from a loopback hub, and purging it."""

import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from geoalloc.calibrate import calibrate
from geoalloc.diagnose import diagnose
from geoalloc.errors import UserError
from geoalloc.inputs import Inputs
from geoalloc.prepare import prepare
from geoalloc.reference.loading import loaded
from tests.data import loopback_hub as fake
from tests.reference.checkpoints import assert_loads_as, edit_config, logits, saved
from tests.references import save_reference, tiny_model
from tests.resolved import ensure_profile, reference_of


def cached(hub):
    return {path: path.is_file() and path.read_bytes() for path in hub.cache.glob("models--*/**/*")}


def test_a_folder_counts_by_content_and_is_labelled_by_name(folder, configure, tmp_path):
    first = reference_of(configure(folder))
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "README.md").write_text("notes")
    second = reference_of(configure(copy))
    assert (first.label, second.label, second.revision) == ("model", "copy", first.revision)
    save_reference(copy, seed=1)
    reweighted = reference_of(configure(copy)).revision
    edit_config(copy, rms_norm_eps=0.1)
    assert len({first.revision, reweighted, reference_of(configure(copy)).revision}) == 3


@pytest.mark.slow
def test_sources_that_are_no_model_are_refused(folder, configure, tmp_path):
    for config, message in [
        (configure(tmp_path / "absent"), "does not exist"),
        (configure(tmp_path), "holds no config.json"),
        (configure(folder / "model.safetensors"), "name its folder"),
        (configure(folder / "config.json"), "no format version"),
        (configure(folder, "reference.revision=v1"), "is for hub models"),
        (configure(folder, "reference.device=cuda:99"), "no such GPU"),
    ]:
        with pytest.raises(UserError, match=message):
            ensure_profile(config)


def test_a_damaged_config_is_named(folder, configure):
    (folder / "config.json").write_text("{")
    with pytest.raises(UserError, match=r"config\.json is damaged"):
        reference_of(configure(folder))


def test_a_gated_model_fails_before_any_text_is_read(hub, configure, monkeypatch):
    def refuse(handler, name):
        handler._send(403, b"", {"X-Error-Code": "GatedRepo"})

    monkeypatch.setattr(fake._Handler, "_file", refuse)
    config = configure("owner/name")
    with pytest.raises(UserError, match=r"gated or private.*hf auth login"):
        ensure_profile(config)
    assert not (config.root_path / "text").exists()


def test_an_unreadable_model_fails_before_its_weights_are_fetched(hub, folder, configure):
    (folder / "config.json").write_text('{"model_type": "t5"}')
    with pytest.raises(UserError, match="is an encoder-decoder"):
        ensure_profile(configure("owner/name"))
    assert not any("safetensors" in request for request in hub.requests)


@pytest.mark.slow
def test_a_hub_model_is_pinned_and_its_stored_profile_needs_no_network(hub, configure):
    profile = ensure_profile(configure("owner/name"))
    assert (profile.model, profile.revision) == ("owner/name", fake.COMMIT)
    assert any(path.name == "model.safetensors" for path in cached(hub))
    hub.requests.clear()
    assert ensure_profile(configure("owner/name")) == profile
    assert not hub.requests


@pytest.mark.slow
def test_purge_removes_a_fresh_download_whole(hub, configure):
    ensure_profile(configure("owner/name", "reference.purge=true"))
    assert any("model.safetensors" in request for request in hub.requests)
    assert not list(hub.cache.glob("models--*"))


@pytest.mark.slow
@pytest.mark.parametrize("there", [["tokenizer.json", "config.json"], ["model.safetensors"]])
def test_purge_keeps_exactly_what_was_there_before(hub, configure, there):
    for name in there:
        hf_hub_download("owner/name", name)
    before = cached(hub)
    config = configure("owner/name", "reference.purge=true")
    with pytest.raises(KeyboardInterrupt), loaded(reference_of(config)):
        assert len(cached(hub)) > len(before)
        raise KeyboardInterrupt
    assert cached(hub) == before
    assert not scan_cache_dir(hub.cache).warnings


def test_purge_keeps_a_blob_that_another_revision_has_come_to_need(hub, configure):
    with loaded(reference_of(configure("owner/name", "reference.purge=true"))):
        (weights,) = hub.cache.glob("*/snapshots/*/model.safetensors")
        link = weights.parents[1] / ("f" * 40) / weights.name
        link.parent.mkdir()
        link.symlink_to(weights.readlink())
    assert link.exists() and not weights.exists()


def test_purge_leaves_a_local_folder_alone(folder, configure):
    before = sorted(folder.iterdir())
    logits(configure(folder, "reference.purge=true"))
    assert sorted(folder.iterdir()) == before


def weights_fetched(hub):
    return [path for path in hub.downloads if path.endswith(".safetensors")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "verb",
    [
        diagnose,
        calibrate,
        lambda config, inputs: inputs.calibration(config).ensure(),
    ],
    ids=["diagnose", "calibrate", "the calibrated rule"],
)
def test_a_command_that_purges_downloads_once(hub, configure, verb, monkeypatch):
    monkeypatch.setattr("geoalloc.figures.save_figure", lambda _, stem: stem)
    small = [
        "diagnose.sequences=2",
        "diagnose.sets=0",
        "calibrate.sequences=4",
        "allocation=cosine",
    ]
    small += ["diagnose.length=32", "calibrate.length=32", "calibrate.check_sequences=2"]
    verb(configure("owner/name", "reference.purge=true", *small), Inputs())
    assert len(weights_fetched(hub)) == 1
    assert not list(hub.cache.glob("models--*"))


@pytest.fixture
def paper(hub, configure, tmp_path):
    hub.repos["owner/other"] = saved(tiny_model(seed=1), tmp_path / "other", max_shard_size="99KB")
    (tmp_path / "other/consolidated.safetensors").write_text("a second copy, as Mistral keeps")
    names = ("owner/name", "owner/other")
    return [
        configure(name, "experiment=paper_diagnostics", "reference.purge=true") for name in names
    ]


@pytest.mark.slow
def test_prepare_gives_the_sizes_and_fetches_each_model_once(hub, paper, caplog, monkeypatch):
    said = []
    hub.refuses = lambda _, path: said.append(caplog.text) if path.endswith("tensors") else None
    prepare(paper, Inputs())
    files = [hub.folder / "model.safetensors", *hub.repos["owner/other"].glob("model-*")]
    assert f"Fetching {sum(file.stat().st_size for file in files) / 1000:.1f} kB" in said[0]
    prepare(paper, Inputs())
    assert len(weights_fetched(hub)) == len(files) > 2
    assert not (paper[0].root_path / "tokens").exists()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads_as(paper[1], tiny_model(seed=1))
    assert "prepare keeps what it fetches" in caplog.text
    assert list(hub.cache.glob("*other/snapshots/*/*.safetensors"))


@pytest.mark.slow
def test_prepare_fetches_no_weights_unless_all_can_be_had(hub, paper, monkeypatch):
    gated = (403, {"X-Error-Code": "GatedRepo"})
    hub.refuses = lambda _, path: gated if "other/resolve/" in path else None
    with pytest.raises(UserError, match=r"huggingface\.co/owner/other"):
        prepare(paper, Inputs())
    hub.refuses = lambda *_: None
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=300_000))
    with pytest.raises(UserError, match="larger disk"):
        prepare(paper, Inputs())
    assert not weights_fetched(hub)
