"""Measure a reference model: nine kinds of work, dimension and residual norm in each layer.

Example: python -m geoalloc.measure reference=smollm2_135m data=sample
"""

from geoalloc.cli.app import Verb, run
from geoalloc.commands.measure import measure

if __name__ == "__main__":
    run(Verb("measure", __doc__, job=measure))
