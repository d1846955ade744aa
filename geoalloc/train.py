"""Train one rule, size and seed, building the data and the reference's profile on first need.

  geoalloc train allocation=topo_hyper size=440m seed=3
  geoalloc train -m allocation=uniform,cosine,topo_hyper size=128m,256m seed=0,1,2
  geoalloc train -m experiment=paper_440m dry_run=true

Running a command again resumes it, and skips what has finished.
"""

from functools import partial

from geoalloc.cli.app import Verb, run
from geoalloc.cli.isolation import run_isolated
from geoalloc.commands.train import preview, train

if __name__ == "__main__":
    job = partial(train, apart=run_isolated)
    # Sweeps on several cards may share a root. Each takes the next run that is free.
    run(Verb("train", __doc__, job, sweep_job=partial(job, wait=False), preview=preview))
