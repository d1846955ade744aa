"""The user's own validation set, `data.separator`, and the warnings that name the two."""

import json
import re
import shutil

import pytest

from geoalloc.artefacts.inputs import Inputs
from geoalloc.system.errors import UserError
from tests.data import corpora
from tests.data.corpora import config_for, decoded, prose, read_all, token_files, write_jsonl
from tests.resolved import ensure_tokens, probe_documents, text_of, token_settings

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


def test_a_folder_that_would_mostly_be_left_out_is_refused(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/README.md").write_text("About this corpus.")
    (tmp_path / "in/wiki.raw").write_text("Short.")
    (tmp_path / "in/figure.png").write_bytes(bytes(9999))
    config = config_for(tmp_path / "out", tmp_path / "in")
    assert read_all(config) == ["About this corpus."]
    (tmp_path / "in/wiki.raw").write_text("\n".join(TRAIN))
    with pytest.raises(UserError, match=r"Most of the folder.*wiki\.raw.*data\.path="):
        text_of(config)
