import os
import re
import signal

# Set before any library reads them. Test workers share the cores, so each takes one thread.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", COLUMNS="160")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def children_get_signals():
    """`nohup` and `&` have signals ignored. A child would inherit that, but not a handler."""
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def subprocess_calls_stay_here():
    """So that tests can watch and disturb training. `geoalloc(...)` runs the real thing."""
    from geoalloc import processes

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processes, "in_subprocess", lambda function, *given: function(*given))
        yield


@pytest.fixture
def toy(tmp_path):
    from tests.toy_runs import Toy

    return Toy(tmp_path)


@pytest.fixture(autouse=True)
def messages_reach_caplog(caplog):
    from geoalloc.logs import warn_once

    warn_once.cache_clear()
    caplog.set_level("INFO", logger="geoalloc")


@pytest.fixture
def report(tmp_path, capsys, monkeypatch):
    """Report on `tmp_path`. Gives its words on one line, and the rows of deltas.csv.

    The words are those that it printed, and then those of deltas.md, without their markup.
    """
    from geoalloc.report import report as write_report
    from geoalloc.reporting.settings import ReportConfig
    from tests.reporting.sweeps import read_sheet

    def touch(figure, stem):
        stem.with_suffix(".pdf").touch()
        stem.with_suffix(".png").touch()
        return stem.with_suffix(".png")

    # Rendering would take a second a test. tests/reporting/test_formats.py does it.
    monkeypatch.setattr("geoalloc.figures.save_figure", touch)

    def run(**settings):
        write_report(config := ReportConfig(root=str(tmp_path), **settings))
        written = (config.out_path / "deltas.md").read_text()
        text = capsys.readouterr().out + re.sub(r"\\(.)|\||^#+", r"\1", written, flags=re.M)
        return " ".join(text.split()), read_sheet(config.out_path / "deltas.csv")

    return run
