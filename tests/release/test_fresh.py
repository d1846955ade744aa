"""From the same inputs, today's code builds what the release built."""

import json
import shutil

import pytest

from tests.release import usage
from tests.release.released import GEOMETRY_ROUNDING, RELEASED, ROUNDING, artefacts, assert_holds
from tests.release.usage import STORED, only, read_json, run

pytestmark = pytest.mark.slow


def test_a_fresh_root_gets_the_released_names_tokens_profile_widths_and_losses(folder):
    shutil.rmtree(folder / "outputs")
    run(folder, "calibrate", *usage.TOY)
    run(folder, "train", *usage.RUN, "allocation=topo_hyper")

    now = artefacts(folder)
    data = {
        path: file
        for path, file in artefacts(STORED).items()
        if path.startswith(("text", "tokens"))
    }
    assert any(path.endswith(".bin") for path in data)
    for path, (content, _) in data.items():
        if path.endswith("manifest.json"):
            assert_holds(json.loads(now[path][0]), json.loads(content), place=path)
        elif path.endswith(".jsonl"):  # a line of state, which has a new format, then the documents
            assert now[path][0].splitlines()[1:] == content.splitlines()[1:], path
        else:
            assert now[path][0] == content, path

    def both(pattern):
        released = only(STORED / "outputs", pattern)
        return folder / released.relative_to(STORED), released

    for name in ("profile.json", "statistic-*.json"):
        assert_holds(*map(read_json, both(f"profiles/*/{name}")), GEOMETRY_ROUNDING, name)
    for name, keys in {"calibrate": ("layers", "fit"), "check": ("rules", "losses")}.items():
        fresh, released = map(read_json, both(f"profiles/*/{name}-*.json"))
        assert_holds(fresh, {key: released[key] for key in keys}, GEOMETRY_ROUNDING, name)
    assert_holds(*map(usage.outcome, both("runs/*/topo_hyper-*/seed0")), ROUNDING)


@pytest.mark.parametrize("family", RELEASED["first_steps"])
def test_each_family_starts_as_it_did(folder, family):
    assert_holds(usage.first_steps(folder, family), RELEASED["first_steps"][family], ROUNDING)
