"""Time the training step on this machine, and check that it is right and that it fits.

geoalloc bench size=440m
geoalloc bench experiment=paper_440m
"""

from geoalloc.cli.app import Verb, run
from geoalloc.stages.bench import bench

if __name__ == "__main__":
    run(Verb("bench", __doc__, all_jobs=bench))
