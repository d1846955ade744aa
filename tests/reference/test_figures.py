import numpy as np
import pytest
from matplotlib.image import imread

from geoalloc.figures import save_figure
from geoalloc.reference.figures import profile_grid
from geoalloc.reporting.labels import profile_labels
from tests.allocation.profiles import noisy_profile, profile_of


def test_each_panel_shows_its_curve_at_unit_mean_within_its_band():
    profile = noisy_profile()
    panels = {axes.get_title(): axes for axes in profile_grid([profile]).axes}
    assert len(panels) == 9
    axes = panels["Gromov-Wasserstein, spherical"]
    clouds = np.array(profile.clouds.work["gromov"]["sphere"])
    clouds /= clouds.mean()
    depth, work = axes.lines[0].get_data()
    assert depth == pytest.approx(np.arange(1, 13) / 12)
    assert work == pytest.approx(clouds.mean(axis=0))
    top = axes.collections[0].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx((work + clouds.std(axis=0, ddof=1) / np.sqrt(8)).max())


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_odd_profiles_are_drawn(tmp_path):
    work = {"topo": {"raw": [[0, 0]]}, "mine": {"raw": [[1, 2]]}}
    profiles = [profile_of(work, [[3, 3]], model=r"_$\odd$"), noisy_profile()]
    assert profile_grid(profiles).axes[9].get_title() == "mine"
    png = save_figure(profile_grid(profiles), tmp_path / "llama-3.2")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["llama-3.2.pdf", "llama-3.2.png"]
    assert imread(png).std() > 0.05


def test_a_panel_that_spans_decades_is_logarithmic_and_says_so():
    work = {"shift": {"raw": [[1, 5000]], "sphere": [[1, 50]], "hyper": [[0, 5000]]}}
    panels = profile_grid([profile_of(work, [[3, 3]])]).axes[:3]
    assert [axes.get_yscale() for axes in panels] == ["log", "linear", "linear"]
    assert panels[0].get_title() == "Shift, raw (log scale)"


def test_labels_tell_profiles_apart():
    profiles = [
        noisy_profile(model="a", settings={"seed": 0, "points": 9, "cloud_sizes": [9]}),
        noisy_profile(model="a", settings={"seed": 1, "points": 9, "cloud_sizes": [8]}),
        noisy_profile(model="b"),
        noisy_profile(model="b"),
        noisy_profile(model="c", text="code"),
    ]
    assert profile_labels(profiles) == ["a (seed=0)", "a (seed=1)", "b #1", "b #2", "c"]
