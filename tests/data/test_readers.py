import bz2
import csv
import gzip
import io
import json
import lzma
import re
import tracemalloc

import pyarrow
import pytest
from pyarrow import parquet

from geoalloc.data.documents import START, documents
from geoalloc.data.readers import MAX_DOCUMENT_CHARS, format_of, read_records
from geoalloc.data.settings import Data
from geoalloc.data.sources import resolve_source
from geoalloc.errors import UserError
from tests.data.corpora import prose

CELLS = ["NA", "007", "2024-01-02", "null", "1.50", 'a, "b";\n\n  c', "naïve 数据 🙂\u2028x"]


def as_jsonl(cells=CELLS):
    return "".join(json.dumps({"id": 1, "text": c}, ensure_ascii=False) + "\n" for c in cells)


def as_array(cells=CELLS, **layout):
    return json.dumps([{"id": 1, "text": cell} for cell in cells], **layout)


def xz(text):
    return lzma.compress(text.encode(), preset=0)


def as_csv(header=("id", "text"), **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *enumerate(CELLS)])
    return out.getvalue()


def as_parquet(cells, column="text"):
    out = io.BytesIO()
    parquet.write_table(pyarrow.table({column: cells}), out)
    return out.getvalue()


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


def windows(text):
    return "\ufeff\r\n" + text.replace("\n", "\r\n") + "\r\n \r\n"


@pytest.fixture
def read(tmp_path):
    def read(name, content, **settings):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        data = Data(kind="files", path=str(path), **settings)
        return [d.text for d in documents(resolve_source(data, tmp_path / "out"), data, START)]

    return read


SAME_CELLS = {
    "clean.jsonl": as_jsonl(),
    "windows.jsonl": windows(as_jsonl()),
    "blank lines.ndjson": as_jsonl().replace("}\n", "}\n\n"),
    "joined.jsonl": "\ufeff" + as_jsonl(CELLS[:2]) + "\ufeff" + as_jsonl(CELLS[2:]),
    "escaped crlf.jsonl": as_jsonl([cell.replace("\n", "\r\n") for cell in CELLS]),
    "members.json.gz": b"".join(gzip.compress(as_jsonl([cell]).encode()) for cell in CELLS),
    "frames.jsonl.zst": zstd(as_jsonl(CELLS[:2])) + zstd(as_jsonl(CELLS[2:])),
    "streams.jsonl.xz": xz(as_jsonl(CELLS[:2])) + xz(as_jsonl(CELLS[2:])),
    "array.json": as_array(),
    "indented array.json.xz": xz(windows(as_array(indent=2, ensure_ascii=False))),
    "tabs.tsv": as_csv(delimiter="\t"),
    "clean.csv": as_csv(),
    "my data [v2].CSV": windows(as_csv()),
    "old mac.csv": as_csv().replace("\n", "\r"),
    "empty rows.csv": ",\n" + as_csv() + ",\n",
    "semicolons.csv": as_csv(delimiter=";"),
    "tabs.csv": as_csv(delimiter="\t"),
    "unnamed index.csv": as_csv(header=("", "text")),
    "unnamed index, tabs.csv": as_csv(header=("", "text"), delimiter="\t"),
    "capitals.csv": as_csv(header=("ID", "Text")),
    "padded.csv": re.sub(r"(?m)^(\d|id),", r"\1, ", as_csv()),
    "packed.csv.bz2": bz2.compress(as_csv().encode()),
    "x[1].parquet": as_parquet(CELLS),
    "categories.parquet": as_parquet(pyarrow.array(CELLS).dictionary_encode()),
}


@pytest.mark.parametrize("name", SAME_CELLS)
def test_cells_are_read_as_written_however_the_file_was_saved(read, name):
    assert read(name, SAME_CELLS[name]) == CELLS


def test_the_column_can_be_chosen(read):
    assert read("a.csv", "text,body\nno,yes\n", column="body") == ["yes"]
    assert read("a.jsonl", '{"text": "no", "body": "yes"}', column="body") == ["yes"]
    assert read("a.parquet", as_parquet(["yes"], "body"), column="body") == ["yes"]


def test_an_unnamed_column_beside_a_tab_never_joins_the_text(read):
    assert read("a.csv", "\ttext\n0\tone\n1\ttwo\n") == ["one", "two"]
    assert read("a.csv", "text\t\none\tnote\n") == ["one"]


def test_a_tsv_file_is_split_at_tabs_alone(read):
    assert read("a.tsv", "text\none, two; three\n") == ["one, two; three"]


def test_an_array_may_be_longer_than_any_line(read, monkeypatch):
    monkeypatch.setattr("geoalloc.data.readers.MAX_LINE_CHARS", 50)
    assert read("a.json", as_array()) == CELLS


def test_a_column_is_refused_where_it_would_be_ignored(read):
    with pytest.raises(UserError, match=r"data\.column is set, but .*a\.dat is read as plain"):
        read("a.dat", '{"body": "a"}', column="body")


def test_text_is_cut_at_the_next_blank_line_and_the_rule_is_printed(read, caplog):
    caplog.set_level("INFO", "geoalloc")
    first, second, third = "a" * 60, "b" * 60 + "\nb", "  c"
    pieces = read("a.md", f"{first}\n\n{second}\n \n\n{third}\n", document_chars=100)
    assert pieces == [f"{first}\n\n{second}", third]
    assert "A document is a text file, cut at the next blank line every 100 char" in caplog.text


@pytest.mark.parametrize("separator", ["\n\n", "\n", " ", ""])
def test_one_large_text_file_loses_nothing_however_it_was_saved(read, separator):
    text = separator.join(line.replace(" ", "_") for line in prose(1000))
    pieces = read("book.txt", text)
    assert separator.join(piece.lstrip() for piece in pieces) == text
    assert all(4000 <= len(piece) <= 16000 for piece in pieces[:-1]) and len(pieces) > 10
    assert read("book [copy].txt", windows("\n" * 20000 + text)) == pieces
    assert read("book.txt.gz", gzip.compress(text.encode())) == pieces
    assert read("book.txt.xz", xz(text)) == pieces


@pytest.mark.parametrize(
    ("name", "content", "count"),
    [
        ("a.txt", "", 1),
        ("a.txt.zst", "", 1),
        ("a.csv", "id,text\n", 1),
        ("a.jsonl", as_jsonl(["", " \n"]), 2),
    ],
)
def test_what_holds_no_text_is_reported(read, caplog, name, content, count):
    assert read(name, content) == []
    assert re.search(f"without text.*: {count}, starting with .*{name}", caplog.text)


FAULTS = {
    "latin.txt": (b"fine\n" * 9000 + b"caf\xe9", "line 9001: this is not UTF-8"),
    "utf16.txt": ("hello".encode("utf-16-le"), "line 1: this is not UTF-8.*NUL"),
    "utf16 with a bom.txt": ("hello".encode("utf-16"), "line 1: this is not UTF-8.*0xff"),
    "utf16.csv": ("text\na".encode("utf-16-be"), "line 1: this is not UTF-8.*NUL"),
    "nul.json": ('[\n\n{"text": "a\0"}]', "line 3: this is not UTF-8.*NUL"),
    "cut letter.txt": ("a\nb\n数".encode()[:-1], "line 3: this is not UTF-8.*0xe6"),
    "latin.csv": (b"text\nfine\ncaf\xe9", "line 3: this is not UTF-8"),
    "latin.jsonl": (b'\n{"text": "caf\xe9"}', "line 2: this is not UTF-8"),
    "cut.jsonl": ('{"text": "a"}\n\n{"text": "b', "line 3: this is not JSON"),
    "list.jsonl": ('{"text": "a"}\n[{"text": "a"}]', "line 2: this is not a JSON object"),
    "lists.json": ('[{"text": "a"}]\n[{"text": "b"}]', "line 2: this is not JSON"),
    "cut.json": ('\n[\n{"text": "a"},\n{"text": "b\n', "line 4: this is not JSON"),
    "latin.json": (b'[\n{"text": "caf\xe9"}]', "line 2: this is not UTF-8"),
    "number.json": (as_array(["a", 7]), "item 2: 'text' is of type int"),
    "cut.txt.xz": (xz("some text")[:-9], "is damaged"),
    "second.txt.xz": (xz("one") + b"?" + xz("two")[1:], "is damaged"),
    "second.txt.bz2": (bz2.compress(b"one") + b"?" + bz2.compress(b"two")[1:], "is damaged"),
    "second.txt.gz": (gzip.compress(b"one") + b"?" + gzip.compress(b"two")[1:], "is damaged"),
    "number.jsonl": (as_jsonl(["a", 7]), "line 2: 'text' is of type int, not text"),
    "null.jsonl": (as_jsonl([None]), "line 1: 'text' is null"),
    "half.jsonl": ('{"text": "\\ud83d"}', "line 1: half of a"),
    "other.jsonl": ('{"body": "a"}', "line 1: expected one column 'text', found 'body'"),
    "other.csv": ("\nid,body\n1,a", "line 2: expected one column 'text', found 'id', 'body'"),
    "title.csv": ("Report,\nid,text\n1,a", "line 1: .*found 'Report'.*must be the first line"),
    "twice.csv": ("text,text\na,b", "line 1: expected one column"),
    "comma.csv": ('id,text\n1,"a\nb"\n2,c, d\n', "line 4: 3 cells under a header of 2"),
    "short.csv": ("id,text\n1\n", "line 2: 1 cells under a header of 2"),
    "quote.csv": ('id,text\n1,a\n2,"b\n3,c\n', "line 3: this is not CSV.*quote"),
    "joined.csv": ("id,text\n1,a\n\ufeffid,text\n2,b\n", "line 3: the header appears again"),
    "null.parquet": (as_parquet(["a", None]), "row 2: 'text' is null"),
    "bytes.parquet": (as_parquet([b"a"]), "row 1: 'text' is of type bytes"),
    "latin.parquet": (
        as_parquet(pyarrow.array([b"a", b"caf\xe9"]).view(pyarrow.string())),
        "row 2: this is not UTF-8",
    ),
    "other.parquet": (as_parquet(["a"], "body"), "found 'body'"),
    "cut.parquet": (as_parquet(["a"])[:-9], "is damaged"),
    "cut.txt.gz": (gzip.compress(" ".join(prose(99)).encode())[:-9], "is damaged"),
    "cut.txt.zst": (zstd(" ".join(prose(99)))[:-9], "is damaged"),
    "plain.jsonl.gz": (as_jsonl(), "is damaged, or is not what its name says"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_names_the_file_the_place_and_the_cause(read, name):
    content, message = FAULTS[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.txt.gz"])
def test_a_bad_byte_is_placed_on_its_line_wherever_the_blocks_end(read, name, ending):
    pack = gzip.compress if name.endswith(".gz") else bytes
    for shift in range(8):  # each byte of a line in turn is the last of a block
        lines = [b"text", b"x" * (62_000 + shift), *["é数".encode()] * 1000, b"caf\xe9", b"end"]
        with pytest.raises(UserError, match=r"line 1003: this is not UTF-8.*the byte 0xe9"):
            read(name, pack(ending.join(lines)))


@pytest.mark.slow
def test_a_document_may_reach_the_limit_and_no_more(read):
    longest = "a" * MAX_DOCUMENT_CHARS
    assert read("a.csv", f"text\n{longest}") == [longest]
    over = [longest + "a"]
    files = {
        "b.csv": f"text\n{longest}aa",
        "b.jsonl": as_jsonl(over),
        "b.parquet": as_parquet(over),
    }
    for name, content in files.items():
        with pytest.raises(UserError, match=rf"{name}, (line|row) \d: .* at most 10,000,000 char"):
            read(name, content)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_an_endless_line_is_refused_without_reading_it_all(name):
    class Endless(io.RawIOBase):
        served = 0

        def readable(self):
            return True

        def readinto(self, buffer):
            self.served += len(buffer)
            assert self.served < 7 * MAX_DOCUMENT_CHARS
            buffer[:] = b"a" * len(buffer)
            return len(buffer)

    with pytest.raises(UserError, match="line 1: a document may hold at most"):
        next(read_records(io.BufferedReader(Endless()), name, format_of(name), Data()))


def test_zstd_with_the_longest_window_is_read(read):
    from backports import zstd

    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    packed = packer.compress(as_jsonl().encode()) + packer.flush()
    assert packed[5] >> 3 == 31 - 10  # the frame asks for a window of 2**31 bytes
    assert read("a.jsonl.zst", packed) == CELLS


@pytest.mark.parametrize("size", [1, 2, 7, 100])
def test_an_array_is_read_as_json_loads_reads_it_wherever_its_chunks_end(size, monkeypatch):
    monkeypatch.setattr("geoalloc.data.readers.CHUNK_CHARS", size)

    def items(text):
        return list(read_records(io.BytesIO(text.encode()), "a.json", "jsonl", Data()))

    records = [
        {"text": cell, "more": [-1.5e-7, float("nan"), None, True, {"a": "]"}]} for cell in CELLS
    ]
    whole = json.dumps(records, indent=1)
    assert items(whole) == CELLS and items(" [ ] ") == items("[\n\n]\n") == []
    for broken in (
        whole[:-1],
        whole[:200],
        whole + "x",
        whole.replace("},\n {", "}\n {"),
        '[{"text": "a"},]',
    ):
        with pytest.raises(json.JSONDecodeError) as expected:
            json.loads(broken)
        with pytest.raises(UserError, match=f"line {expected.value.lineno}: this is not JSON"):
            items(broken)


@pytest.mark.slow
def test_an_array_is_not_held_in_memory(monkeypatch):
    monkeypatch.setattr("geoalloc.data.readers.MAX_LINE_CHARS", 100_000)
    file = io.BytesIO(as_array(["a" * 1000] * 30_000).encode())
    tracemalloc.start()
    count = sum(1 for _ in read_records(file, "a.json", format_of("a.json"), Data()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 30_000 and peak < 8e6


def first_record(name, content):
    return next(read_records(io.BytesIO(content), name, format_of(name), Data()))


def test_what_unpacks_past_a_limit_is_refused_before_its_first_record(monkeypatch):
    monkeypatch.setattr("geoalloc.data.compression.FREE_BYTES", 2_000_000)
    ordinary, same = prose(12_000), ["the same"] * 200_000
    assert first_record("a.jsonl.zst", zstd(as_jsonl(ordinary))) == ordinary[0]
    assert first_record("a.json", as_array(ordinary).encode()) == ordinary[0]
    assert first_record("a.json.gz", gzip.compress(as_array(ordinary).encode(), 1)) == ordinary[0]
    lines = as_jsonl(same[:1]) * len(same)
    parquet.write_table(
        pyarrow.table({"text": ["a" * 3_000_000]}), out := io.BytesIO(), compression="zstd"
    )
    bombs = {
        "a.jsonl.gz": gzip.compress(lines.encode()),
        "a.txt.zst": zstd(lines),
        "a.csv.xz": xz(lines),
    }
    for name, bomb in (bombs | {"a.parquet": out.getvalue()}).items():
        with pytest.raises(UserError, match="more than 2,000,000 bytes and to more than 100 times"):
            first_record(name, bomb)


def test_an_endless_item_of_an_array_is_refused(monkeypatch):
    monkeypatch.setattr("geoalloc.data.readers.MAX_LINE_CHARS", 1000)
    with pytest.raises(UserError, match="line 2: a document may hold at most"):
        first_record("a.json", b'[\n{"text": "' + b"a" * 5_000_000)
