"""Train one rule, size and seed, building the data and the reference's profile on first need.

  geoalloc train allocation=topo_hyper size=440m seed=3
  geoalloc train -m allocation=uniform,cosine,topo_hyper size=128m,256m seed=0,1,2
  geoalloc train -m experiment=paper_440m dry_run=true

Running a command again resumes it, and skips what has finished.
"""

from geoalloc.cli.app import Verb, run
from geoalloc.stages.run import preview, train, train_in_sweep

if __name__ == "__main__":
    run(Verb("train", __doc__, job=train, sweep_job=train_in_sweep, preview=preview))
