import pytest

from geoalloc.errors import UserError
from tests.data.corpora import config_for, decoded, prose, read_all
from tests.resolved import ensure_tokens, text_of

TEXTS, HELD = ["007", "NA", *prose(2500)], prose(30, seed=1)
KINDS = pytest.mark.parametrize("kind", ["files", "hub"])


def dataset(texts):
    from datasets import Dataset

    return Dataset.from_dict({"id": range(len(texts)), "text": texts})


@KINDS
def test_a_saved_dataset_is_read_in_order(tmp_path, kind):
    dataset(TEXTS).save_to_disk(tmp_path / "set", num_shards=3)
    assert read_all(config_for(tmp_path / "out", tmp_path / "set", kind=kind)) == TEXTS


@KINDS
def test_the_caches_of_map_are_no_rows_and_leave_the_fingerprint_alone(tmp_path, kind):
    from datasets import load_from_disk

    dataset(["one", "two"]).save_to_disk(folder := tmp_path / "set")
    config = config_for(tmp_path / "out", folder, kind=kind)
    before = text_of(config).fingerprint
    load_from_disk(folder).map(lambda row: {"text": "mapped"})
    assert read_all(config) == ["one", "two"] and text_of(config).fingerprint == before


@pytest.mark.slow
@KINDS
def test_of_saved_splits_train_is_read_and_validation_can_be_named(tmp_path, kind, caplog):
    from datasets import DatasetDict

    splits = {"test": dataset(["no"]), "train": dataset(TEXTS), "validation": dataset(HELD)}
    DatasetDict(splits).save_to_disk(folder := tmp_path / "set")
    config = config_for(tmp_path / "out", folder, kind=kind)
    assert read_all(config) == TEXTS
    setting = f"data.validation_path={folder}/validation"
    corpus = ensure_tokens(config_for(tmp_path / "out", folder, setting, kind=kind))
    assert decoded(corpus, "validation.bin") == HELD and "Warning" not in caplog.text


@KINDS
def test_the_split_named_train_wins_over_one_of_a_like_name(tmp_path, kind):
    from datasets import DatasetDict

    splits = {"train_small": dataset(["no"]), "train": dataset(["one", "two"])}
    DatasetDict(splits).save_to_disk(tmp_path / "set")
    assert read_all(config_for(tmp_path / "out", tmp_path / "set", kind=kind)) == ["one", "two"]


def test_saved_datasets_inside_a_folder_are_read_beside_its_other_files(tmp_path):
    dataset(["one", "two"]).save_to_disk(tmp_path / "in/a")
    (tmp_path / "in/b.txt").write_text("three")
    assert read_all(config_for(tmp_path / "out", tmp_path / "in")) == ["one", "two", "three"]


@KINDS
def test_a_cut_or_missing_shard_and_a_wrong_column_are_named(tmp_path, kind):
    from pyarrow import BufferReader, ipc

    dataset(TEXTS).save_to_disk(folder := tmp_path / "set", num_shards=2)
    with pytest.raises(UserError, match="expected one column 'body', found 'id', 'text'"):
        read_all(config_for(tmp_path / "out", folder, "data.column=body", kind=kind))
    last = folder / "data-00001-of-00002.arrow"
    ipc.open_stream(source := BufferReader(last.read_bytes())).read_next_batch()
    last.write_bytes(last.read_bytes()[: source.tell()])
    with pytest.raises(UserError, match=f"{last.name} is damaged"):
        read_all(config_for(tmp_path / "out", folder, kind=kind))
    last.unlink()
    with pytest.raises(UserError, match=f"{last.name} is missing"):
        read_all(config_for(tmp_path / "out", folder, kind=kind))
