"""`geoalloc diagnose`: test the method's assumptions on the reference."""

from geoalloc.artefacts.diagnosis import Diagnosing
from geoalloc.artefacts.inputs import Inputs
from geoalloc.config.root import Config
from geoalloc.stats.diagnostics import Diagnosis
from geoalloc.system.purge import one_download


@one_download()
def diagnose(config: Config, inputs: Inputs) -> None:
    from geoalloc.reporting.figures.diagnostics_figure import diagnostics_panels
    from geoalloc.reporting.figures.drawing import save_figure
    from geoalloc.reporting.tables.diagnostics_tables import print_diagnosis
    from geoalloc.reporting.tables.terminal import console

    stored = Diagnosing(inputs.measured_profile(config), config.diagnose)
    profile, out = stored.profile.ensure(), console()
    diagnosis = Diagnosis(stored.ensure(), profile)
    print_diagnosis(out, diagnosis)
    figure = save_figure(diagnostics_panels([diagnosis]), stored.path.with_suffix(""))
    out.print(f"\nDiagnosis: {stored.path}\nFigure: {figure}", soft_wrap=True)
