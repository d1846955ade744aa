import json

import pytest

from geoalloc.allocation.measurements import read_profile
from geoalloc.errors import UserError

CURVES = {"format": 1, "work": {"topo": {"raw": [3, 1]}}, "dimension": [4, 5]}
CURVES["residual_norm"] = [1, 2]


def read(tmp_path, **changes):
    (tmp_path / "mine.json").write_text(json.dumps(CURVES | changes))
    return read_profile(tmp_path / "mine.json")


def test_a_profile_written_by_hand_needs_only_its_curves_to_be_exact(tmp_path):
    errors = {"dimension": [None, 0.1], "residual_norm": None}
    profile = read(tmp_path, revision=3, text=["a", "b"], standard_error=errors, notes="mine")
    assert (profile.model, profile.revision, profile.work) == ("mine", "3", CURVES["work"])


@pytest.mark.parametrize("dimension", [[4], [4, -1], [4, None], "45", [], [[4, 5]]])
def test_a_bad_curve_is_named(tmp_path, dimension):
    with pytest.raises(UserError, match=r"mine\.json.*(dimension|residual_norm)"):
        read(tmp_path, dimension=dimension)
