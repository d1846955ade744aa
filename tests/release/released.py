"""What the release computed, and how today's results are held against it."""

from contextlib import contextmanager

import pytest

from tests.release.usage import EXPECTED, read_json

RELEASED = read_json(EXPECTED)

ROUNDING = 1e-5  # another CPU rounds differently
GEOMETRY_ROUNDING = 1e-3  # Gromov's iterations and ratios of short distances magnify that


def assert_holds(now, released, tolerance=0.0, place="result"):
    """`now` equals `released`, except that dicts may have gained keys and a newer `format`."""
    if isinstance(released, dict):
        assert isinstance(now, dict), place
        for key, value in released.items():
            assert key in now, f"{place} has lost {key}"
            if key == "format":
                assert now[key] >= value, place
            else:
                assert_holds(now[key], value, tolerance, f"{place}.{key}")
    elif isinstance(released, list):
        assert isinstance(now, list) and len(now) == len(released), place
        for index, pair in enumerate(zip(now, released, strict=True)):
            assert_holds(*pair, tolerance, f"{place}[{index}]")
    elif isinstance(released, float):
        assert now == pytest.approx(released, rel=tolerance, abs=tolerance), place
    else:
        assert (type(now), now) == (type(released), released), place


def artefacts(folder):
    """The bytes and time of each stored result, by its path below the root."""
    root = folder / "outputs"
    return {
        path.relative_to(root).as_posix(): (path.read_bytes(), path.stat().st_mtime_ns)
        for kind in ("text", "tokens", "profiles", "runs", "revisions", "searches", "evaluations")
        for path in sorted((root / kind).rglob("*"))
        if path.is_file() and path.suffix not in (".png", ".pdf")
    }


@contextmanager
def untouched(folder, *, but=None):
    """The block writes, adds and removes no result, except under paths that contain `but`."""
    before = artefacts(folder)
    yield
    after = artefacts(folder)
    changed = {path for path in before | after if before.get(path) != after.get(path)}
    assert not {path for path in changed if not (but and but in path)}
