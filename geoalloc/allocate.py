"""Show a rule's FFN widths without training. It measures the reference if the rule needs that.

Example: python -m geoalloc.allocate allocation=topo_hyper size=440m
"""

from geoalloc.cli.app import Verb, run
from geoalloc.stages.allocate import show_widths

if __name__ == "__main__":
    run(Verb("allocate", __doc__, job=show_widths))
