"""Score the finished runs again: on other text, on tasks, or for the speed of inference.

Examples: geoalloc evaluate name=wiki data=files data.path=wiki/
          geoalloc evaluate 'tasks=[arc_easy,piqa]' size=440m
          geoalloc evaluate speed=true

With none of these, each run is scored on its own validation text. size=, protocol=, allocation=
and seed= choose the runs. Run it again to resume. `geoalloc report metric=NAME` gives the verdicts.
"""

from dataclasses import fields

from geoalloc.cli.app import Verb, run
from geoalloc.commands.evaluate import evaluate
from geoalloc.config.evaluate import EvaluateConfig
from geoalloc.config.report import Filters

if __name__ == "__main__":
    keys = [key.name for key in fields(Filters)]
    run(Verb("evaluate", __doc__, evaluate, schema=EvaluateConfig, groups=["data"], filters=keys))
