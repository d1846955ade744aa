import pytest

from geoalloc import schedule
from geoalloc.stages.allocate import show_widths
from tests.allocation.profiles import noisy_profile, stored
from tests.commands import geoalloc, imported_by, make_config

PROFILE = noisy_profile()


@pytest.fixture
def arguments(tmp_path):
    return [f"root={tmp_path}", stored(tmp_path / "profile.json", PROFILE)]


def layer_rows(text):
    return [line.split() for line in text.splitlines() if "█" in line]


def test_the_table_at_80_columns(arguments):
    rule = ["allocation=topo_hyper", "size=440m"]
    text = geoalloc("allocate", *arguments, *rule, env={"COLUMNS": "80"}).stdout
    widths, control = (
        schedule(work, PROFILE["dimension"], 24, 3072, 64)
        for work in (PROFILE["work"]["topo"]["hyper"], [1] * 12)
    )
    rows = layer_rows(text)
    assert [(int(row[1]), int(row[-1])) for row in rows] == list(zip(widths, control, strict=True))
    assert all(int(row[4]) <= int(row[1]) <= int(row[6]) for row in rows)
    assert len(rows[0][2]) > len(rows[-1][2])
    moved = sum(width - 3072 for width in widths if width > 3072) / (24 * 3072)
    assert f"This rule moves {moved:.1%}" in text
    assert "440,212,608 parameters" in text
    assert max(map(len, text.splitlines())) <= 80


def test_a_stored_profile_needs_no_heavy_library(arguments):
    imported = imported_by("allocate", *arguments, "allocation=topo_hyper")
    assert "rich" in imported
    assert not imported & {"torch", "transformers", "datasets", "matplotlib", "ot", "ripser"}


def test_the_control_shares_the_rules_unit_and_not_its_order(arguments, capsys):
    show_widths(
        make_config(*arguments, "allocation=topo_hyper_neurons", "allocation.order=reversed")
    )
    control = schedule([1] * 12, PROFILE["dimension"], 12, 2176, 64, width_unit="neurons")
    assert [int(row[-1]) for row in layer_rows(capsys.readouterr().out)] == control


def test_a_taper_shows_the_control_only_if_the_profile_is_there(arguments, tmp_path, capsys):
    show_widths(make_config(*arguments, "allocation=cosine"))
    assert "dimension_only, from made-up" in capsys.readouterr().out
    root = tmp_path / "fresh"
    show_widths(make_config(f"root={root}", "allocation=cosine"))
    assert "dimension_only is not shown" in capsys.readouterr().out
    show_widths(make_config(f"root={root}", "allocation=cosine", "reference.source=./typo"))
    assert "./typo does not exist" in capsys.readouterr().out
    assert not root.exists()


@pytest.mark.parametrize(("clouds", "note"), [(1, "No interval"), (3, "too narrow")])
def test_too_few_clouds_are_pointed_out(clouds, note, tmp_path, capsys):
    reference = stored(tmp_path / "profile.json", noisy_profile(clouds=clouds, model="[red]x"))
    show_widths(make_config(f"root={tmp_path}", reference, "allocation=dimension_only"))
    text = capsys.readouterr().out
    assert note in text
    assert "from [red]x" in text
