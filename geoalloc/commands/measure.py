"""`geoalloc measure`: a reference's profile, as tables and a figure."""

from geoalloc.artefacts.inputs import Inputs
from geoalloc.config.root import Config
from geoalloc.reporting.tables.profile_tables import print_profile
from geoalloc.reporting.tables.terminal import console


def measure(config: Config, inputs: Inputs) -> None:
    from geoalloc.reporting.figures.drawing import save_figure
    from geoalloc.reporting.figures.profile_figure import profile_grid

    stored, out = inputs.profile(config), console()
    profile = stored.ensure()
    print_profile(out, profile)
    figure = save_figure(profile_grid([profile]), stored.file("profile"))
    for name, path in {**stored.files, "Figure": figure}.items():
        out.print(f"{name}: {path}", soft_wrap=True)
