import inspect
import json
import random
import weakref

import numpy as np
import pytest
import torch

from geoalloc import layer_work, machine, measure_profile, twonn
from geoalloc.allocation.measurements import read_profile
from geoalloc.geometry.spaces import SPACES
from geoalloc.geometry.work import STATISTICS
from geoalloc.probes import survey
from geoalloc.probes.capture import capture
from geoalloc.probes.sequences import draw_samples
from geoalloc.probes.settings import Measure
from geoalloc.settings import hashed_settings
from geoalloc.training.geometry import GeometryCallback
from tests.references import SMALL, TEXTS, tiny_model, tiny_tokenizer


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 1)  # spares the start of worker processes


def measure(model, **options):
    return measure_profile(model, tiny_tokenizer(), TEXTS, **SMALL | options, progress=False)


def test_every_number_is_its_own_clouds(tmp_path):
    model = tiny_model()
    profile = measure(model, epsilon=1e-3)
    clouds = profile["clouds"]
    for index, sample in enumerate(draw_samples(model, tiny_tokenizer(), TEXTS, Measure(**SMALL))):
        for layer, states in enumerate(capture(model, sample)):
            assert states.all_z.shape == (47, 32) and states.z.shape == (24, 32)
            assert clouds["dimension"][index][layer] == pytest.approx(twonn(states.all_z))
            norm = np.linalg.norm(states.z, axis=1).mean()
            assert clouds["residual_norm"][index][layer] == pytest.approx(norm)
            for statistic in STATISTICS:
                for space in SPACES:
                    work = layer_work(states.z, states.h, statistic, space, epsilon=1e-3)
                    assert clouds["work"][statistic][space][index][layer] == pytest.approx(work)
    first, second = np.array(clouds["work"]["topo"]["hyper"])
    assert profile["work"]["topo"]["hyper"] == pytest.approx((first + second) / 2)
    error = profile["standard_error"]["work"]["topo"]["hyper"]
    assert error == pytest.approx(abs(first - second) / 2)
    assert profile["gromov"]["converged"]["sphere"] == [1, 1, 1]
    assert all(0 < share < 1 for share in profile["gromov"]["floor_share"]["sphere"])
    (tmp_path / "profile.json").write_text(json.dumps(profile))
    assert read_profile(tmp_path / "profile.json").as_dict() == profile


def test_it_records_what_ran():
    profile = measure(tiny_model().to(torch.bfloat16), sequences=1, length=512, points=20)
    assert profile["standard_error"] is None
    ran = {key: profile["settings"][key] for key in ("dtype", "length", "cloud_sizes")}
    assert ran == {"dtype": "bfloat16", "length": 128, "cloud_sizes": [20]}


@pytest.mark.parametrize("public", [measure_profile, GeometryCallback])
def test_public_options_are_those_of_the_config(public):
    parameters = inspect.signature(public).parameters
    settings = hashed_settings(Measure())
    assert {key: parameters[key].default for key in settings} == settings


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_random_state_are_left_alone(fails):
    model = tiny_model("gpt2").train()
    model.transformer.h[1].eval()
    if fails:
        model.transformer.h[2].mlp.c_fc.bias.data[0] = torch.inf

    def state():
        modules = [
            (module.training, len(module._forward_hooks), len(module._forward_pre_hooks))
            for module in model.modules()
        ]
        legacy = np.random.get_state()[1].tolist()  # noqa: NPY002
        return modules, torch.get_rng_state().tolist(), random.getstate(), legacy

    before = state()
    if fails:
        with pytest.raises(ValueError, match="Layer 3 of 3"):
            measure(model)
    else:
        with torch.autocast("cpu"):
            profile = measure(model)
        assert profile == measure(tiny_model("gpt2"))  # no dropout, and no autocast
    assert state() == before


def test_no_logits_cache_or_gradients_are_computed():
    model, outputs = tiny_model(), []
    model.lm_head.register_forward_hook(lambda *_: pytest.fail("computed logits"))
    model.model.register_forward_hook(lambda module, args, output: outputs.append(output))
    measure(model)
    assert [list(output.keys()) for output in outputs] == [["last_hidden_state"]] * len(outputs)
    assert not outputs[0].last_hidden_state.requires_grad


def test_a_compiled_model_is_measured_without_compiling():
    model = tiny_model()
    for block in model.model.layers:
        block.compile(backend=lambda *_: pytest.fail("compiled"))
    assert measure(model) == measure(tiny_model())


@pytest.mark.slow
def test_states_are_dropped_once_measured(monkeypatch):
    whole = measure(tiny_model(), sequences=4)
    seen, alive = [], []

    def watched(*arguments):
        alive.append(sum(states() is not None for states in seen))
        layers = capture(*arguments)
        seen.extend(map(weakref.ref, layers))
        return layers

    monkeypatch.setattr(survey, "HELD_BYTES", 1)
    monkeypatch.setattr(survey, "capture", watched)
    assert measure(tiny_model(), sequences=4) == whole
    assert len(alive) == 4 and max(alive) <= 1


@pytest.mark.slow
def test_worker_processes_give_the_same_profile(monkeypatch):
    alone = measure(tiny_model())
    monkeypatch.setattr(machine, "cores", lambda: 2)
    assert measure(tiny_model()) == alone


def test_a_degenerate_cloud_names_its_layer_and_sequence():
    model = tiny_model()
    model.model.embed_tokens.weight.data.zero_()
    with pytest.raises(ValueError, match=r"^Layer 1, sequence 1: "):
        measure(model)


def test_own_statistics_see_the_same_clouds_and_cannot_spoil_them():
    def in_place(z, h):
        h -= z
        return torch.as_tensor(h).norm(dim=1).mean()

    profile = measure(tiny_model(), statistics={"first": in_place, "second": in_place})
    for name in ("first", "second"):
        for part in (profile, profile["standard_error"]):
            assert part["work"][name]["raw"] == pytest.approx(part["work"]["shift"]["raw"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"statistics": {"own": lambda z, h: -1.0}}, "Layer 1, sequence 1: .* own returned -1.0"),
        ({"statistics": {"own": lambda z, h: np.nan}}, "returned nan"),
        ({"statistics": {"own": lambda z, h: z[0]}}, "one finite, non-negative number"),
        ({"statistics": {"own": lambda z, h: 1 / 0}}, "own raised ZeroDivisionError"),
        ({"statistics": {"topo": lambda z, h: 1}}, "cannot be named 'topo'"),
        ({"statistics": {"own": 3}}, "must be a function"),
        ({"points": 2}, "points must be at least 16"),
        ({"epsilon": 0}, "epsilon must be above 0"),
    ],
)
def test_bad_options_are_value_errors(options, message):
    with pytest.raises(ValueError, match=message):
        measure(tiny_model(layers=1), **options)


@pytest.mark.cuda
def test_a_gpu_in_bfloat16_agrees_with_the_cpu():
    on_cpu = measure(tiny_model())["work"]["shift"]["raw"]
    on_gpu = measure(tiny_model().to("cuda", torch.bfloat16))["work"]["shift"]["raw"]
    assert on_gpu == pytest.approx(on_cpu, rel=0.03)
