"""Show which runs are done, running, stopped, failed or waiting, the time left and the disk used.

Example: geoalloc status root=outputs size=440m

size=, protocol=, allocation= and seed= choose the runs. It writes nothing, and disturbs no job.
"""

from dataclasses import fields

from geoalloc.cli.app import Verb, run
from geoalloc.commands.status import status
from geoalloc.config.report import Filters
from geoalloc.config.status import StatusConfig

if __name__ == "__main__":
    filters = [key.name for key in fields(Filters)]
    run(Verb("status", __doc__, all_jobs=status, schema=StatusConfig, filters=filters))
