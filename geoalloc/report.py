"""Compare each rule with a baseline, seed by seed, and draw every measured profile.

Example: python -m geoalloc.report root=outputs baseline=cosine
"""

from geoalloc.cli.app import Verb, run
from geoalloc.config.report import ReportConfig
from geoalloc.stages.report import write_report

if __name__ == "__main__":
    run(Verb("report", __doc__, job=write_report, schema=ReportConfig))
