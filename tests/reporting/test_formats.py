"""The report's figures, its page, and its Markdown and LaTeX tables."""

import base64
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from geoalloc.reporting.comparisons.curves import delta_curves, loss_curves
from geoalloc.reporting.figures.sweep_figures import deltas_over_training, losses_over_training
from markdown_it import MarkdownIt

from geoalloc.figures import MOST_PANELS
from geoalloc.report import report as write_report
from geoalloc.reporting.comparison import compare
from geoalloc.reporting.figures import forest, widths_by_depth
from geoalloc.reporting.settings import ReportConfig
from geoalloc.runs import find_runs, read_metrics
from tests.allocation.profiles import noisy_profile, stored
from tests.reporting.sweeps import read_sheet, write_run, write_seeds

UNIFORM = [3.1, 5.1, 4.2]
NAMES = [
    "<script>alert(1)</script> &amp;",
    r"$\frac{$ 100% #1 ~^ a--b",
    "=1+1",
    "-early",
    "[x](y) | *b* `c`",
    "_a_",
    "1. first",
]
RULE = {"reference": "<b>gpt2", "width_unit": "neurons", "smoothing": 0.08}


class Page(HTMLParser):
    """The text of each kind of element, and the attributes of each."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        if self.elements and text.strip():
            self.texts.append((self.elements[-1][0], text.strip()))


def comparisons(root):
    return compare(find_runs(root), [], ReportConfig(root=str(root)))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    write_seeds(root, "uniform", UNIFORM)
    write_seeds(root, "good", [2.1, 4.11, 3.19], rule=RULE, widths=[40, 8])
    for name in NAMES:
        write_seeds(root, name, [3.0, 4.9, 3.6])
    write_seeds(root, "uniform", UNIFORM, size="$x^$ & co", parameters=2000)
    write_seeds(root, "good", UNIFORM[:1], rule=RULE, size="$x^$ & co", parameters=2000)
    stored(root / "profiles/model/profile.json", noisy_profile(0))
    write_report(ReportConfig(root=str(root)))
    return root / "report"


@pytest.mark.slow
def test_the_page_holds_its_figures_and_fetches_nothing(written):
    page = Page((written / "report.html").read_text())
    links = [own[key] for _, own in page.elements for key in ("src", "href") if key in own]
    assert all(link.startswith("data:") for link in links)
    images = [
        base64.b64decode(own["src"].split(",")[1]) for tag, own in page.elements if tag == "img"
    ]
    names = ("forest", "widths", "delta_curves", "loss_curves", "profiles")
    assert images == [(written / f"{name}.png").read_bytes() for name in names]
    assert all(image.startswith(b"\x89PNG") for image in images)
    assert all((written / f"{name}.pdf").read_bytes().startswith(b"%PDF") for name in names)
    assert ("code", "geoalloc diagnose") in page.texts


def test_the_page_gives_verdicts_and_the_settings_behind_the_widths(written):
    texts = Page((written / "report.html").read_text()).texts
    assert any(text.startswith("good is better than uniform, by 1.0000") for _, text in texts)
    for setting in ("reference=<b>gpt2", "width_unit=neurons", "smoothing=0.08", "train.lr=0.001"):
        assert ("code", setting) in texts
    assert ("td", "40 8") in texts


def test_names_stay_text_in_html_and_markdown(written):
    rendered = MarkdownIt().enable("table").render((written / "deltas.md").read_text())
    for html, cell in (((written / "report.html").read_text(), "th"), (rendered, "td")):
        page = Page(html)
        assert not {"script", "b", "em", "a", "ol"} & {tag for tag, _ in page.elements}
        for name in NAMES:
            assert (cell, name) in page.texts
            assert any(text.startswith(f"{name} against uniform") for _, text in page.texts)
        assert ("td", "-0.9572 to +0.3572") in page.texts


def test_names_stay_text_in_csv_and_numbers_stay_numbers(written):
    for sheet in ("deltas.csv", "runs.csv"):
        names = {row["allocation"] for row in read_sheet(written / sheet)}
        assert names >= {"'=1+1", "'-early", NAMES[0], NAMES[4]}
    assert float(read_sheet(written / "deltas.csv")[1]["delta"]) == pytest.approx(-0.3)


def test_names_stay_text_in_latex(written):
    tex = (written / "deltas.tex").read_text()
    assert tex.isascii()
    assert r"good & 3 & 3.1333 $\pm$ 1.0062 & 22.95 & $-$1.0000 & " in tex
    assert (
        r"\$\textbackslash{}frac\{\$ 100\% \#1 \textasciitilde{}\textasciicircum{} a-{}-b &" in tex
    )
    assert "\n{[}x{]}(y) \\textbar{} {*}b{*}" in tex  # after \\, a bare [ would open a length


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(written):
    preamble = r"\documentclass{article}\usepackage{booktabs}"
    (written / "paper.tex").write_text(preamble + r"\begin{document}\input{deltas}\end{document}")
    command = ["pdflatex", "-interaction=nonstopmode", "paper.tex"]
    process = subprocess.run(command, cwd=written, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout


def test_the_forest_puts_a_rules_sizes_together_with_each_seed_on_its_row(tmp_path):
    for size, parameters, shift in (("tiny", 1, 0), ("small", 2, 1)):
        shape = {"size": size, "parameters": parameters}
        write_seeds(tmp_path, "uniform", UNIFORM, **shape)
        write_seeds(tmp_path, "cosine", [3.0 + shift, 4.9 + shift, 3.6 + shift], **shape)
        write_seeds(tmp_path, "linear", ["diverged"], **shape)
    (axes,) = forest(comparisons(tmp_path)).axes
    assert [(text.get_position()[1], text.get_text()) for text in axes.texts] == [
        *[
            (0, "cosine"),
            (0, "tiny, n = 3: not resolved"),
            (1, "cosine"),
            (1, "small, n = 3: worse"),
        ],
        *[(2.5, "linear †"), (2.5, "tiny, no pairs"), (3.5, "linear †"), (3.5, "small, no pairs")],
    ]
    assert "† diverged runs are left out" in axes.get_xlabel()
    *_, mean, seeds = axes.lines
    assert mean.get_xydata() == pytest.approx(np.array([[0.7, 1]]))
    assert seeds.get_xdata() == pytest.approx([0.9, 0.8, 0.4])
    *_, t, normal = (bars.get_segments()[0] for bars in axes.collections)
    assert t == pytest.approx(np.array([[0.042759, 1], [1.357241, 1]]), abs=1e-6)
    assert normal == pytest.approx(np.array([[0.400605, 0.73], [0.999395, 0.73]]), abs=1e-6)
    *_, t_width, normal_width = (bars.get_linewidth()[0] for bars in axes.collections)
    assert t_width > 3 * normal_width
    low, high = axes.get_xlim()
    assert low < -0.957 < 1.357 < high


def test_a_variants_number_means_the_same_settings_at_every_size(tmp_path):
    for size, fingerprints in (("tiny", "ab"), ("small", "dc")):
        write_seeds(tmp_path, "uniform", UNIFORM, size=size)
        for reference, variant in zip(("gpt2", "smol"), fingerprints, strict=True):
            rule = {"reference": reference, "size.multiple": len(size)}
            write_run(tmp_path, "topo", 0, 3.0, size=size, rule=rule, variant=variant)
    write_seeds(tmp_path, "uniform", UNIFORM, size="wide")
    write_run(tmp_path, "topo", 0, 3.0, size="wide", rule={"reference": "smol"})
    (axes,) = forest(comparisons(tmp_path)).axes
    names = [text.get_text() for text in axes.texts[::2]]
    assert names == ["topo #1 (reference=gpt2)"] * 2 + ["topo #2 (reference=smol)"] * 3


def test_a_curve_keeps_the_same_seeds_at_every_point(tmp_path):
    write_run(tmp_path, "uniform", 0, 3.0, checks={2: 9.0, 4: 5.0, 10: 3.0})
    write_run(tmp_path, "uniform", 1, 4.0, checks={4: 6.0, 10: 4.0})
    write_run(tmp_path, "cosine", 0, 3.0, checks={2: 1.0, 4: 5.5, 10: 2.5})
    write_run(tmp_path, "cosine", 1, 4.0, checks={2: 1.0, 4: 7.5, 10: 4.0})
    write_run(tmp_path, "cosine", 2, 9.0, checks={4: 0.0, 10: 0.0})  # has no partner
    (comparison,) = comparisons(tmp_path)
    (curve,), notes = delta_curves(comparison)
    assert not notes
    assert curve.margin == pytest.approx([12.7062 * 0.5, 12.7062 * 0.25])  # t, at two seeds
    (axes,) = deltas_over_training([comparison], {comparison.id: [curve]}).axes
    assert axes.lines[0].get_xydata().tolist() == [[40, 1.0], [100, -0.25]]
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(7.3531)
    (axes,) = losses_over_training([comparison], {comparison.id: loss_curves(comparison)}).axes
    assert [line.get_ydata().tolist() for line in axes.lines] == [[5.5, 3.5], [1.0, 6.5, 3.25]]


def test_surplus_rows_of_the_forest_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr("geoalloc.reporting.figures.forest_figure.MOST_LINES", 2)
    for name in ("uniform", "a", "b", "c"):
        write_seeds(tmp_path, name, UNIFORM)
    (axes,) = forest(comparisons(tmp_path)).axes
    assert [text.get_text() for text in axes.texts[::2]] == ["a", "b"]
    assert "1 more rows are left out" in axes.get_xlabel()


def test_a_run_without_checks_costs_its_rule_only_the_curve(tmp_path):
    write_seeds(tmp_path, "uniform", UNIFORM)
    write_seeds(tmp_path, "linear", UNIFORM)
    (write_run(tmp_path, "cosine", 0, 3.0) / "metrics.csv").unlink()
    (curve,), (note,) = delta_curves(*comparisons(tmp_path))
    assert curve.row.name == "linear"
    assert note.startswith("cosine has no curve.")
    assert "metrics.csv" in note


@pytest.mark.parametrize(
    "content",
    [
        "tokens,val_loss,lr\n10,,1\n20,3.5,1\n30,nan,1\n40,2.",
        "\ufefftokens,val_loss,lr\r\n10,,1\r\n\r\n20,3.5,1",
        '"tokens","val_loss","lr"\n"10","","1"\n"2E+01","3.5","1"\n',
    ],
)
def test_checks_are_read_from_a_growing_or_resaved_file(content, tmp_path):
    (tmp_path / "metrics.csv").write_bytes(content.encode())
    assert read_metrics(tmp_path).checks == {20: 3.5}


@pytest.mark.slow
def test_widths_share_a_panel_across_protocols_and_surplus_panels_are_counted(tmp_path):
    for rate in (1, 2):
        write_run(tmp_path, "uniform", 0, 3.0, widths=[24, 24], settings={"train.lr": rate})
        write_run(tmp_path, "cosine", 0, 3.0, widths=[32, 16], settings={"train.lr": rate})
    (axes,) = widths_by_depth(comparisons(tmp_path)).axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["uniform", "cosine"]
    assert axes.lines[1].get_xydata().tolist() == [[1, 32], [2, 16]]
    for size in range(MOST_PANELS + 1):
        write_run(tmp_path, "uniform", 0, 3.0, size=f"size{size}")
    figure = widths_by_depth(comparisons(tmp_path))
    assert len(figure.axes) == MOST_PANELS
    assert figure.texts[0].get_text().startswith("2 more panels are left out")
