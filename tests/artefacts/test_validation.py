"""The user's own validation set, `data.separator`, and the warnings that name the two."""

import json
import re
import shutil

import pytest
import yaml

from geoalloc import runs
from geoalloc.artefacts.inputs import Inputs
from geoalloc.data.doubts import warnings_of_runs
from geoalloc.data.split_names import held_out_by_name
from geoalloc.system.errors import UserError
from tests.data import corpora
from tests.data.corpora import config_for, decoded, prose, read_all, token_files, write_jsonl
from tests.resolved import ensure_tokens, probe_documents, text_of, token_settings
from tests.running import geoalloc

TRAIN, VALID = prose(600), prose(40, seed=1)
MARKER = "<|endoftext|>"


@pytest.fixture(autouse=True)
def small(monkeypatch):
    corpora.shrink(monkeypatch.setattr)


@pytest.fixture
def splits(tmp_path):
    write_jsonl(tmp_path / "wiki/train.jsonl", TRAIN)
    write_jsonl(tmp_path / "wiki/valid.jsonl", [*VALID, VALID[0]])
    return tmp_path / "wiki"


@pytest.mark.slow
@pytest.mark.parametrize(("path", "kind"), [("train.jsonl", "files"), ("", "files"), ("", "hub")])
def test_validation_is_the_users_file_in_its_order_and_the_rest_is_trained_on(
    tmp_path, splits, path, kind, caplog
):
    given = (f"data.validation_path={splits}/valid.jsonl", "data.max_tokens=1e6")
    config = config_for(tmp_path / "out", splits / path, *given, kind=kind)
    corpus = ensure_tokens(config)
    assert decoded(corpus, "validation.bin") == [*VALID, VALID[0]]
    assert sorted(decoded(corpus, "train-*") + probe_documents(config)) == sorted(TRAIN)
    assert "Warning" not in caplog.text and "no passage of 50 tokens" in caplog.text


def test_a_link_to_a_validation_file_is_not_trained_on(tmp_path, splits):
    held = (splits / "valid.jsonl").rename(tmp_path / "held.jsonl")
    (splits / "more.jsonl").symlink_to(held)
    assert read_all(config_for(tmp_path / "out", splits, f"data.validation_path={held}")) == TRAIN


@pytest.mark.slow
def test_a_dataset_can_validate_on_a_split_of_its_own(tmp_path, splits):
    config = config_for(tmp_path / "out", splits, "data.validation_split=validation", kind="hub")
    assert decoded(ensure_tokens(config), "validation.bin") == [*VALID, VALID[0]]
    with pytest.raises(UserError, match=r"no split 'dev'. Set data\.validation_split="):
        ensure_tokens(config_for(tmp_path / "out", splits, "data.validation_split=dev", kind="hub"))


def test_the_validation_set_counts_by_content_and_leaves_profiles_alone(tmp_path, splits):
    def config(*more):
        return config_for(tmp_path / "out", splits / "train.jsonl", *more)

    given = f"data.validation_path={splits}/valid.jsonl"
    before = token_settings(config(given))
    copy = shutil.copy(splits / "valid.jsonl", tmp_path / "copy.jsonl")
    assert token_settings(config(f"data.validation_path={copy}")) == before
    write_jsonl(splits / "valid.jsonl", VALID[1:])
    assert token_settings(config()) != before != token_settings(config(given))
    assert text_of(config(given)).fingerprint == text_of(config()).fingerprint


@pytest.mark.slow
def test_overlap_is_reported_again_by_every_command(tmp_path, splits, caplog):
    probes = probe_documents(config_for(tmp_path / "out", splits / "train.jsonl"))
    trained = [text for text in TRAIN if text not in probes]
    leaky = write_jsonl(tmp_path / "leaky.jsonl", VALID[:15] + trained[100:105])
    config = config_for(
        tmp_path / "out",
        splits / "train.jsonl",
        f"data.validation_path={leaky}",
        "train.val_tokens=64",
    )
    for command in (ensure_tokens, ensure_tokens, Inputs().tokens):
        caplog.clear()
        command(config)
        (share,) = re.findall(r"overlaps the training text: at least ([\d.]+)%", caplog.text)
        assert 22 < float(share) < 27 and re.search("Of those 20 documents, [45] are", caplog.text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.validation_path={}/train.jsonl", "none is left to train on"),
        ("data.validation_path={}/gone.txt", "data.validation_path=.*matches no file"),
        ("data.validation_path={}/empty.txt", "validation set holds no text"),
        ("data.validation_path={}/short.txt", "short does not fill one window"),
        ("data.validation_path={}/valid.jsonl data.validation_share=0.2", "has no effect"),
        ("data.validation_path='https://127.0.0.1/a.txt'", "never a URL"),
        ("data.validation_split=test", "is for data=hub"),
        ("data.separator=''", "is empty"),
        ("data.dtype=uint16", "is for token files"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(tmp_path, splits, setting, message):
    (splits / "empty.txt").write_text("\n")
    (splits / "short.txt").write_text("the")
    with pytest.raises(UserError, match=message):
        settings = setting.format(splits).split()
        ensure_tokens(config_for(tmp_path / "out", splits / "train.jsonl", *settings))


@pytest.mark.parametrize(
    ("names", "held"),
    [
        ("test.txt train.txt valid.txt", [0, 2]),
        ("wiki.test.raw wiki.train.raw wiki.valid.raw", [0, 2]),
        ("TinyStoriesV2-GPT4-train.txt TinyStoriesV2-GPT4-valid.txt", [1]),
        ("en/c4-train.00001-of-01024.json.gz en/c4-validation.00000-of-00008.json.gz", [1]),
        ("train/00.jsonl.zst val.jsonl.zst Dev/a.txt", [1, 2]),
        ("corpus.txt valid.txt", [1]),
        ("valid.txt", []),
        ("contest.txt interval.txt train.txt", []),
        ("dev-tools/a.rst net/test_tcp.rst transport/train.rst", []),
    ],
)
def test_names_that_mark_a_split_are_told_from_ordinary_ones(names, held):
    assert list(held_out_by_name(names.split())) == held


def stories(joiner):
    texts = [*prose(300), "\n\n".join(prose(90, seed=2)), *prose(5, seed=3)]
    return texts, joiner.join(texts) + joiner


@pytest.mark.slow
@pytest.mark.parametrize(
    ("joiner", "separator"),
    [(f"\n{MARKER}\n", MARKER), (MARKER, MARKER), ("\n\n\n", r"\n\n\n"), ("\n---\n", r"\n---\n")],
)
def test_a_separator_gives_the_tokens_of_one_file_for_each_story(
    tmp_path, joiner, separator, caplog
):
    texts, joined = stories(joiner)
    (tmp_path / "each").mkdir()
    for n, text in enumerate(texts):
        (tmp_path / "each" / f"{n:03d}.txt").write_text(text)
    (tmp_path / "all.txt").write_bytes(joined.replace("\n", "\r\n").encode("utf-8-sig"))
    ensure_tokens(config_for(tmp_path / "a", tmp_path / "each"))
    ensure_tokens(config_for(tmp_path / "b", tmp_path / "all.txt", f"data.separator='{separator}'"))
    each, together = token_files(tmp_path / "a"), token_files(tmp_path / "b")
    assert each.pop("manifest.json") != together.pop("manifest.json") and each == together
    assert "Warning" not in caplog.text and "without text" not in caplog.text


def test_a_separator_is_found_across_the_blocks_of_one_long_line(tmp_path):
    texts = ["x" * length for length in range(1, 2500)]
    (tmp_path / "a.txt").write_text(MARKER.join(texts))
    assert read_all(config_for(tmp_path, tmp_path / "a.txt", f"data.separator='{MARKER}'")) == texts


def test_a_separator_also_splits_cells(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [f"one{MARKER}", f"two\n{MARKER}\nthree"])
    config = config_for(tmp_path, path, f"data.separator='{MARKER}'")
    assert read_all(config) == ["one", "two", "three"]


@pytest.mark.parametrize(
    ("name", "content", "more", "warning"),
    [
        ("a.txt", f"One.\n{MARKER}\nTwo.", [], f"set data.separator='{MARKER}'"),
        ("a.txt", f'"One."{MARKER}Two.', [], f"set data.separator='{MARKER}'"),
        ("a.txt", "One.\n</s>\nTwo.", [], "set data.separator='</s>'"),
        ("a.jsonl", json.dumps({"text": f"One.{MARKER}"}), [], "set data.separator="),
        ("a.txt", "One.\n\nTwo.", ["data.separator=END"], "'END' is not in the part of a"),
        ("a.md", f"The token `{MARKER}` ends a text, <s>not this</s>\n", [], None),
    ],
)
def test_a_marker_that_is_read_as_text_is_named(tmp_path, name, content, more, warning, caplog):
    (tmp_path / name).write_text(content)
    for _ in range(2):  # the second command finds it remembered
        caplog.clear()
        text_of(config_for(tmp_path / "out", tmp_path / name, *more))
        assert warning in caplog.text if warning else not caplog.text


def test_a_folder_that_is_mostly_left_out_is_named_by_every_command(tmp_path, caplog):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/README.md").write_text("About this corpus.")
    (tmp_path / "in/wiki.raw").write_text("Short.")
    Inputs().tokens(config := config_for(tmp_path / "out", tmp_path / "in"))
    assert not caplog.text
    (tmp_path / "in/wiki.raw").write_text("\n".join(TRAIN))
    Inputs().tokens(config)
    assert re.search(r"Most of in is left out.*wiki\.raw.*data\.path=", caplog.text)


@pytest.mark.slow
def test_every_run_and_the_report_warn_even_of_what_the_release_left(tmp_path):
    (folder := tmp_path / "wiki").mkdir()
    for name, seed in {"train": 0, "valid": 1, "test": 2}.items():
        (folder / f"{name}.txt").write_text(f"\n\n{MARKER}\n".join(prose(900, seed)))
    arguments = corpora.overrides(tmp_path / "out", folder, "logger=csv")
    keys = (f"data.validation_path={folder}/valid.txt", f"data.separator='{MARKER}'")

    def reported():
        output = " ".join(warnings_of_runs(runs.find_runs(tmp_path / "out")))
        return [key in output for key in keys]

    trained = geoalloc("train", *arguments).output
    skipped = geoalloc("train", "-m", *arguments, "train.microbatch=4,8").output
    jobs = skipped.split("\nJob ")[1:]
    assert len(jobs) == 2 and all("Skipping" in job for job in jobs)
    assert all(output.count(key) == 1 for output in (trained, *jobs) for key in keys)

    (run,) = tmp_path.glob("out/runs/*/*/seed0")
    folder.rename(tmp_path / "away")
    assert reported() == [True, True]

    # The release wrote no warnings, and had no such key.
    (run / "data_warnings.json").unlink()
    settings = yaml.safe_load((run / "config.yaml").read_text())
    del settings["data"]["separator"]
    (run / "config.yaml").write_text(yaml.safe_dump(settings))
    assert reported() == [False, False]
    (tmp_path / "away").rename(folder)
    assert reported() == [True, True]
    (folder / "more.txt").write_text("This is now another corpus.")
    assert reported() == [False, False]
