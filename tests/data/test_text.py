import sysconfig
from collections import Counter
from pathlib import Path

import pytest

from geoalloc.data.documents import PROBE, START, digest_of, documents, side_of
from geoalloc.data.settings import Data
from geoalloc.errors import UserError
from tests.data import corpora
from tests.data.corpora import config_for, prose, write_jsonl
from tests.resolved import probe_documents, text_of
from tests.running import make_config


@pytest.fixture(autouse=True)
def small(monkeypatch):
    corpora.shrink(monkeypatch.setattr)


def sides(texts, **settings):
    data = Data(**settings)
    return [side_of(digest_of(text, data.seed), data) for text in texts]


def test_sides_are_pinned_and_take_their_shares():
    texts = [str(n) for n in range(20_000)]
    assert Counter(sides(texts)) == {"train": 18439, "validation": 999, "probe": 562}
    assert sides(texts, seed=1) != sides(texts)
    wider = sides(texts, probe_share=0.2)
    assert [s == "validation" for s in wider] == [s == "validation" for s in sides(texts)]


@pytest.mark.slow
def test_the_fingerprint_is_pinned_and_follows_only_the_data(tmp_path):
    path = write_jsonl(tmp_path / "notes.jsonl", ["one", "two"])

    def fingerprint(*more):
        return text_of(config_for(tmp_path / "out", path, *more)).fingerprint

    assert fingerprint() == "cdc0ebd67d"
    assert (
        fingerprint("size=small", "seed=1", "train.steps=9", "data.max_tokens=99") == fingerprint()
    )
    changes = [
        "seed=1",
        "column=a",
        "document_chars=500",
        "probe_share=0.1",
        "validation_share=0.1",
    ]
    assert len({fingerprint(), *(fingerprint(f"data.{change}") for change in changes)}) == 6
    assert text_of(config_for(tmp_path / "out", path)).source.label == "notes"


@pytest.mark.slow
def test_probes_are_the_lowest_hashes_of_the_whole_corpus(tmp_path):
    texts = prose(10_000, words=10)
    for n in range(10):
        write_jsonl(tmp_path / "in" / f"{n}.jsonl", 2 * texts[n * 1000 : (n + 1) * 1000])
    probes = probe_documents(config_for(tmp_path / "out", tmp_path / "in"))
    held = [text for text, side in zip(texts, sides(texts), strict=True) if side == PROBE]
    assert probes == sorted(held, key=lambda text: digest_of(text, 0))[: len(probes)]
    assert sum(map(len, probes[:-1])) < 10_000 <= sum(map(len, probes)) < sum(map(len, held))
    assert len({texts.index(text) // 1000 for text in probes[:50]}) >= 9


def test_long_documents_do_not_crowd_out_the_rest(tmp_path):
    path = write_jsonl(tmp_path / "books.jsonl", prose(200, words=2000))
    assert len(probe_documents(config_for(tmp_path / "out", path, "data.probe_share=0.5"))) == 64


def test_stored_probes_are_not_built_again_and_damage_is_named(tmp_path, caplog):
    config = config_for(tmp_path / "out", write_jsonl(tmp_path / "a.jsonl", prose(300)))
    probes = probe_documents(config)
    caplog.clear()
    caplog.set_level("INFO", "geoalloc")
    assert probe_documents(config) == probes and not caplog.text
    (file,) = tmp_path.glob("out/text/*/probe.jsonl")
    good = file.read_bytes()
    for bad in (b"", good[:-9], good.replace(b"width", b"depth"), good.replace(b"true", b"false")):
        file.write_bytes(bad)
        with pytest.raises(UserError, match=r"probe\.jsonl is damaged.*Delete it"):
            probe_documents(config)


def test_an_empty_probe_side_names_the_fix(tmp_path):
    config = config_for(tmp_path / "out", write_jsonl(tmp_path / "a.jsonl", ["one"]))
    with pytest.raises(UserError, match=r"no document falls on the probe side.*data\.probe_share"):
        probe_documents(config)


def test_the_sample_is_documentation_and_library_code_without_tests_or_tables(tmp_path):
    config = make_config("data=sample", f"root={tmp_path}")
    source = text_of(config).source
    library = sysconfig.get_path("stdlib")
    files = [Path(part.name).relative_to(library) for part in source.parts]
    assert {"pydoc_data/topics.py", "argparse.py", "json/decoder.py"} <= set(map(str, files))
    banned = {"test", "tests", "idle_test", "site-packages", "encodings", "entities.py"}
    assert not banned & {part for file in files for part in file.parts}
    found = list(documents(source, config.data, START))
    assert any('The "assert" statement\n' in document.text for document in found)
    assert sum(len(document.text) for document in found) > 5_000_000
