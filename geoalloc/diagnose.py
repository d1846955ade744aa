"""Test the method's assumptions on a reference model: sensitivity, additivity and association.

Example: geoalloc diagnose reference=smollm2_135m data=sample
"""

from geoalloc.cli.command import Command, run_verb
from geoalloc.config import Config
from geoalloc.inputs import Inputs
from geoalloc.launch import launch
from geoalloc.reference.diagnosis import Diagnosing, Diagnosis
from geoalloc.terminal import console


def diagnose(config: Config, inputs: Inputs) -> None:
    from geoalloc.figures import save_figure
    from geoalloc.reference.figures import diagnostics_panels
    from geoalloc.reference.tables import print_diagnosis

    measured, out = inputs.measured_profile(config), console()
    stored = Diagnosing(measured, config.diagnose)
    with measured.reference.purging():
        profile = measured.ensure()
        diagnosis = Diagnosis(stored.ensure(), profile)
    print_diagnosis(out, diagnosis)
    figure = save_figure(diagnostics_panels([diagnosis]), stored.path.with_suffix(""))
    out.print(f"\nDiagnosis: {stored.path}\nFigure: {figure}", soft_wrap=True)


def main(command: Command) -> None:
    launch(command, diagnose)


if __name__ == "__main__":
    run_verb("diagnose")
