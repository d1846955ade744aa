"""Files that are named for a split, as text and as tokens."""

import pytest

from geoalloc.errors import UserError
from tests.data.corpora import config_for, decoded, prose
from tests.resolved import ensure_tokens, probe_documents, text_of, token_settings


def test_valid_validates_and_test_is_not_read(tmp_path):
    texts = {"train": prose(3000), "valid": prose(40, seed=1), "test": prose(40, seed=2)}
    (folder := tmp_path / "wiki").mkdir()
    for name, its in texts.items():
        (folder / f"{name}.txt").write_text("\n\n".join(its))
    config = config_for(tmp_path / "out", folder)
    corpus = ensure_tokens(config)
    assert "\n\n".join(decoded(corpus, "validation.bin")).split("\n\n") == texts["valid"]
    pieces = decoded(corpus, "train-*") + probe_documents(config)
    assert sorted("\n\n".join(pieces).split("\n\n")) == sorted(texts["train"])
    by_hand = config_for(
        tmp_path / "out", folder / "train.txt", f"data.validation_path={folder}/valid.txt"
    )
    assert token_settings(by_hand) == token_settings(config)
    with pytest.raises(UserError, match=r"data\.validation_share has no effect"):
        text_of(config_for(tmp_path / "out", folder, "data.validation_share=0.2"))


@pytest.fixture
def sort(tmp_path):
    """Gives the training and the validation files. A name ends in `*` for the kind's suffix."""

    def sort(names, kind, *more):
        suffix = ".txt" if kind == "files" else ".bin"
        for name in names.split():
            path = tmp_path / "in" / name.replace("*", suffix)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("0" * (1000 if "big" in name else 2))
        more = (*more, f"size.tokenizer={tmp_path}")
        source = text_of(config_for(tmp_path / "out", tmp_path / "in", *more, kind=kind)).source
        return tuple(
            " ".join(str(f.path.relative_to(tmp_path / "in")) for f in files).replace(suffix, "*")
            for files in (source.files, source.validation.files if source.validation else ())
        )

    return sort


@pytest.mark.parametrize("kind", ["files", "tokens"])
@pytest.mark.parametrize(
    ("train", "validation", "unread"),
    [
        ("train*", "holdout*", "test*"),
        ("train*", "", "test*"),
        ("pretrain*", "valid*", "test*"),
        ("trn*", "val*", "tst* testa*"),
        ("wiki.train*", "wiki.dev*", "wiki.test*"),
        ("TinyStoriesV2-GPT4-train*", "TinyStoriesV2-GPT4-valid*", ""),
        ("wikiTrain*", "wikiValid*", "wikiTest*"),
        ("trainset*", "devset*", "testset*"),
        ("en/c4-train.00001-of-01024*", "en/c4-validation.00000-of-00008*", ""),
        ("train/00*", "Dev/a* val*", ""),
        ("train/dev/a* train/unit_test*", "val/train_times*", "test/docs/train*"),
        ("test/train* web/train*", "test/val* web/val*", ""),
        ("README* train*", "val*", ""),
        ("code/dev_blogs* web/dev_blogs*", "", ""),
        ("contest* interval* train*", "", ""),
        ("valid*", "", ""),
    ],
)
def test_text_and_tokens_are_sorted_alike(sort, kind, train, validation, unread):
    assert sort(f"{train} {validation} {unread}", kind) == (train, validation)


@pytest.mark.parametrize(
    ("train", "validation"),
    [
        ("web_000* web_001*", "web_val*"),
        ("my_test_000* my_test_001*", "my_test_val*"),
        ("dev/data/000*", "dev/data/val*"),
    ],
)
def test_tokens_need_no_file_named_for_training(sort, train, validation):
    assert sort(f"{train} {validation}", "tokens") == (train, validation)


@pytest.mark.parametrize(
    "names",
    [
        "a.rst dev/b.rst test.rst validation.md",
        "big.md evaluation.md testing.md training.md",
        "big* dev-tools/a* net/test_tcp* transport/train*",
    ],
)
def test_prose_that_has_such_words_in_its_names_is_one_corpus(sort, names):
    assert sort(names, "files") == (names, "")


@pytest.mark.parametrize(
    ("train", "validation", "kind"),
    [
        ("big* train*", "val*", "files"),
        ("train*", "web_dev_blogs*", "files"),
        ("a*", "dev_b*", "tokens"),
    ],
)
def test_a_doubt_is_a_stop_that_one_setting_settles(sort, train, validation, kind):
    names = f"{train} {validation}"
    with pytest.raises(UserError, match=r"unclear whether .*data\.split_by_name=true"):
        sort(names, kind)
    assert sort(names, kind, "data.split_by_name=true") == (train, validation)
    assert sort(names, kind, "data.split_by_name=false") == (names, "")
