import json
import shutil

import pytest
import torch
from huggingface_hub import hf_hub_download, scan_cache_dir
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from geoalloc import load_run
from geoalloc.errors import UserError
from geoalloc.export import export as export_run
from geoalloc.exporting.settings import ExportConfig
from tests.data import loopback_hub as fake
from tests.references import FAMILIES, save_reference, tiny_model
from tests.resolved import calibration_of, diagnosis_of, ensure_profile, reference_of


def load(config):
    with reference_of(config).loaded() as (model, _):
        return {name: weight.clone() for name, weight in model.state_dict().items()}


def cached(hub):
    return {path: path.is_file() and path.read_bytes() for path in hub.cache.glob("models--*/**/*")}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_loads_from_a_folder_and_is_freed(tmp_path, configure, family):
    config = configure(save_reference(tmp_path / family, family))
    ids = torch.arange(20)[None]
    with reference_of(config).loaded() as (model, _):
        torch.testing.assert_close(
            model(ids).logits, tiny_model(family)(ids).logits, atol=1e-2, rtol=0
        )
        assert (model.config._attn_implementation == "eager") == (family == "gemma2")
    assert model.device.type == "meta"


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


@pytest.mark.slow
def test_a_saved_run_loads_at_its_own_widths(toy, configure, tmp_path):
    run = toy.train("allocation=manual", "allocation.widths=[128,48,16]")
    model, saved = load_run(run.folder), tmp_path / "compact"
    model.save_pretrained(saved)
    with pytest.raises(UserError, match=r"holds no tokenizer\.json\. Save the run's"):
        reference_of(configure(saved))
    AutoTokenizer.from_pretrained(run.folder).save_pretrained(saved)
    assert reference_of(configure(saved)).label == "compact"
    torch.testing.assert_close(load(configure(saved)), model.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
def test_an_exports_padding_is_never_counted(toy, configure, tmp_path):
    def exported(*widths):
        run = toy.train("allocation=manual", f"allocation.widths={list(widths)}")
        export_run(ExportConfig(run=str(run.folder), out=str(out := tmp_path / str(widths[0]))))
        return configure(out, "calibrate.sequences=4", "diagnose.sequences=2", "diagnose.sets=0")

    padded = exported(128, 48, 16)
    with pytest.raises(UserError, match=r"layer 2 is padded .* 48 neurons.* run folder"):
        calibration_of(padded).ensure()
    # The rank is at most the model's width, 32, so only the narrower layer's is overstated.
    with pytest.raises(UserError, match=r"layer 3 is padded .* 16 neurons.* run folder"):
        diagnosis_of(padded).ensure()
    assert [row.width for row in calibration_of(exported(64, 64, 64)).ensure().layers] == [64] * 3


def test_weights_that_would_be_left_random_are_refused(folder, configure):
    weights = load_file(folder / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(UserError, match=r"layers\.1\.mlp\.up_proj\.weight is missing"):
        load(configure(folder))
    edit_config(save_reference(folder), intermediate_size=40)
    with pytest.raises(UserError, match=r"another shape \(9 in all\)"):
        load(configure(folder))
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match="Cannot load"):
        load(configure(folder))


@pytest.mark.slow
@pytest.mark.parametrize("remote", [False, True])
def test_pickles_load_only_when_asked(folder, configure, hub, remote):
    weights = tiny_model().state_dict()
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin")
    source = "owner/name" if remote else folder
    with pytest.raises(UserError, match=r"reference\.allow_pickle=true"):
        load(configure(source))
    torch.testing.assert_close(load(configure(source, "reference.allow_pickle=true")), weights)


def test_remote_code_is_not_run(folder, configure, tmp_path):
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(UserError, match=r"reference\.trust_remote_code=true"):
        load(configure(folder))
    assert not (tmp_path / "ran").exists()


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
    with pytest.raises(KeyboardInterrupt), reference_of(config).loaded():
        assert len(cached(hub)) > len(before)
        raise KeyboardInterrupt
    assert cached(hub) == before
    assert not scan_cache_dir(hub.cache).warnings


def test_purge_keeps_a_blob_that_another_revision_has_come_to_need(hub, configure):
    with reference_of(configure("owner/name", "reference.purge=true")).loaded():
        (weights,) = hub.cache.glob("*/snapshots/*/model.safetensors")
        link = weights.parents[1] / ("f" * 40) / weights.name
        link.parent.mkdir()
        link.symlink_to(weights.readlink())
    assert link.exists() and not weights.exists()


def test_purge_leaves_a_local_folder_alone(folder, configure):
    before = sorted(folder.iterdir())
    load(configure(folder, "reference.purge=true"))
    assert sorted(folder.iterdir()) == before


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "gemma2"])
def test_a_folder_without_a_tokenizer_says_so_before_any_text_is_read(tmp_path, configure, family):
    tiny_model(family).save_pretrained(tmp_path / "bare")
    config = configure(tmp_path / "bare")
    with pytest.raises(UserError, match="bare has a missing or damaged tokenizer"):
        ensure_profile(config)
    assert not (config.root_path / "text").exists()
