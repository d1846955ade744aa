import os
import re

import pytest

from geoalloc.data.documents import PROBE, START, documents
from geoalloc.errors import UserError
from geoalloc.inputs import Inputs
from tests.data.corpora import config_for, prose, read_all, write_jsonl
from tests.resolved import ensure_tokens, text_of
from tests.running import make_config


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my notes [v2]"
    for name in ("b.txt", "a/deep/x.md", "c.py", ".hidden.txt", ".git/d.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    write_jsonl(folder / "a" / "rows.jsonl", ["one", "two"])
    return folder


def test_a_folder_is_read_by_name_and_says_what_it_leaves_out(tmp_path, folder, caplog):
    assert read_all(config_for(tmp_path, folder)) == ["a/deep/x.md", "one", "two", "b.txt"]
    assert re.search("unknown kinds are left out: 1, such as .*c.py", caplog.text)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("*.py", ["c.py"]), ("**/*.txt", ["b.txt"]), ("a/**", ["a/deep/x.md", "one", "two"])],
)
def test_a_glob_reads_what_it_matches(tmp_path, folder, pattern, expected):
    assert read_all(config_for(tmp_path, folder / pattern)) == expected


def test_a_glob_names_the_folders_that_it_does_not_enter(tmp_path, folder, caplog):
    assert len(read_all(config_for(tmp_path, folder / "**" / "*"))) == 5
    assert "not read" not in caplog.text
    assert read_all(config_for(tmp_path, folder / "*")) == ["b.txt", "c.py"]
    assert f"Folders that the glob matches are not read: 1, such as {folder / 'a'}." in caplog.text


def test_a_glob_reads_a_file_once_despite_a_link_back_up(tmp_path, folder):
    (folder / "a" / "up").symlink_to(folder)
    assert read_all(config_for(tmp_path, folder / "**" / "*.txt")) == ["b.txt"]


@pytest.mark.slow
def test_thousands_of_small_files(tmp_path):
    (tmp_path / "in").mkdir()
    for n in range(3000):
        (tmp_path / "in" / f"{n:04d}.txt").write_text(f"file {n}")
    assert read_all(config_for(tmp_path, tmp_path / "in")) == [f"file {n}" for n in range(3000)]


@pytest.mark.parametrize("pattern", ["", "**/*"])
def test_root_is_never_read_as_text(folder, pattern):
    (folder / "outputs").mkdir()
    config = config_for(folder / "outputs", folder / pattern)
    before = text_of(config).fingerprint
    (folder / "outputs" / "log.txt").write_text("a result")
    assert text_of(config).fingerprint == before
    assert text_of(config_for(folder / "second root", folder / pattern)).fingerprint == before
    with pytest.raises(UserError, match="also root"):
        text_of(config_for(folder, folder / pattern))


def test_links_are_followed_without_looping_and_a_broken_one_is_named(tmp_path, folder):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "linked").symlink_to(folder / "a" / "deep")
    (tmp_path / "in" / "loop").symlink_to(tmp_path / "in")
    config = config_for(tmp_path / "out", tmp_path / "in")
    assert read_all(config) == ["a/deep/x.md"]
    (tmp_path / "in" / "gone.txt").symlink_to(tmp_path / "nowhere")
    with pytest.raises(UserError, match=r"gone\.txt is a broken link"):
        read_all(config)


def test_files_count_by_content_and_not_by_place(tmp_path, folder):
    before = text_of(config_for(tmp_path, folder)).fingerprint
    moved = folder.rename(tmp_path / "moved")
    assert text_of(config_for(tmp_path, moved)).fingerprint == before
    stat = (moved / "b.txt").stat()
    (moved / "b.txt").write_text("B.txt")
    os.utime(moved / "b.txt", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert text_of(config_for(tmp_path, moved)).fingerprint != before


def test_a_file_that_changes_after_it_was_hashed_is_refused(tmp_path, folder):
    config = config_for(tmp_path, folder)
    source = text_of(config).source
    (folder / "b.txt").write_text("newer text")
    with pytest.raises(UserError, match=r"b\.txt changed while it was read"):
        list(documents(source, config.data, START))


@pytest.mark.parametrize(
    ("name", "message"), [("nowhere/*.txt", "matches no file"), ("empty", "holds no file that")]
)
def test_a_path_without_text_is_refused(tmp_path, name, message):
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=message):
        text_of(config_for(tmp_path / "out", tmp_path / name))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "path",
    ["https://me:hunter2@127.0.0.1/a.txt", "me:hunter2@127.0.0.1/a", "owner/name?token=hunter2"],
)
def test_credentials_are_refused_and_not_repeated(path):
    with pytest.raises(UserError, match="never a URL or credentials") as refusal:
        make_config("data=hub", f"data.path='{path}'")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "overrides", ["data=files", "data=sample data.path=x", "data=files data.path=x data.split=test"]
)
def test_a_setting_that_is_missing_or_would_be_ignored_is_refused(overrides):
    with pytest.raises(UserError, match=r"data\.(path|split)"):
        make_config(*overrides.split())


def test_the_next_build_clears_what_killed_ones_left(tmp_path):
    config = config_for(tmp_path / "out", write_jsonl(tmp_path / "a.jsonl", prose(300)))
    tokens = Inputs().tokens(config)
    text = tokens.text.held_out(PROBE)._path.parent
    folders = (tokens.path, tokens.path / "tokenizer", text, *tmp_path.glob("out/cache/[dm]*"))
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".train-00009.bin.0a1b2c3d.partial").touch()
    ensure_tokens(config)
    text_of(config_for(tmp_path / "out", write_jsonl(tmp_path / "b.jsonl", prose(9))))
    assert len(folders) == 5 and not list(tmp_path.glob("out/**/*.partial"))
