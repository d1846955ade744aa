"""The report's page, and its Markdown and LaTeX tables."""

import base64
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from geoalloc.report import report as write_report
from geoalloc.reporting.settings import ReportConfig
from geoalloc.runs import read_metrics
from tests.allocation.profiles import noisy_profile, stored
from tests.reporting.sweeps import read_sheet, write_seeds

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
    names = ("forest", "delta_curves", "widths", "loss_curves", "profiles")
    assert images == [(written / f"{name}.png").read_bytes() for name in names]
    assert all(image.startswith(b"\x89PNG") for image in images)
    assert all((written / f"{name}.pdf").read_bytes().startswith(b"%PDF") for name in names)


def test_the_page_opens_on_the_answer_and_folds_the_details(written):
    page = Page((written / "report.html").read_text())
    tags = [tag for tag, _ in page.elements]
    order = [tags.index(tag) for tag in ("h1", "p", "pre", "img", "table", "h2", "details")]
    assert order == sorted(order)
    assert not any("open" in own for tag, own in page.elements if tag == "details")
    assert ("td", "reference=<b>gpt2, width_unit=neurons, smoothing=0.08") in page.texts
    assert ("td", "40 8") in page.texts
    assert any(text.startswith("Protocol: train.lr=0.001") for _, text in page.texts)


def test_names_stay_text_in_html_and_markdown(written):
    rendered = MarkdownIt().enable("table").render((written / "deltas.md").read_text())
    for html in ((written / "report.html").read_text(), rendered):
        page = Page(html)
        assert not {"script", "b", "em", "a", "ol"} & {tag for tag, _ in page.elements}
        for name in NAMES:
            assert ("td", name) in page.texts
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
    process = subprocess.run(command, cwd=written, capture_output=True, text=True, timeout=60)
    assert process.returncode == 0, process.stdout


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
