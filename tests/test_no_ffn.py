"""A layer of width 0, from the rule that asks for it to the export. GGUF has its own cases."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from geoalloc import load_results, load_run, machine
from geoalloc.allocation.widths import Budget, coordinates
from geoalloc.errors import UserError
from geoalloc.model.loss import SummedLoss
from geoalloc.model.size import FAMILIES
from geoalloc.reporting.table import read_table
from geoalloc.searching.design import Design
from geoalloc.stats.surface import fit_surface
from tests.decoders import SIZE, UNIFORM, decoder, flat_gradient, random_rows, relative_error
from tests.resolved import calibration_of, diagnosis_of, ensure_profile, ensure_widths
from tests.running import geoalloc, main, make_config
from tests.searching.test_search import MadeUp
from tests.toy_runs import Toy, repeatable
from tests.training.test_checkpoints import stop_at
from tests.training.test_ddp import assert_same_losses

WIDTHS = [112, 0, 80]
MANUAL = ("allocation=manual", f"allocation.widths={WIDTHS}")
MEASURE = ("measure.sequences=2", "measure.length=24", "measure.points=16")
LATE = f"allocation.function={__name__}.late"


def late(layers):
    return [0] + [1] * (layers - 1)


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 1)  # no pool to start


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return Toy(tmp_path_factory.mktemp("no-ffn"))


# Allocation


@pytest.mark.parametrize(
    ("settings", "widths", "note"),
    [
        (["allocation.floor=0"], [0, 256, 256, 256], None),
        (["allocation.floor=1e-9"], [16, 256, 256, 240], "layer 1 to 16 neurons"),
        (["allocation.order=reversed"], [240, 240, 240, 48], "layer 4 to 48 neurons"),
    ],
)
def test_a_weight_of_0_gives_no_ffn_or_a_note(settings, widths, note, tmp_path, capsys):
    out = tmp_path / "widths.json"
    main("allocate", "size=tiny", LATE, *settings, f"root={tmp_path}", f"out={out}")
    text = " ".join(capsys.readouterr().out.split())
    assert json.loads(out.read_text())["widths"] == widths
    assert (note in text) if note else ("floor" not in text and "1 0 no FFN" in text)
    main("allocate", "size=tiny", f"allocation.widths={out}", f"root={tmp_path}", f"out={out}")
    assert json.loads(out.read_text())["widths"] == widths


def test_middle_can_remove_the_outer_ffns():
    config = make_config("size=tiny", "allocation=middle", "allocation.floor=0")
    assert ensure_widths(config).values == [0, 384, 384, 0]


def test_a_layer_of_width_0_takes_only_the_excess_that_no_other_can():
    assert Budget(3, 10, 1).cap([0, 20, 10], [16] * 3) == ([0, 16, 14], [1])
    assert Budget(3, 10, 1).cap([0, 30, 0], [16] * 3) == ([7, 16, 7], [1])


def test_a_search_can_choose_a_shape_without_an_ffn():
    design = Design(Budget(6, 128, 4), floor=0, radius=1, shapes=6)
    noise = np.random.default_rng(0).normal(0, 1e-4, (len(design.explored), 3))
    losses = np.array([[3 + coordinates(each.widths).bow] for each in design.explored]) + noise
    assert design.choose(losses.tolist()).shape.widths[::5] == [0, 0]


@pytest.mark.slow
def test_a_tiny_floor_finds_the_search_and_runs_that_a_floor_of_0_once_gave(toy):
    """Before 0 meant no FFN it meant one multiple, which the search's name holds."""
    search = ["search.rules=[]", "search.radius=0.9", "search.explore_seeds=1", "size.multiple=4"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Budget, "floor", lambda budget, share: budget.multiple)
        old = MadeUp(toy.arguments(*search, "allocation.floor=0")).search()
    assert min(min(run.widths) for run in old.trained) == 4
    again = MadeUp(toy.arguments(*search, "allocation.floor=1e-9")).search()
    assert not again.trained and len(again.found()) == 1
    shape = ["allocation=shape", "allocation.tilt=0.9", "size.multiple=4"]
    assert toy.run(*shape, "allocation.floor=1e-9").outcome == "finished"
    new = MadeUp(toy.arguments(*search, "allocation.floor=0")).search()
    assert min(min(run.widths) for run in new.trained) == 0 and len(new.found()) == 2


def test_a_table_takes_a_0_and_the_fit_places_it(tmp_path):
    shapes = [
        "192 192 192 192",
        "0 256 256 256",
        "[256, 256, 256, 0]",
        "0-384-384-0",
        "384,0,0,384",
    ]
    rows = [f'rule{n},{seed},3,"{text}"' for n, text in enumerate(shapes) for seed in (0, 1)]
    (file := tmp_path / "runs.csv").write_text(
        "\n".join(["allocation,seed,val_loss,widths", *rows])
    )
    found = [run.identity for run in read_table(file, "rule0")]
    widths, slopes = [each.widths for each in found], (-0.1, 0.2, 0.3)
    assert [each.count(0) for each in widths[::2]] == [0, 1, 1, 2, 2]
    losses = [3 + np.dot(coordinates(each), slopes) for each in widths]
    assert fit_surface(widths, [each.seed for each in found], losses).slopes == pytest.approx(
        slopes
    )


# The model


@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_the_uniform_model_less_that_ffn_and_its_norms(family):
    size = replace(SIZE, family=family)
    uniform, model = decoder(UNIFORM, size=size), decoder(WIDTHS, size=size)
    lost = size.hidden * (2 if family == "gemma3" else 1)
    assert model.num_parameters() == size.parameters(WIDTHS) == uniform.num_parameters() - lost
    for name, weight in model.named_parameters():
        other = uniform.get_parameter(name)
        common = tuple(slice(min(pair)) for pair in zip(weight.shape, other.shape, strict=True))
        assert torch.equal(weight[common], other[common]), name

    silenced, rows = decoder([112, 16, 80], size=size), random_rows(2)
    torch.nn.init.zeros_(silenced.model.layers[1].mlp.down_proj.weight)
    assert torch.equal(pickle.loads(pickle.dumps(model))(rows).logits, silenced(rows).logits)


@pytest.mark.slow
def test_the_block_compiles_whole():
    model, rows = decoder([0, 0, 192]), random_rows(2)
    try:
        loss = SummedLoss(compile=True, backend="aot_eager")(model, rows) / rows[:, 1:].numel()
    finally:
        torch.compiler.reset()
    plain = model(rows, labels=rows).loss
    assert relative_error(flat_gradient(loss, model), flat_gradient(plain, model)) < 2e-5


# Training, and what is done with the run


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["adamw", "muon"])
def test_it_trains_under_fan_in_and_resumes_to_the_same_bits(recipe, shared):
    settings = (*MANUAL, f"recipe={recipe}", "train.width_scaling=fan_in")
    unbroken = shared.train(*settings, "replicate=1")
    losses = [row["train_loss"] for row in repeatable(unbroken)]
    assert losses[-1] < losses[0] - 0.1
    stop_at(shared, 4, *settings)
    assert shared.train(*settings).result.weights_sha256 == unbroken.result.weights_sha256


@pytest.mark.slow
def test_two_processes_train_as_one_does(shared):
    geoalloc("train", *shared.arguments(*MANUAL, "replicate=1", "trainer.devices=2"))
    assert_same_losses(shared.run(*MANUAL, "replicate=1"), shared.train(*MANUAL))


@pytest.mark.slow
def test_training_says_beside_the_widths_that_the_floor_raised_one(shared, caplog):
    shared.train("allocation=function", LATE.replace("=", "._target_="))
    said = "\n".join(caplog.messages)
    assert "Widths: 16 96 80\nallocation.floor raised the weight of 0 in layer 1" in said


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["adamw", "muon"])
def test_geometry_in_training_follows_the_blocks_with_an_ffn(recipe, shared, caplog):
    run = shared.train(*MANUAL, *MEASURE, f"recipe={recipe}", "train.geometry=true", "seed=1")
    profiles = [json.loads(file.read_text()) for file in run.folder.glob("geometry/*.json")]
    assert [each["settings"]["blocks"] for each in profiles] == [[1, 3]] * 4
    assert caplog.text.count("2 layers for 3 blocks") == 1


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_loads_exports_and_is_measured(family, shared, tmp_path):
    run = shared.train(*MANUAL, f"size.family={family}")
    model, tokens = load_run(run.folder), random_rows(2)
    assert model.num_parameters() == run.result.parameters
    model.save_pretrained(tmp_path / "saved")
    others = [load_run(tmp_path / "saved")]
    for kind in ("padded", "compact"):
        out = tmp_path / kind
        main("export", f"run='{run.folder}'", f"out={out}", f"format={kind}", f"root={shared.root}")
        others.append(AutoModelForCausalLM.from_pretrained(out, trust_remote_code=kind != "padded"))
    assert others[-1].num_parameters() == run.result.parameters
    for other in others:
        torch.testing.assert_close(other(tokens).logits, model(tokens).logits, atol=1e-5, rtol=0)
    profile = ensure_profile(shared.config(f"reference.source={run.folder}", *MEASURE))
    assert profile.settings["blocks"] == [1, 3] and min(profile.work["shift"]["raw"]) > 0


@pytest.mark.slow
def test_the_run_is_diagnosed_and_calibrated_but_its_padded_export_is_not(shared, tmp_path, capsys):
    run = shared.train(*MANUAL)
    small = [*MEASURE, "data.probe_share=0.2", "diagnose.sequences=4", "diagnose.length=24"]
    small += ["calibrate.sequences=4", "calibrate.check_sequences=4", "calibrate.length=24"]
    given = [f"reference.source={run.folder}", *small]
    diagnosis_of(shared.config(*given)).ensure()
    main("calibrate", *shared.arguments(*given, LATE, "allocation.floor=0", "calibrate.rules=[]"))
    calibration = calibration_of(shared.config(*given)).find()
    assert [layer.width for layer in calibration.layers] == [112, 80]
    (check,) = shared.root.glob("profiles/*/check-*.json")
    assert json.loads(check.read_text())["schedules"][0][0] == 0

    main("export", f"run='{run.folder}'", f"out={tmp_path / 'padded'}", f"root={shared.root}")
    with pytest.raises(UserError, match="layer 2 is padded with zeros beyond its 0 neurons"):
        diagnosis_of(shared.config(*small, f"reference.source={tmp_path / 'padded'}")).ensure()


@pytest.mark.slow
def test_the_run_is_evaluated_and_timed(toy, monkeypatch):
    monkeypatch.setattr("geoalloc.evaluation.speed.SECONDS", 0)
    toy.train(*MANUAL)
    main("evaluate", f"root={toy.root}", "device=cpu")
    main("evaluate", f"root={toy.root}", "device=cpu", "speed=true")
    (found,) = load_results(toy.root).itertuples()
    assert found.validation == pytest.approx(found.val_loss, abs=1e-6) and found.speed > 0
