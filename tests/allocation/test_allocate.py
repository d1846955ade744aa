import json

import pytest

from geoalloc import schedule
from geoalloc.allocate import allocate
from geoalloc.errors import UserError
from geoalloc.inputs import Inputs
from tests.allocation.profiles import noisy_profile, stored
from tests.data.loopback_hub import loopback_hub
from tests.running import geoalloc, imported_by, make_config

PROFILE = noisy_profile()


@pytest.fixture
def arguments(tmp_path):
    return [f"root={tmp_path}", stored(tmp_path / "profile.json", PROFILE)]


def show_widths(config):
    allocate(config, Inputs())


def layer_rows(text):
    return [line.split() for line in text.splitlines() if "█" in line]


def test_the_table_at_80_columns(arguments, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    show_widths(make_config(*arguments, "allocation=topo_hyper", "size=440m"))
    text = capsys.readouterr().out
    widths = schedule(PROFILE.work["topo"]["hyper"], PROFILE.dimension, 24, 3072, 64)
    rows = layer_rows(text)
    assert [int(row[1]) for row in rows] == widths
    assert all(int(row[4]) <= int(row[1]) <= int(row[6]) for row in rows)
    assert len(rows[0][2]) > len(rows[-1][2])
    moved = sum(width - 3072 for width in widths if width > 3072) / (24 * 3072)
    assert f"This rule moves {moved:.1%}" in text
    assert "440,212,608 parameters" in text
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize("rule", ["cosine", "topo_hyper"])
def test_it_speaks_of_no_other_rule(rule, arguments, capsys):
    show_widths(make_config(*arguments, f"allocation={rule}"))
    assert "dimension_only" not in capsys.readouterr().out


@pytest.mark.parametrize("clouds", [1, 3])
def test_too_few_clouds_give_no_interval(clouds, tmp_path, capsys):
    reference = stored(tmp_path / "profile.json", noisy_profile(clouds=clouds, model="[red]x"))
    show_widths(make_config(f"root={tmp_path}", reference, "allocation=dimension_only"))
    text = capsys.readouterr().out
    assert "No interval" in text and not any("to" in row for row in layer_rows(text))
    assert "from [red]x" in text


@pytest.mark.parametrize(
    ("overrides", "heading"),
    [
        ("size.layers=22 size.width=5632", "uniform, for 22 layers of mean width 5632"),
        ("size=440m size.layers=2", "uniform, for 2 layers of mean width 3072"),
        ("size.hidden=1536", "uniform, for 12 layers of mean width 2176"),
        ("size=256m", "uniform, size 256m: 257,065,984 parameters"),
    ],
)
def test_the_heading_names_a_size_only_if_that_is_the_model(overrides, heading, arguments, capsys):
    show_widths(make_config(*arguments, *overrides.split()))
    assert capsys.readouterr().out.splitlines()[0] == heading


def written(arguments, tmp_path, *overrides):
    show_widths(make_config(*arguments, f"out={tmp_path / 'widths.json'}", *overrides))
    return json.loads((tmp_path / "widths.json").read_text())


def like(tmp_path, settings):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    return f"size.like={tmp_path / 'config.json'}"


@pytest.mark.slow
def test_any_depth_width_and_multiple_is_written_as_json(arguments, tmp_path):
    for layers, width, multiple in [(80, 28672, 256), (7, 1001, 1), (1, 10, 5)]:
        shape = [f"size.layers={layers}", f"size.width={width}", f"size.multiple={multiple}"]
        saved = written(arguments, tmp_path, "allocation=topo_hyper", *shape)
        work = PROFILE.work["topo"]["hyper"]
        assert saved.pop("widths") == schedule(work, PROFILE.dimension, layers, width, multiple)
        assert saved.pop("rule")["reference"] == "made-up"
        budget = {"layers": layers, "width": width, "multiple": multiple}
        assert saved == {"format": 1, "allocation": "topo_hyper", **budget}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "width"),
    [
        ({"num_hidden_layers": 3, "intermediate_size": 11008}, 11008),
        ({"model_type": "gpt2", "n_layer": 3, "n_embd": 768, "n_inner": None}, 3072),
        ({"num_hidden_layers": 3, "ffn_dim": 512}, 512),
        ({"text_config": {"num_hidden_layers": 3, "intermediate_size": 1024}}, 1024),
        ({"num_hidden_layers": 3, "intermediate_size": 768, "ffn_widths": [768, 512, 256]}, 512),
        ({"num_hidden_layers": 3, "intermediate_size": 768, "ffn_widths": [0, 768, 768]}, 512),
    ],
)
def test_a_transformers_config_gives_the_budget(settings, width, arguments, tmp_path, capsys):
    # 256 does not divide the default size's width, which has no bearing here.
    saved = written(arguments, tmp_path, like(tmp_path, settings), "size.multiple=256")
    assert saved["widths"] == [width] * 3
    assert "parameters" not in capsys.readouterr().out


LFM2 = {"model_type": "lfm2", "num_hidden_layers": 3, "intermediate_size": 1152}
GEMMA = {"model_type": "gemma3_text", "num_hidden_layers": 3, "intermediate_size": 1024}
GEMMA_3N = GEMMA | {"model_type": "gemma3n_text", "num_kv_shared_layers": 0}
GIANT = {"model_type": "llama", "num_hidden_layers": 3, "hidden_size": 2**16}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "width"),
    [
        (LFM2, 768),
        (LFM2 | {"block_auto_adjust_ff_dim": False}, 1152),
        ({"model_type": "falcon", "num_hidden_layers": 3}, 4 * 4544),
        ({"model_type": "gemma3", "text_config": GEMMA}, 1024),
        ({"model_type": "gemma3n", "text_config": GEMMA_3N}, 1024),
        ({"model_type": "llava", "text_config": GEMMA}, 1024),
        (GEMMA | {"intermediate_size": [768, 512, 256]}, 512),
        (GIANT | {"intermediate_size": 2**20}, 2**20),  # over 2 TB, if it had weights
    ],
)
def test_the_budget_is_of_the_widths_that_are_built(settings, width, arguments, tmp_path):
    assert written(arguments, tmp_path, like(tmp_path, settings))["widths"] == [width] * 3


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_windows_saved_is_built(encoding, arguments, tmp_path):
    (file := tmp_path / "mine.json").write_text(json.dumps(LFM2), encoding=encoding)
    assert written(arguments, tmp_path, f"size.like={file}")["widths"] == [768] * 3


@pytest.mark.slow
@pytest.mark.parametrize("widths", [[48, 32, 16], [32, 32, 32]])
def test_a_pruned_models_budget_is_of_its_weights(widths, arguments, tmp_path):
    from tests.reference.checkpoints import pruned

    pruned("llama", widths).save_pretrained(folder := tmp_path / "model")
    saved = written(arguments, tmp_path, f"size.like={folder}", "size.multiple=8")
    assert saved["widths"] == [32] * 3


@pytest.mark.slow
def test_an_unknown_family_is_taken_at_its_word_unless_code_builds_it(arguments, tmp_path):
    settings = LFM2 | {"model_type": "own"}
    assert written(arguments, tmp_path, like(tmp_path, settings))["widths"] == [1152] * 3
    settings["auto_map"] = {"AutoConfig": "own.Config"}
    with pytest.raises(UserError, match=r"reference\.trust_remote_code=true"):
        written(arguments, tmp_path, like(tmp_path, settings))


@pytest.mark.slow
def test_a_stored_profile_and_a_config_of_no_family_need_no_heavy_library(arguments, tmp_path):
    like(tmp_path, {"num_hidden_layers": 5, "intermediate_size": 1024})
    out = tmp_path / "new" / "widths.json"
    own = ["allocation=topo_hyper", f"size.like={tmp_path}", f"out={out}"]
    imported = imported_by("allocate", *arguments, *own)
    assert "rich" in imported
    assert not imported & {"torch", "transformers", "huggingface_hub", "datasets"}
    assert not imported & {"matplotlib", "ot", "ripser"}
    assert sum(json.loads(out.read_text())["widths"]) == 5 * 1024


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_hidden_layers": 3, "intermediate_size": 1000}, "set size.multiple=8"),
        ({"num_hidden_layers": 3, "intermediate_size": 64, "num_experts": 8}, "mixture of experts"),
        ({"num_layers": 3, "ffn_dim": 64, "is_encoder_decoder": True}, "encoder-decoder"),
        ({"num_hidden_layers": 3}, "intermediate_size"),
        ({"num_hidden_layers": "3", "intermediate_size": 64}, "num_hidden_layers"),
        ({"num_hidden_layers": 2, "intermediate_size": [64, 65]}, "no whole mean"),
        ({"model_type": "mixtral", "num_hidden_layers": 2}, "mixture of experts"),
        ({"model_type": "llama", "num_hidden_layers": 10**9}, "limit"),
        ([], "not a transformers config"),
    ],
)
def test_a_config_without_a_budget_is_refused(settings, message, arguments, tmp_path):
    with pytest.raises(UserError, match=message):
        written(arguments, tmp_path, like(tmp_path, settings))
    assert not (tmp_path / "widths.json").exists()


@pytest.mark.slow
def test_a_hub_id_fetches_the_config_alone_and_only_once(tmp_path):
    like(tmp_path, {"num_hidden_layers": 2, "intermediate_size": 512})
    out = tmp_path / "widths.json"
    arguments = [f"root={tmp_path / 'root'}", "size.like=owner/name", f"out={out}"]
    with loopback_hub(tmp_path, tmp_path / "home") as hub:
        geoalloc("allocate", *arguments, env=hub.env)
        fetched = {path.rpartition("/")[2] for path in hub.requests if "/resolve/" in path}
        hub.requests.clear()
        geoalloc("allocate", *arguments, "allocation=linear", env=hub.env)
    assert fetched == {"config.json"}
    assert not hub.requests
    assert json.loads(out.read_text())["widths"] == [768, 256]


def test_out_replaces_no_file_of_anothers(arguments, tmp_path):
    before = (tmp_path / "profile.json").read_bytes()
    for out, message in ((tmp_path / "profile.json", "did not write it"), (tmp_path, "a folder")):
        with pytest.raises(UserError, match=message):
            show_widths(make_config(*arguments, f"out={out}"))
    assert (tmp_path / "profile.json").read_bytes() == before


def test_training_refuses_a_borrowed_shape(toy):
    with pytest.raises(UserError, match="for allocate and search"):
        toy.train("size.like=config.json")
