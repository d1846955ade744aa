"""Time the training step on this machine, and check that it is right and that it fits.

geoalloc bench size=440m
geoalloc bench experiment=paper_440m
"""

from functools import partial

from geoalloc.cli.app import Verb, run
from geoalloc.cli.isolation import run_isolated
from geoalloc.commands.bench import bench

if __name__ == "__main__":
    run(Verb("bench", __doc__, all_jobs=partial(bench, apart=run_isolated)))
