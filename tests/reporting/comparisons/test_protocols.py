import pytest

from tests.reporting.sweeps import read_sheet, write_run


@pytest.mark.parametrize(
    ("paths", "names", "label"),
    [
        (["/data/stories", "/data/wiki"], ["stories", "wiki"], "data.path=/data/stories"),
        (["old/text", "new/text"], ["old/text", "new/text"], "data.path=old/text"),
        (["text", "text"], ["text aaa", "text bbb"], "data.source=aaa"),
    ],
)
def test_corpora_are_told_apart_by_name(paths, names, label, tmp_path, report):
    for source, path in zip(("aaa", "bbb"), paths, strict=True):
        folder = write_run(tmp_path, "uniform", 0, 3.0, settings={"data.source": source})
        (folder / "config.yaml").write_text(f"data:\n  path: {path}\n")
    text, rows = report()
    assert all(f"Size tiny, corpus {name}, protocol" in text for name in names)
    assert label in [row["protocol_label"] for row in rows]
    assert "measured on different tokens" in text


def test_the_validation_tokens_shown_are_those_used(tmp_path, report):
    write_run(tmp_path, "uniform", 0, 3.0, settings={"train.val_tokens": 5e6}, val_tokens=4096)
    report()
    page = (tmp_path / "report/report.html").read_text()
    assert "train.val_tokens=4096 (of 5000000 asked for)" in page
    assert read_sheet(tmp_path / "report/runs.csv")[0]["val_tokens"] == "4096"
