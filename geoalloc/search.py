"""Find the best FFN shape for a size, corpus and recipe, and confirm it on fresh seeds.

  geoalloc search size=128m dry_run=true
  geoalloc search size=128m
  geoalloc search size=440m hydra/launcher=slurm

Running a command again resumes it. Copies of it on several cards share the work.
"""

from functools import partial

from geoalloc.cli.app import Verb, run
from geoalloc.cli.isolation import run_isolated
from geoalloc.cli.presets import named_rules
from geoalloc.commands.search import search
from geoalloc.commands.train import train

if __name__ == "__main__":
    job = partial(train, apart=run_isolated, wait=False)
    stages = partial(search, apart=run_isolated, presets=named_rules)
    run(Verb("search", __doc__, job, stages=stages))
