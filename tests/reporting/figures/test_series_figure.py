import numpy as np
import pytest
from geoalloc.reporting.comparisons.curves import loss_curves

from geoalloc.figures import save_figure
from geoalloc.reporting.comparison import compare
from geoalloc.reporting.figures import across_protocols
from geoalloc.reporting.series import find_series
from geoalloc.reporting.settings import ReportConfig
from geoalloc.runs import find_runs
from tests.reporting.sweeps import write_seeds


@pytest.mark.slow
def test_loss_and_delta_are_drawn_against_the_rate(tmp_path):
    for rate, loss in ((0.01, 3.0), (0.001, 4.0)):
        write_seeds(tmp_path, "uniform", [loss, loss + 1], settings={"train.lr": rate})
        write_seeds(tmp_path, r"$\frac{$", [loss - 0.1, loss + 0.7], settings={"train.lr": rate})
    comparisons = compare(find_runs(tmp_path), [], ReportConfig(root=str(tmp_path)))
    curves = {each.id: loss_curves(each) for each in comparisons}
    figure = across_protocols(find_series(comparisons), curves)
    losses, deltas, training = figure.axes[0].child_axes
    assert losses.lines[0].get_xydata().tolist() == [[0.001, 4.5], [0.01, 3.5]]
    assert losses.lines[-1].get_xydata().tolist() == [[0.01, 3.5]]  # the star
    assert deltas.lines[1].get_ydata() == pytest.approx([-0.2, -0.2])
    bar = deltas.collections[0].get_segments()[0]
    assert bar == pytest.approx(np.array([[0.001, -1.47062], [0.001, 1.07062]]), abs=1e-5)
    assert [line.get_ydata()[-1] for line in training.lines] == [4.5, 3.5]
    assert save_figure(figure, tmp_path / "across").stat().st_size
