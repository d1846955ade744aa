import os
import subprocess
import sys

from geoalloc import store
from geoalloc.store import atomic_write, is_locked, locked, write_text

KILLED = """
import os, pathlib, sys
from geoalloc.store import partial_of
path = pathlib.Path(sys.argv[1])
(partial_of(path) / "inner").mkdir(parents=True)
partial_of(path).touch()
os._exit(1)
"""


def test_a_write_clears_what_killed_writers_left_and_spares_live_ones(tmp_path):
    path = tmp_path / "table[1].csv"
    subprocess.run([sys.executable, "-c", KILLED, path])
    (tmp_path / f".{path.name}.0a1b2c3d.partial").touch()  # as the first release named them
    assert len(list(tmp_path.iterdir())) == 3
    with atomic_write(path) as partial:
        partial.write_text("slow")
        write_text(path, "quick")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "slow"


def test_another_machines_file_is_spared_for_a_day(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("platform.node", lambda: "elsewhere")
        (theirs := store.partial_of(tmp_path / "file")).touch()
    assert not store.is_abandoned(theirs)
    os.utime(theirs, (0, 0))
    assert store.is_abandoned(theirs)


def test_asking_after_a_lock_writes_nothing(tmp_path):
    assert not is_locked(tmp_path, "key")
    assert not list(tmp_path.iterdir())
    with locked(tmp_path, "key"):
        assert is_locked(tmp_path, "key")
    assert not is_locked(tmp_path, "key")
