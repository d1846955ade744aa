"""Measure a reference model: nine kinds of work, dimension and residual norm in each layer.

Example: geoalloc measure reference=smollm2_135m data=sample
"""

from geoalloc.cli.command import Command, run_verb
from geoalloc.config import Config
from geoalloc.inputs import Inputs
from geoalloc.launch import launch
from geoalloc.terminal import console


def measure(config: Config, inputs: Inputs) -> None:
    from geoalloc.figures import save_figure
    from geoalloc.reference.figures import profile_grid
    from geoalloc.reference.tables import print_profile

    stored, out = inputs.profile(config), console()
    profile = stored.ensure()
    print_profile(out, profile)
    figure = save_figure(profile_grid([profile]), stored.file("profile"))
    for name, path in {**stored.files, "Figure": figure}.items():
        out.print(f"{name}: {path}", soft_wrap=True)


def main(command: Command) -> None:
    launch(command, measure)


if __name__ == "__main__":
    run_verb("measure")
