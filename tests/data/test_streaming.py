import io
import json
import lzma
import re
import threading
import zipfile

import pyarrow
import pytest
from fsspec.implementations.local import LocalFileOpener
from pyarrow import parquet

from geoalloc.errors import UserError
from geoalloc.inputs import job_of
from tests.data import corpora
from tests.data.corpora import config_for, decoded, finish, prose, read_all, start, token_files
from tests.data.loopback_hub import COMMIT, loopback_hub
from tests.resolved import ensure_tokens, probe_documents, text_of, token_settings

TEXTS = prose(6000)
# The libraries' own retries would sleep for minutes before they gave up.
IMPATIENT = "import time; time.sleep = lambda seconds: None"


@pytest.fixture(autouse=True)
def small(monkeypatch, tmp_path):
    corpora.shrink(monkeypatch.setattr)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "hf")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return corpora.write_shards(tmp_path_factory.mktemp("hub") / "webtext", TEXTS, 12)


def streamed(root, path, *more):
    return config_for(root, path, *more, kind="hub")


def numbers(texts):
    return [int(text.split()[0].partition(".")[2]) for text in texts]


def test_shards_stream_whole_and_in_order(tmp_path, dataset):
    assert read_all(streamed(tmp_path, dataset)) == TEXTS


def test_probes_need_only_the_start_of_a_stream_and_no_validation(tmp_path, dataset, capsys):
    probes = probe_documents(streamed(tmp_path, dataset))
    assert len(probes) == 64 and max(numbers(probes)) < 3000
    assert int(re.findall(r"File (\d+)/12", capsys.readouterr().err)[-1]) <= 6
    assert [file.name for file in tmp_path.glob("text/*/*")] == ["probe.jsonl"]


@pytest.mark.slow
def test_the_pool_is_what_the_budget_needs_whatever_is_on_disk(tmp_path, dataset):
    short, long = (streamed(tmp_path / "a", dataset, f"train.steps={n}") for n in (10, 400))
    assert token_settings(short)["data.max_tokens"] == job_of(short).budget + 1
    first = ensure_tokens(short)
    assert first.train_windows * 16 == job_of(short).budget
    assert (
        sum(file.stat().st_size // 2 for file in first.folder.glob("train-*"))
        < 2 * job_of(short).budget
    )

    grown = ensure_tokens(long)
    assert grown.folder == first.folder and grown.train_windows * 16 == job_of(long).budget
    again = ensure_tokens(short)
    assert (again.training_rows(0, 9, 16) == first.training_rows(0, 9, 16)).all()
    assert (grown.validation_rows() == first.validation_rows()).all()

    ensure_tokens(streamed(tmp_path / "b", dataset, "train.steps=400"))
    assert token_files(tmp_path / "a") == token_files(tmp_path / "b")


def test_probes_are_the_same_whether_measuring_or_training_comes_first(tmp_path, dataset):
    ensure_tokens(streamed(tmp_path / "a", dataset))
    first, second = (probe_documents(streamed(tmp_path / name, dataset)) for name in "ab")
    assert first == second


@pytest.mark.slow
def test_a_dropped_connection_resumes_and_prepared_data_needs_no_network(tmp_path, dataset):
    arguments = corpora.overrides(tmp_path / "a", "owner/webtext", "train.steps=1200", kind="hub")

    def shards_read():
        return sorted({int(n) for n in re.findall(r"train-(\d+)-of", " ".join(hub.requests))})

    with loopback_hub(dataset, tmp_path / "home") as hub:
        hub.drops = lambda name: "train-00006" in name
        output = finish(start(arguments, IMPATIENT, hub.env), succeeds=False)
        assert "UserError: Cannot reach the hub for the dataset owner/webtext" in output
        assert not list(tmp_path.glob("a/**/*.partial"))

        hub.drops, hub.requests = lambda name: False, []
        assert "Continuing webtext" in finish(start(arguments, env=hub.env))
        assert shards_read()[0] == 5 and shards_read()[-1] < 11
        assert all(COMMIT in path for path in hub.requests if "/resolve/" in path)

        hub.requests = []
        assert finish(start(arguments, env=hub.env)).endswith("Imported:\n")
        assert hub.requests == []

    unbroken = ensure_tokens(streamed(tmp_path / "b", dataset, "train.steps=1200"))
    resumed, expected = token_files(tmp_path / "a"), token_files(tmp_path / "b")
    assert json.loads(resumed.pop("manifest.json"))["settings"]["data.source"].endswith(COMMIT)
    assert resumed == {name: data for name, data in expected.items() if name != "manifest.json"}
    assert numbers(decoded(unbroken, "train-*"))[-1] > 3500


@pytest.mark.slow
def test_a_hub_dataset_of_compressed_json_is_not_retyped(tmp_path):
    texts = [f"{1000 + n}-01-02" for n in range(2000)]
    (tmp_path / "repo").mkdir()
    lines = corpora.write_jsonl(tmp_path / "lines", texts).read_bytes()
    packed = pyarrow.compress(lines, "zstd", asbytes=True)
    (tmp_path / "repo" / "part [1].jsonl.zst").write_bytes(packed)
    (tmp_path / "repo" / "part [2].jsonl.zip").write_bytes(zipped({"a.jsonl": lines}))
    (tmp_path / "repo" / "odd.txt").write_text("left out")
    arguments = corpora.overrides(tmp_path / "a", "owner/dates", "train.steps=900", kind="hub")
    with loopback_hub(tmp_path / "repo", tmp_path / "home") as hub:
        output = finish(start(arguments, env=hub.env))
    assert re.search(r"left out: 1, such as .*odd.txt", output)
    corpus = ensure_tokens(corpora.make_config(*arguments))
    train = decoded(corpus, "train-*")
    assert len(train) > 3500 and set(train) < set(texts)


def test_csv_cells_of_a_dataset_stay_text(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "train.csv").write_text("\ufefftext\n007\nNA\n1.50\n")
    assert read_all(streamed(tmp_path / "out", tmp_path / "set")) == ["007", "NA", "1.50"]


def zipped(members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


def as_parquet(cells):
    parquet.write_table(pyarrow.table({"text": cells}), out := io.BytesIO())
    return out.getvalue()


CELLS = ["007", "2024-01-02", "a, b"]
LINES = [json.dumps({"text": cell}) + "\n" for cell in CELLS]
TSV = "text\n" + "\n".join(CELLS)
PACKED = {
    "train.json": f"[{','.join(LINES)}]".encode(),
    "train.jsonl.xz": lzma.compress("".join(LINES).encode(), preset=0),
    "train.tsv": TSV.encode(),
    "train.zip": zipped(
        {"d/": "", "d/b.jsonl": LINES[2], "d/a.jsonl": LINES[0] + LINES[1], "d/._a.jsonl": "\0"}
    ),
    "train-tables.zip": zipped({"a.tsv": TSV}),
    "train-columns.zip": zipped({"a.parquet": as_parquet(CELLS)}),
    "train.txt.zip": zipped(
        {f"{n}.txt": cell for n, cell in enumerate(CELLS)} | {"README.md": "x"}
    ),
}


@pytest.mark.parametrize("name", PACKED)
def test_arrays_archives_and_tsv_are_read_as_written(tmp_path, name):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / name).write_bytes(PACKED[name])
    assert read_all(streamed(tmp_path / "out", tmp_path / "set")) == CELLS


@pytest.mark.parametrize("packed", [False, True])
def test_a_second_format_is_never_dropped(tmp_path, packed):
    for name in ("train.jsonl", "train2.jsonl", "train3.txt"):
        corpora.write_jsonl(tmp_path / "set" / name, prose(20))
    if packed:
        members = {file.name: file.read_bytes() for file in (tmp_path / "set").iterdir()}
        (tmp_path / "zip").mkdir()
        (tmp_path / "zip/train.jsonl.zip").write_bytes(zipped(members))
    with pytest.raises(UserError, match=r"leave out \S*train3\.txt\. Use data=files"):
        read_all(streamed(tmp_path / "out", tmp_path / ("zip" if packed else "set")))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PACKED["train.zip"][:-30], "cannot be read"),
        (zipped({"a.bin": "x"}), "holds no jsonl file"),
    ],
    ids=["cut", "foreign"],
)
def test_a_useless_archive_is_named(tmp_path, content, message):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "train.jsonl.zip").write_bytes(content)
    with pytest.raises(UserError, match=rf"train\.jsonl\.zip {message}"):
        read_all(streamed(tmp_path / "out", tmp_path / "set"))


def test_odd_files_and_rows_are_read_or_reported(tmp_path, caplog):
    folder = tmp_path / "set"
    folder.mkdir()
    for name, cells in {"x1": ["one", None], "x[1]": ["two"], "y": []}.items():
        table = pyarrow.table({"text": pyarrow.array(cells, pyarrow.string())})
        parquet.write_table(table, folder / f"{name}.parquet")
    corpora.write_jsonl(folder / "z.jsonl", ["three"])
    assert read_all(streamed(tmp_path / "out", folder)) == ["one", "two"]
    assert re.search("without text.*: 2, starting with .*x1.parquet", caplog.text)
    assert re.search("left out: 1, such as .*z.jsonl", caplog.text)


def test_a_shard_of_numbers_is_not_cast_to_text(tmp_path):
    folder = corpora.write_shards(tmp_path / "set", prose(4), 2)
    last = sorted(folder.glob("*/*.parquet"))[-1]
    parquet.write_table(pyarrow.table({"text": [7]}), last)
    with pytest.raises(UserError, match=rf"{last.name}, row 1: 'text' is of type int"):
        read_all(streamed(tmp_path / "out", folder))
    before = text_of(streamed(tmp_path / "out", folder)).fingerprint
    last.write_bytes(last.read_bytes()[:-20])
    assert text_of(streamed(tmp_path / "out", folder)).fingerprint != before
    with pytest.raises(UserError, match=f"{last.name} is damaged"):
        read_all(streamed(tmp_path / "out", folder))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.column=body", "expected one column 'body', found 'text'"),
        ("data.split=test", "no split 'test'. Set data.split= to one of: train"),
        ("data.revision=v2", "data.revision is for a hub id"),
        ("data.subset=other", "plain_text.*Check data.path, data.subset"),
    ],
)
def test_a_wrong_choice_lists_the_right_ones(tmp_path, dataset, override, message):
    with pytest.raises(UserError, match=message):
        read_all(streamed(tmp_path, dataset, override))


def test_a_dataset_folder_may_not_hold_root(dataset):
    with pytest.raises(UserError, match="root lies inside the dataset"):
        text_of(streamed(dataset / "outputs", dataset))
    assert not (dataset / "outputs").exists()


def test_parquet_is_read_by_the_calling_thread_alone(tmp_path, dataset, monkeypatch):
    """A thread that is still reading when a stream is left early aborts the process at exit."""
    readers, real = set(), LocalFileOpener.read

    def read(self, *size):
        readers.add(threading.get_ident())
        return real(self, *size)

    monkeypatch.setattr(LocalFileOpener, "read", read)
    assert read_all(streamed(tmp_path, dataset)) == TEXTS
    assert readers == {threading.get_ident()}
