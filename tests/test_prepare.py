import pytest

from geoalloc import machine
from geoalloc.inputs import Inputs
from geoalloc.prepare import prepare
from tests.references import SMALL_OVERRIDES, save_reference
from tests.resolved import find_profile


@pytest.mark.slow
def test_an_option_may_be_infinite(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 1)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "capped.py").write_text("def rows(z, h, cap): return min(cap, len(z))")
    config = toy.config(
        f"reference.source={save_reference(tmp_path / 'model')}",
        *("allocation=custom", "allocation.statistic=rows", *SMALL_OVERRIDES),
        *("+measure.statistics.rows._target_=capped.rows", "+measure.statistics.rows.cap=inf"),
    )
    prepare([config], Inputs())
    assert find_profile(config).work["rows"]["raw"] == [24] * 3
    assert Inputs().tokens(config).find()
