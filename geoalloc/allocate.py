"""Show a rule's FFN widths without training. It measures the reference if the rule needs that.

Example: geoalloc allocate allocation=topo_hyper size=440m
For your own model: size.layers=32 size.width=11008 size.multiple=256, or size.like=CONFIG (a
transformers config.json, its folder or a hub id). out=widths.json writes the widths to a file.
"""

from geoalloc.cli.app import Verb, run
from geoalloc.commands.allocate import allocate

if __name__ == "__main__":
    run(Verb("allocate", __doc__, job=allocate))
