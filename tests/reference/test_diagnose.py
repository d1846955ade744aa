"""Diagnosing a tiny model: its file, its tables, and resuming it."""

import json
import math
import shutil
import subprocess
import time
from dataclasses import replace

import pytest

from geoalloc import report
from geoalloc.diagnose import diagnose
from geoalloc.errors import UserError
from geoalloc.inputs import Inputs
from geoalloc.probes.sensitivity import RankRemoval
from geoalloc.reference.profile import PROFILE
from geoalloc.reference.settings import Diagnose
from geoalloc.reporting.settings import ReportConfig
from tests.references import SMALL_OVERRIDES, save_reference, tiny_tokenizer
from tests.resolved import diagnosis_of, probe_documents, profile_folder
from tests.running import command, imported_by, make_config
from tools.census.building import build

LAYERS, FRACTIONS, SETS = 6, 5, 24


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The overrides of an uninterrupted diagnosis."""
    folder = tmp_path_factory.mktemp("diagnose")
    overrides = [
        f"reference.source={save_reference(folder / 'toy', layers=LAYERS)}",
        *("reference.device=cpu", "data=sample", *SMALL_OVERRIDES),
        *("diagnose.sequences=3", "diagnose.length=32", f"root={folder / 'root'}"),
    ]
    diagnosis_of(make_config(*overrides)).ensure()
    return overrides


@pytest.fixture
def fresh(finished, tmp_path):
    """The overrides of a root with the profile alone, the file to come, and its right content."""
    shutil.copytree(make_config(*finished).root_path, tmp_path / "root")
    overrides = [*finished[:-1], f"root={tmp_path / 'root'}"]
    path = diagnosis_of(make_config(*overrides)).path
    expected = path.read_text()
    path.unlink()
    return overrides, path, expected


def show_diagnosis(config):
    diagnose(config, Inputs())


def report_diagnoses(root, folder):
    report.report(ReportConfig(root=str(root), out=str(folder)))
    return [*folder.glob("diagnostics.csv"), *folder.glob("diagnostics.png")]


class Passes:
    """Counts the real perturbed passes, and interrupts once after `limit` of them."""

    def __init__(self, monkeypatch, limit=None):
        self.count, real = 0, RankRemoval.rises

        def rises(*arguments):
            self.count += 1
            if self.count - 1 == limit:
                raise KeyboardInterrupt
            return real(*arguments)

        monkeypatch.setattr(RankRemoval, "rises", rises)


@pytest.mark.slow
def test_the_file_its_tables_and_its_figure(finished, capsys):
    config = make_config(*finished)
    show_diagnosis(config)
    path, printed = diagnosis_of(config).path, capsys.readouterr().out
    stored = json.loads(path.read_text())
    assert (stored["format"], stored["model"], stored["settings"]["dtype"]) == (1, "toy", "float32")
    assert [row["removed"] for row in stored["layers"]] == [[2, 3, 6, 11, 16]] * LAYERS
    assert len(stored["sets"]) == SETS
    assert stored["settings"]["documents"] == len(probe_documents(config))
    assert f"ρ = {stored['sensitivity']['repeatability']:.2f}" in " ".join(printed.split())
    assert {layer for row in stored["sets"] for layer in row["layers"]} == {1, 2, 3, 4, 5, 6}
    assert [len(spaces) for spaces in stored["association"].values()] == [3, 3, 3]
    assert f"{stored['sensitivity']['lambda'][-1]:.4f}" in printed
    assert f"identity {stored['additivity']['r2_identity']:.2f}" in printed
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert path.with_suffix(".pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_a_finished_diagnosis_loads_no_model(finished):
    assert not {"torch", "transformers"} & imported_by("diagnose", *finished)


@pytest.mark.slow
def test_a_killed_command_resumes_to_the_same_file(fresh, monkeypatch):
    overrides, path, expected = fresh
    unfinished = path.with_name(f"unfinished-{path.name}")
    with subprocess.Popen(command("diagnose", *overrides), stderr=subprocess.DEVNULL) as process:
        deadline = time.monotonic() + 300
        while not unfinished.exists() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.001)
        process.kill()
    kept = json.loads(unfinished.read_text())
    assert kept["layers"] and not path.exists()
    passes = Passes(monkeypatch)
    diagnosis_of(make_config(*overrides)).ensure()
    assert passes.count == (LAYERS - len(kept["layers"])) * FRACTIONS + SETS - len(kept["sets"])
    assert path.read_text() == expected
    assert not unfinished.exists()


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "repeated"), [(12, 3), (LAYERS * FRACTIONS + 20, 1)])
def test_an_interrupt_costs_one_layer_or_set(fresh, monkeypatch, tmp_path, limit, repeated):
    overrides, path, expected = fresh
    config, passes = make_config(*overrides), Passes(monkeypatch, limit)
    with pytest.raises(KeyboardInterrupt):
        diagnosis_of(config).ensure()
    assert report_diagnoses(config.root_path, tmp_path / "report") == []
    diagnosis_of(config).ensure()
    assert passes.count == LAYERS * FRACTIONS + SETS + repeated
    assert path.read_text() == expected


@pytest.mark.slow
def test_layers_from_other_weights_are_not_mixed_in(fresh):
    overrides, path, expected = fresh
    other = json.loads(expected)
    other["settings"]["dtype"] = "bfloat16"
    path.with_name(f"unfinished-{path.name}").write_text(json.dumps(other))
    diagnosis_of(make_config(*overrides)).ensure()
    assert path.read_text() == expected


@pytest.mark.slow
def test_the_report_overlays_and_pools(fresh, tmp_path, capsys):
    overrides, path, expected = fresh
    path.write_text(expected)
    other = save_reference(tmp_path / "other", "gpt2")
    config = make_config(f"reference.source={other}", *overrides[1:])
    diagnosis_of(config).ensure()
    table, figure = report_diagnoses(config.root_path, tmp_path / "report")
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("of toy", "of other", "Pooled over 2 models"))
    assert len(table.read_text().splitlines()) == 1 + 3 * 9
    assert figure == tmp_path / "report" / "diagnostics.png" and figure.exists()


@pytest.mark.slow
def test_other_layouts_are_diagnosed_and_experts_only_measured(finished, tmp_path):
    def config(family):
        build(family).save_pretrained(tmp_path / family)
        tiny_tokenizer().save_pretrained(tmp_path / family)
        return make_config(*finished, f"reference.source={tmp_path / family}", f"root={tmp_path}")

    assert [layer.rank for layer in diagnosis_of(config("opt")).ensure().layers] == [32] * 4
    experts = diagnosis_of(config("mixtral"))
    with pytest.raises(UserError, match="block 1 is a mixture of experts"):
        experts.ensure()
    assert len(experts.profile.find().dimension) == 4


def test_a_profile_alone_is_refused(finished, tmp_path):
    profile = profile_folder(make_config(*finished)) / PROFILE
    with pytest.raises(UserError, match=r"is only its profile\. Name the model"):
        show_diagnosis(make_config(f"reference.source={profile}", f"root={tmp_path}"))


@pytest.mark.slow
def test_the_fingerprint_is_pinned_and_holds_every_setting(finished):
    config = make_config(*finished)

    def name(**settings):
        return diagnosis_of(replace(config, diagnose=Diagnose(**settings))).path.name

    assert name() == "diagnose-2b192f3e40.json"
    changes = dict.fromkeys(["sequences", "length", "sets", "set_size", "seed"], 9)
    changes |= {"fractions": [0.1, 0.2], "linear_up_to": 0.1}
    assert len({name(), *(name(**{key: value}) for key, value in changes.items())}) == 8


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("sequences", [1]),
        ("length", [1]),
        ("sets", [-1]),
        ("set_size", [1]),
        ("seed", [-1]),
        ("linear_up_to", [0.05, 20, math.nan]),
        ("fractions", [[], [0, 0.1], [0.2, 0.1], [0.1, 0.1], [0.1, 0.2, 2], [0.1, 0.2, math.nan]]),
    ],
)
def test_bad_settings_name_their_key(key, values):
    for value in values:
        with pytest.raises(UserError, match=f"diagnose.{key}"):
            Diagnose(**{key: value})
