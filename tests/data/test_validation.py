"""The user's own validation set, `data.separator` and markers."""

import json
import random
import re
import shutil

import pytest

from geoalloc.errors import UserError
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
    assert "Warning" not in caplog.text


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


def validated_on(tmp_path, train, validation, *more):
    held = write_jsonl(tmp_path / "held.jsonl", validation)
    path = write_jsonl(tmp_path / "a.jsonl", train)
    return config_for(tmp_path / "out", path, f"data.validation_path={held}", *more)


def test_a_validation_set_that_is_trained_on_stops_every_command_until_allowed(tmp_path):
    leaky = VALID[:15] + [f"Quoted: {text}" for text in TRAIN[100:106]]
    refused = validated_on(tmp_path, TRAIN, leaky)
    for _ in range(2):  # the second time, the tokens are stored
        with pytest.raises(UserError, match=r"At least [12]\d\.\d% of.*data\.allow_overlap=true"):
            ensure_tokens(refused)
        allowed = validated_on(tmp_path, TRAIN, leaky, "data.allow_overlap=true")
        assert decoded(ensure_tokens(allowed), "validation.bin") == leaky
    assert token_settings(allowed) == token_settings(refused)


def test_a_small_overlap_passes_unless_it_is_what_is_scored(tmp_path):
    validation = [TRAIN[7], *VALID]
    assert ensure_tokens(validated_on(tmp_path, TRAIN, validation)).validation_windows > 100
    with pytest.raises(UserError, match="of the scored part is also trained on"):
        ensure_tokens(validated_on(tmp_path, TRAIN, validation, "train.val_tokens=64"))


def test_shared_boilerplate_is_no_leak(tmp_path, caplog):
    (licence,) = prose(1, seed=9, words=150)
    train, validation = ([f"{licence}\n{text}" for text in its] for its in (TRAIN, VALID))
    corpus = ensure_tokens(validated_on(tmp_path, train, validation))
    assert decoded(corpus, "validation.bin") == validation and "overlaps" not in caplog.text


def articles_in(corpus, pattern):
    return set(re.split(r"\n+", "\n".join(decoded(corpus, pattern))))


@pytest.mark.parametrize("gap", ["\n\n", "\n"])
def test_an_article_that_occurs_twice_is_not_both_validated_and_trained_on(tmp_path, gap):
    articles = prose(1500)
    order = random.Random(0).sample(twice := articles + articles[::10], len(twice))
    (path := tmp_path / "a.txt").write_text(gap.join(order))
    config = config_for(tmp_path / "out", path, fine := "data.document_chars=1000")
    corpus = ensure_tokens(config)
    held = articles_in(corpus, "validation.bin")
    assert not held & articles_in(corpus, "train-*")
    allowed = config_for(tmp_path / "out", path, fine, "data.allow_overlap=true")
    before = ensure_tokens(allowed)
    assert held == articles_in(before, "validation.bin")
    assert len(held & articles_in(before, "train-*")) > 5
    assert articles_in(corpus, "train-*") == articles_in(before, "train-*") - held
    assert token_settings(config) == token_settings(allowed) | {"data.repeats": "removed"}


@pytest.mark.parametrize("copies", ["short lines", "a table"])
def test_other_repeats_are_not_both_validated_and_trained_on(tmp_path, copies):
    lines = prose(9000, words=12) if copies == "short lines" else prose(1500)
    (tmp_path / "in").mkdir()
    if copies == "a table":
        write_jsonl(tmp_path / "in/a.jsonl", lines)
    else:
        lines = random.Random(0).sample(twice := lines + lines[::10], len(twice))
    (tmp_path / "in/a.txt").write_text("\n\n".join(lines))
    corpus = ensure_tokens(config_for(tmp_path / "out", tmp_path / "in"))
    shared = articles_in(corpus, "validation.bin") & articles_in(corpus, "train-*")
    assert not [line for line in shared if len(line) >= 30]


def test_a_chat_is_not_cut_at_its_turns(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", chats := ["Why?<|im_end|>So.<|im_end|>"])
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    assert read_all(config_for(tmp_path / "out", path, f"size.tokenizer={tmp_path}")) == chats


def test_plain_text_that_repeats_only_boilerplate_keeps_its_protocol(tmp_path):
    (licence,) = prose(1, seed=9)
    (path := tmp_path / "a.txt").write_text(f"\n\n{licence}\n\n".join(prose(1500)))
    assert ensure_tokens(config_for(tmp_path / "out", path)).folder.name == "a-bpe-b11553851b"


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
    ("name", "content", "documents"),
    [
        ("a.txt", f"One.\n{MARKER}\nTwo.", ["One.", "Two."]),
        ("a.txt", f'"One."{MARKER}Two.', ['"One."', "Two."]),
        ("a.txt", f"one {MARKER} " * 10, ["one", *[" one"] * 9]),
        ("a.txt", f"one {MARKER} " * 2 + "x", None),
        ("a.txt", "One.\n</s>\nTwo.", ["One.", "Two."]),
        ("a.txt", "One<|eot|>Two.", ["One", "Two."]),
        ("a.jsonl", json.dumps({"text": f"One.{MARKER}"}), ["One."]),
        ("a.md", f"The token `{MARKER}` ends a text, <s>not this</s>", None),
    ],
)
def test_a_marker_ends_a_document_unless_it_is_talked_about(tmp_path, name, content, documents):
    (tmp_path / name).write_text(content)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<|eot|>"}')
    config = config_for(tmp_path / "out", tmp_path / name, f"size.tokenizer={tmp_path}")
    for _ in range(2):  # the second command finds it remembered
        assert read_all(config) == (documents or [content])


def test_stories_between_markers_start_a_protocol_of_their_own(tmp_path):
    (path := tmp_path / "a.txt").write_text(f"\n{MARKER}\n".join(TRAIN))
    found, named, kept = (
        config_for(tmp_path / "out", path, *more)
        for more in ([], [f"data.separator='{MARKER}'"], ["data.separator=none"])
    )
    assert MARKER in decoded(ensure_tokens(kept), "train-*")[0]
    corpus = ensure_tokens(found)
    stored = decoded(corpus, "*.bin") + probe_documents(found)
    assert sorted(stored) == sorted(TRAIN)
    assert token_settings(found) == token_settings(named) != token_settings(kept)
    assert "data.separator" not in token_settings(kept)


def test_a_marker_late_in_a_long_file_is_found(tmp_path):
    (path := tmp_path / "a.txt").write_text("Words.\n" * 300_000 + f"{MARKER}\nThe end.")
    assert read_all(config_for(tmp_path / "out", path))[-1] == "The end."


def test_a_separator_that_is_absent_or_leaves_a_marker_is_refused(tmp_path):
    (path := tmp_path / "a.txt").write_text("\n---\n".join(text + MARKER for text in TRAIN))
    with pytest.raises(UserError, match="'END' is nowhere in a"):
        text_of(config_for(tmp_path / "out", path, "data.separator=END"))
    with pytest.raises(UserError, match=r"Many documents of a hold <\|endoftext"):
        ensure_tokens(config_for(tmp_path / "out", path, "data.separator='---'"))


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
