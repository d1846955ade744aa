import errno
import select
import subprocess
import sys
from pathlib import Path

import pytest

from geoalloc.errors import UserError
from geoalloc.exporting.staging import staged

KINDS = pytest.mark.parametrize("folder", [True, False], ids=["folder", "file"])
WRITER = """
import sys
from pathlib import Path
from geoalloc.exporting.staging import staged
folder = sys.argv[2] == "True"
with staged(Path(sys.argv[1]), folder=folder) as partial:
    (partial / "weights" if folder else partial).write_text("theirs")
    print("writing", flush=True)
    sys.stdin.readline()
"""


def content(path):
    return path / "weights" if path.is_dir() else path


def write(target, folder, text="mine"):
    with staged(target, folder=folder) as partial:
        content(partial).write_text(text)


def writing(target, folder):
    """Another process, which publishes `target` once its input closes."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen([sys.executable, "-c", WRITER, target, str(folder)], **pipes)
    assert select.select([process.stdout], [], [], 60)[0]
    assert process.stdout.readline() == b"writing\n"
    return process


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@KINDS
@pytest.mark.parametrize("following", ["model[1]", "another"])
def test_a_killed_writer_leaves_no_target_and_the_next_clears_up(folder, following, tmp_path):
    with writing(tmp_path / "model[1]", folder) as process:
        process.kill()
    (leftover,) = names(tmp_path)
    assert leftover.endswith(".partial")
    write(tmp_path / following, folder)
    assert names(tmp_path) == [following]


@KINDS
def test_of_two_writers_the_first_to_finish_wins(folder, tmp_path):
    with writing(tmp_path / "model", folder) as process:
        write(tmp_path / "model", folder)
        assert b"something else wrote it meanwhile" in process.communicate(timeout=60)[1]
    assert content(tmp_path / "model").read_text() == "mine"
    assert names(tmp_path) == ["model"]


@KINDS
def test_a_living_writer_is_not_disturbed(folder, tmp_path):
    with writing(tmp_path / "first", folder) as process:
        write(tmp_path / "second", folder)
        process.communicate(timeout=60)
    assert process.returncode == 0
    assert content(tmp_path / "first").read_text() == "theirs"
    assert names(tmp_path) == ["first", "second"]


def test_the_releases_leftovers_are_cleared_and_nothing_else(tmp_path):
    kept = [".model.notes", ".other.ab_d1234.partial"]
    for name in (".model.ab_d1234.partial", *kept):
        (tmp_path / name / "model").mkdir(parents=True)
    write(tmp_path / "model", True)
    assert names(tmp_path) == [*kept, "model"]
    assert [names(tmp_path / name) for name in kept] == [["model"]] * 2


@KINDS
@pytest.mark.parametrize("other_is_folder", [True, False])
@pytest.mark.parametrize("hard_links", [True, False])
def test_what_appears_meanwhile_is_kept(folder, other_is_folder, hard_links, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not hard_links:
        monkeypatch.setattr(Path, "hardlink_to", unsupported)
    target = tmp_path / "model"
    with pytest.raises(UserError, match="meanwhile"), staged(target, folder=folder):
        write(target, other_is_folder, "theirs")
    assert content(target).read_text() == "theirs"
    assert names(tmp_path) == ["model"]


@KINDS
def test_the_target_has_the_usual_permissions(folder, tmp_path):
    write(tmp_path / "model", folder)
    usual = tmp_path / "usual"
    (usual.mkdir if folder else usual.touch)()
    assert (tmp_path / "model").stat().st_mode == usual.stat().st_mode
