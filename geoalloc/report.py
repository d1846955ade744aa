"""Compare each rule with a baseline, and fit all together: tables, figures, report.html and W&B.

Example: geoalloc report root=outputs baseline=cosine size=128m,256m seed=0,1,2

size=, protocol=, allocation= and seed= choose the runs. logger=csv leaves W&B out.
metric=NAME compares the scores of `geoalloc evaluate`, and writes report-NAME/.
table=FILE reports runs trained elsewhere: a CSV file with allocation, seed, val_loss and widths.
With it, metric= names a column, and ignore=[COLUMN,...] those that may differ within a pair.
"""

from dataclasses import fields

from geoalloc.cli.app import Verb, run
from geoalloc.commands.report import report
from geoalloc.config.report import Filters, ReportConfig

if __name__ == "__main__":
    filters = [key.name for key in fields(Filters)]
    run(Verb("report", __doc__, report, schema=ReportConfig, groups=["logger"], filters=filters))
