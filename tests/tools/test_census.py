"""One family of each kind from the census. `python -m tools.census.count` runs them all."""

import subprocess
import sys
from pathlib import Path

import pytest

from geoalloc import machine
from geoalloc.probes import anatomy
from tools.census import count, oracle
from tools.census.building import build, weightless

pytestmark = pytest.mark.slow

DENSE, EXPERTS = ("agrees",) * 3, ("refused",) * 3  # its widths, `diagnose` and `calibrate`
MEASURED = {
    "opt": DENSE,
    "opt:post_norm": DENSE,
    "falcon": DENSE,
    "lfm2": DENSE,
    "gemma3": DENSE,
    "bloom": DENSE,
    "bert": DENSE,
    "granite:scaled": DENSE,
    "nemotron_h:dense": DENSE,
    "rwkv:rescaled": DENSE,
    "gemma3n_text:shared_keys": ("agrees", "agrees", "refused"),
    "xlnet": ("agrees", "refused", "refused"),
    "mixtral": EXPERTS,
    "granitemoeshared": EXPERTS,
    "gemma4_text:experts": EXPERTS,
    "deepseek_v4": EXPERTS,
}
REFUSED = {"mamba": "no FFN", "longcat_flash": "two FFNs", "prophetnet": "one to one"}


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 1)


@pytest.mark.parametrize("family", MEASURED)
def test_it_agrees_with_the_independent_computation(family):
    row = count.examine(family)
    assert row["outcome"] == "measured", row
    assert (row["widths"], row["diagnose"], row["calibrate"]) == MEASURED[family], row


@pytest.mark.parametrize("family", REFUSED)
def test_it_is_refused_with_the_reason(family):
    row = count.examine(family)
    assert row["outcome"] == "refused" and REFUSED[family] in row["note"]


@pytest.mark.parametrize("family", ["opt", "bloom", "bert", "llama4_text", "granitemoeshared"])
def test_behaviour_alone_finds_the_ffn(family, monkeypatch):
    monkeypatch.setattr(anatomy, "named_as_ffn", lambda block: [])
    model = build(family)
    assert not count.disagreement(count.measured_clouds(model), oracle.clouds(model, count.IDS))


def test_two_lists_of_blocks_give_no_widths():
    with pytest.raises(ValueError, match="several lists of blocks"):
        anatomy.built_widths(weightless("hrm_text")[1])


def test_the_census_would_notice_a_forgotten_shared_expert(monkeypatch):
    parts = anatomy.parts
    monkeypatch.setattr(anatomy, "parts", lambda m: (p for p in parts(m) if p[0] != "shared_mlp"))
    assert count.examine("granitemoeshared")["outcome"] == "wrong"


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and caps the address space")
def test_the_script_gives_a_row_for_each_family():
    command = [sys.executable, "-m", "tools.census.count", "gptj", "mamba"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    rows = [line.split(",")[:2] for line in done.stdout.splitlines()[1:]]
    assert rows == [["gptj", "measured"], ["mamba", "refused"]]
