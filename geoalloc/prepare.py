"""Build the token files and profiles that a run or an experiment needs, so that it runs offline.

geoalloc prepare data=files data.path=corpus/ size=small
geoalloc prepare experiment=paper_440m
geoalloc prepare experiment=paper_diagnostics    # fetches its models, and first gives their sizes
"""

from geoalloc.cli.app import Verb, run
from geoalloc.commands.prepare import prepare

if __name__ == "__main__":
    run(Verb("prepare", __doc__, all_jobs=prepare))
